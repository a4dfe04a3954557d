"""Find where a model's training blows up, and which settings are safe.

result = sweeps.run(build)
result.recommend()
result.check(learning_rate=0.01)
"""

from typing import TYPE_CHECKING, Any

from sweeps.api import apply, compare, load, resume, run
from sweeps.errors import IncurableError, InputError, SweepError
from sweeps.report.result import Result

if TYPE_CHECKING:
    from sweeps.watching.callback import Watch as Watch

# `Watch` is left out, since `from sweeps import *` would then import Keras.
__all__ = ["IncurableError", "InputError", "Result", "SweepError", "apply", "compare", "load", "resume", "run"]


def __getattr__(name: str) -> Any:
    if name != "Watch":
        raise AttributeError(f"module 'sweeps' has no attribute {name!r}")
    from sweeps.watching.callback import Watch

    return Watch
