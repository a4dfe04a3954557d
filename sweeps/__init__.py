"""Find where a model's training blows up, and which settings are safe.

result = sweeps.run(build)
result.recommend()
result.check(learning_rate=0.01)
"""

from sweeps.api import load, resume, run
from sweeps.applying import apply
from sweeps.errors import IncurableError, InputError, SweepError
from sweeps.result import Result

__all__ = ["IncurableError", "InputError", "Result", "SweepError", "apply", "load", "resume", "run"]
