"""What the driver and the host process tell each other, besides lists of tasks and of replies."""

from dataclasses import dataclass
from enum import Enum, auto

from sweeps.project.job import Job
from sweeps.system.processes import Identity
from sweeps.tasks import Failure


class Cluster(Enum):
    """Where the workers run."""

    PRIVATE = auto()  # a Ray of our own on this machine
    JOINED = auto()  # a running cluster, to which we send the code
    RAY_JOB = auto()  # the cluster that runs this process as a job, and has the code already
    SLURM = auto()  # a Ray of our own over this job's allocation, which shares a file system


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The driver's first message."""

    job: Job
    temp: str
    cluster: Cluster = Cluster.PRIVATE
    address: str = "local"
    working_directory: str | None = None
    requirements: tuple[str, ...] = ()
    sent_from: str | None = None  # the driver's folder of which each node has a copy
    gpus: tuple[str, ...] = ()  # the card of a worker without Ray


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """How many workers the sweep has."""

    workers: int


@dataclass(frozen=True)
class Ready:
    """The first worker has loaded the workload."""


@dataclass(frozen=True)
class Notice:
    """Something that the user should hear, while the sweep goes on."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a worker runs."""

    node: str  # Ray's id
    name: str  # for people: its host, process and card
    process: Identity
    output: str  # the file on that node into which it prints
    gpu: bool = False


@dataclass(frozen=True, kw_only=True)
class Printed:
    """Lines that a worker printed."""

    worker: str
    lines: bytes


@dataclass(frozen=True)
class Fatal:
    """No task can run."""

    failure: Failure
