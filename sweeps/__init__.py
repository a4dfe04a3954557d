"""Find where a model's training blows up, and which settings are safe.

result = sweeps.run(build)
result.recommend()
result.check(learning_rate=0.01)
"""

from sweeps.api import apply, load, resume, run
from sweeps.errors import IncurableError, InputError, SweepError
from sweeps.report.result import Result

__all__ = ["IncurableError", "InputError", "Result", "SweepError", "apply", "load", "resume", "run"]
