"""Copies of a model's variables that take no room on its device, and giving that room back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from sweeps.training.compat import raw

# Variables of this size in all are copied on the device: no card misses the room, and a burst saves many calls.
SMALL_BYTES = 256 * 2**10


def are_small(variables: Iterable[Any]) -> bool:
    return sum(raw(one).shape.num_elements() * raw(one).dtype.size for one in variables) <= SMALL_BYTES


def on_host(variable: Any) -> Any:
    """A variable's value in NumPy. One that is all zeros, as an optimizer's new state is, takes no memory at all."""
    value = np.asarray(raw(variable).numpy())
    return value if value.dtype == object or value.any() else np.broadcast_to(np.zeros((), value.dtype), value.shape)


def values_of(variables: Iterable[Any]) -> list[Any]:
    """The present values: tensors if they are small, and else on the host."""
    variables = list(variables)
    small = are_small(variables)
    return [tf.identity(raw(one)) if small else on_host(one) for one in variables]


def put(variable: Any, value: Any) -> None:
    """Assign a value, also to a variable that was emptied."""
    variable = raw(variable)
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.convert_to_tensor(value, variable.dtype))


def empty(variables: Iterable[Any]) -> None:
    """Free the variables' memory now. Traced graphs would keep it until Python next collects garbage, if ever."""
    for variable in variables:
        if raw(variable).shape.rank and raw(variable).dtype.is_floating:
            put(variable, [])
