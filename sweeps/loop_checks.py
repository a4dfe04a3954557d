"""The checks that look for faults in an own loop which no setting cures."""

from collections.abc import Callable

from stability import Settings, Trace
from stability.diagnosis import Diagnosis
from sweeps.config import Config
from sweeps.tasks import Diagnose


def diagnose_loop(train: Callable[[Settings, int, int], Trace], config: Config, task: Diagnose) -> Diagnosis:
    """`train` runs the loop with settings, a seed and a step count."""
    return Diagnosis(coverage="Nothing was checked.")
