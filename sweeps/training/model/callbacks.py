"""Tell the callbacks that set the learning rate from the others. It imports no Keras, so it serves either one."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from sweeps.project.workload import is_users_file

RATE_NAMES = {"learning_rate", "lr", "_learning_rate"}
SETTERS = {"assign", "assign_add", "assign_sub", "set_value", "batch_set_value", "_set_hyper", "setattr"}


def listed(callbacks: Any) -> list[Any]:
    """What `fit` was given as `callbacks`, as a flat list."""
    given = getattr(callbacks, "callbacks", callbacks) if type(callbacks).__name__ == "CallbackList" else callbacks
    return [one for part in given for one in listed(part)] if isinstance(given, list | tuple) else [given] * bool(given)


def is_a(callback: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(callback).__mro__)


def sets_rate(callback: Any) -> bool:
    """Whether its code assigns a rate. One that only lowers the rate when a metric stalls cannot make a run diverge."""
    if is_a(callback, "LearningRateScheduler"):
        return True
    if is_a(callback, "ReduceLROnPlateau", "TensorBoard"):
        return False
    for code in _codes(callback):
        stored = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
        names = {*code.co_names, *(one for one in code.co_consts if isinstance(one, str))}
        if ("optimizer" in names or "opt" in names or "optimizer" in code.co_varnames) and RATE_NAMES & stored:
            return True
        if RATE_NAMES & names and SETTERS & names:
            return True
    return False


def _codes(callback: Any) -> Iterator[CodeType]:
    """Its methods, the functions that it holds, and the user's functions that those call by name."""
    held = [value for owner in (callback, *type(callback).__mro__) for value in vars(owner).values()]
    functions = [value for value in held if isinstance(value, FunctionType)]
    for function in functions:
        called = (function.__globals__.get(name) for name in function.__code__.co_names)
        functions += [
            f for f in called if inspect.isfunction(f) and f not in functions and is_users_file(f.__code__.co_filename)
        ]
        yield function.__code__
