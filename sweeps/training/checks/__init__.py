"""The checks that look for faults in a Keras workload which no setting cures."""

from stability.diagnosis import Diagnosis
from sweeps.config import Config
from sweeps.tasks import Diagnose
from sweeps.training.built import Build, Built


def diagnose_model(build: Build, swept: Built, config: Config, task: Diagnose) -> Diagnosis:
    """Check a new build of the workload; `swept` is the worker's own, which must stay as it is."""
    return Diagnosis(coverage="Nothing was checked.")
