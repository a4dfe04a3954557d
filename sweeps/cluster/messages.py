"""What the driver and the host process tell each other, besides lists of tasks and of replies."""

from dataclasses import dataclass

from sweeps.config import Job


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The driver's first message."""

    job: Job
    home: str  # the user's real home folder, for their code
    temp: str


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """How many workers the sweep has."""

    workers: int
