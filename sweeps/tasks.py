"""What the driver asks of workers, and what they answer."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from stability import Settings, Trace
from stability.diagnosis import Diagnosis
from stability.space import ClipMode

Mode = Literal["xla", "graph", "eager"]
# The attribute of a Keras optimizer that holds each mode's threshold.
CLIP_ATTRIBUTES: dict[ClipMode, str] = {
    "global_norm": "global_clipnorm",
    "norm": "clipnorm",
    "value": "clipvalue",
}


class Phase(StrEnum):
    BRACKET = "bracket"
    SEARCH = "search"
    CONFIRM = "confirm"


@dataclass(frozen=True, kw_only=True)
class ScaledWeight:
    """A weight that `init_scale` multiplies, by its place in `model.weights` (names differ between builds)."""

    index: int
    path: str
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What inspecting the workload showed."""

    own: Settings  # what the user's code trains with today
    mode: Mode
    own_loop: bool = False
    optimizer: str = ""
    clip_mode: ClipMode = "global_norm"
    clips_today: bool = False
    scheduled: bool = False
    loss_scaled: bool = False
    scaled: tuple[ScaledWeight, ...] = ()
    rows: int | None = None
    inert: dict[str, str] = field(default_factory=dict)  # settings that cannot take effect, and why
    notes: tuple[str, ...] = ()
    hardware: str = "CPU"
    weight_shapes: tuple[tuple[int, ...], ...] = ()  # of `model.weights`; empty where they were not recorded

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Profile":
        scaled = tuple(ScaledWeight(**{**weight, "shape": tuple(weight["shape"])}) for weight in stored["scaled"])
        typed: dict[str, Any] = {"own": Settings(**stored["own"]), "scaled": scaled, "notes": tuple(stored["notes"])}
        typed["weight_shapes"] = tuple(map(tuple, stored.get("weight_shapes", ())))
        return cls(**(stored | typed))


@dataclass(frozen=True, kw_only=True)
class Inspect:
    """Load the workload, and profile it for a sweep on this many workers."""

    workers: int = 1


@dataclass(frozen=True, kw_only=True)
class Diagnose:
    """Look for faults that no setting cures, for about this long."""

    seconds: float
    opens_sweep: bool = True  # if not, the user asked for the diagnosis itself


@dataclass(frozen=True, kw_only=True)
class Burst:
    """Train once. In the confirm phase that is a long run through plain `fit`."""

    number: int
    phase: Phase
    settings: Settings
    seed: int
    steps: int
    mode: Mode


Task = Inspect | Diagnose | Burst


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why a task gave no measurement."""

    message: str
    traceback: str = ""
    bad_input: bool = False
    out_of_memory: bool = False


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A worker's answer: a profile for Inspect, a diagnosis for Diagnose, a trace for Burst, or a failure."""

    task: Task
    profile: Profile | None = None
    diagnosis: Diagnosis | None = None
    trace: Trace | None = None
    failure: Failure | None = None
    stream_position: int = 0  # batches that the worker had read from a stream before this burst
    seconds: float = 0.0
    worker: str = ""
    threads: int | None = None
