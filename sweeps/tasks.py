"""What the driver asks of workers, and what they answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from stability import Settings, Space, Trace
from stability.diagnosis import Diagnosis
from stability.settings import OPTIMIZER, ClipMode
from stability.stored import Stored
from sweeps.errors import InputError, SweepError

Mode = Literal["xla", "graph", "eager"]
HeldOut = Literal["validation", "set_aside"]
# A long run is up to this many times as long as a burst.
CONFIRM_FACTOR = 10
# A run spends at most this share of its steps warming up. Judging inside the warm-up overstates the limit.
WARMUP_SHARE = 0.5
HEADLINE_LENGTH = 300
# The attribute of a Keras optimizer that holds each mode's threshold.
CLIP_ATTRIBUTES: dict[ClipMode, str] = {
    "global_norm": "global_clipnorm",
    "norm": "clipnorm",
    "value": "clipvalue",
}


class Phase(StrEnum):
    BRACKET = "bracket"
    SEARCH = "search"
    COMPARE = "compare"
    CONFIRM = "confirm"
    DRIFT = "drift"
    WARMUP = "warmup"  # a burst with a warm-up that the space lacks


# The boundary is fitted to the runs of these phases, which are those that `bursts` counts.
SWEPT = (Phase.BRACKET, Phase.SEARCH)
# The runs of these phases are listed in `bursts.csv`, and can have a child run in MLflow.
LISTED = (*SWEPT, Phase.CONFIRM)


@dataclass(frozen=True, kw_only=True)
class ScaledWeight:
    """A weight that the init scale multiplies, by its place in `model.weights` (names differ between builds)."""

    index: int
    path: str
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Place:
    """A line of the user's script. If it holds a setting's number, that stands between `before` and `after`."""

    where: str
    before: str
    after: str | None = None


@dataclass(frozen=True, kw_only=True)
class ScriptPlaces:
    """Where a script states its settings, as far as that was found."""

    model_name: str
    data_name: str
    fit: Place | None
    optimizer: Place | None
    rate: Place | None
    batch: Place | None


@dataclass(frozen=True, kw_only=True)
class Profile(Stored):
    """What inspecting the workload showed."""

    own: Settings  # what the user's code trains with today
    mode: Mode
    own_loop: bool = False
    optimizer: str = ""
    optimizers: int = 1  # `optimizer` names the first
    loss_may_rise: bool = False  # in health, as a GAN's or an agent's
    keras_optimizer: bool = True  # if not, it is one of `tf.compat.v1`
    keras_import: str = "import keras"  # the line that gives the workload's own Keras this name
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
    assumed: tuple[str, ...] = ()  # the settings that the user's code does not state; `own` has usual values for them
    held_out: HeldOut | None = None  # where the data for comparing settings comes from; None if there is none
    rate_callbacks: str = ""  # the names of the callbacks that set the rate
    script: ScriptPlaces | None = None  # None for a workload function
    arguments: dict[str, float] | None = None  # the optimizer's numeric ones; None where they were not recorded
    takes_warmup: bool = False
    own_warmup: int = 0  # the steps that the user's schedule or optimizer takes to reach its peak
    assigns_rate: bool = False  # a callback does, which Keras refuses once the rate is a schedule
    ends_rising: bool = False  # the run ends before its rate's peak, so `own` has the highest one that it reaches
    unscaled_peak: float | None = None  # the swept one, once pasted lines have scaled it to another `own` rate
    rates_read: int | None = None  # the steps for which rate callbacks were read, where the run may be longer
    run_steps: int | None = None  # of the user's own training, where they are known
    step_seconds: float = field(default=0.0, compare=False)  # at the user's batch size; 0 where it was not timed

    def refuse_unknown(self, name: str) -> None:
        """Raise if a setting is an argument that the optimizer does not have."""
        argument = name.removeprefix(OPTIMIZER)
        if argument == name or self.arguments is None or argument in self.arguments:
            return
        owner = "The loop" if self.own_loop else self.optimizer
        known = ", ".join(OPTIMIZER + one for one in self.arguments)
        choices = f"It has {known}." if known else f"Give it a parameter `{argument}` with your value as its default."
        raise InputError(f"{name}: {owner} has no numeric argument `{argument}` that can be swept. {choices}")

    @property
    def has_paste(self) -> bool:
        """Whether we can say which lines to change. A generator takes its settings as arguments."""
        return not self.own_loop or self.script is not None

    @property
    def own_peak(self) -> float | None:
        """The highest rate of the user's run, where that cannot be read from the optimizer alone."""
        return self.unscaled_peak or (self.own.learning_rate if self.rate_callbacks or self.ends_rising else None)

    @property
    def unread_rates(self) -> str:
        """What every "safe" must add if the run may go on past the rates that were read; else empty."""
        if self.rates_read is None:
            return ""
        return (
            f"The rates that {self.rate_callbacks} sets were read for {self.rates_read:,} steps, and the run may be "
            "longer. A higher rate after those is not judged."
        )

    def rows_per_step(self, settings: Settings) -> int:
        return min(settings.batch_size, self.rows or settings.batch_size)

    def long_steps(self, settings: Settings, steps: int) -> int:
        """Those of a long run past any warm-up, given a burst's. It trains on no more rows than the user's own run."""
        rows = (self.run_steps or math.inf) * self.rows_per_step(self.own)
        return max(math.ceil(min(rows / self.rows_per_step(settings), CONFIRM_FACTOR * steps)), steps)

    def within(self, space: Space) -> Settings:
        """The user's own settings, with those that the config pinned."""
        return self.own.changed({name: axis.grid()[0] for name, axis in space.axes.items() if axis.pinned})

    def unstated(self, space: Space) -> list[str]:
        """The settings for which neither the workload nor the config gives one value."""
        return [name for name in self.assumed if not space.axis(name).pinned]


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
class TryLearning:
    """Find out whether the model can learn, in about this long, with trials of at least so many steps."""

    seconds: float
    steps: int = 0
    settings: Settings | None = None  # to begin with, if not the user's own


@dataclass(frozen=True, kw_only=True)
class Burst(Stored):
    """Train once, for `steps` that include the warm-up. In the confirm phase that is a long run through `fit`."""

    number: int
    phase: Phase
    settings: Settings
    seed: int
    steps: int
    mode: Mode
    # Runs that compare settings answer one question together if they have the same pinned settings.
    pinned: tuple[tuple[str, float | None], ...] = ()
    examples: int = 0  # that each of them trains on
    # Only a short burst has patience: the steps after which it ends, unless its loss is still coming down.
    patience: int = 0
    climb: int = 0  # the steps before those, in which its rate rises to the peak

    @property
    def may_end_early(self) -> bool:
        return self.phase in (*SWEPT, Phase.WARMUP)


@dataclass(frozen=True, kw_only=True)
class Explain:
    """Make a confirmation run that failed once more, under watch."""

    burst: Burst


Task = Inspect | Diagnose | TryLearning | Explain | Burst


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why a task gave no measurement."""

    message: str
    traceback: str = ""
    bad_input: bool = False
    out_of_memory: bool = False

    @property
    def headline(self) -> str:
        """The first line of the message that says something."""
        return next((line.strip() for line in self.message.splitlines() if line.strip()), "")[:HEADLINE_LENGTH]


@dataclass(frozen=True)
class Trained:
    """An amount of training."""

    steps: int = 0
    examples: int = 0

    def __add__(self, other: "Trained") -> "Trained":
        return Trained(self.steps + other.steps, self.examples + other.examples)


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A worker's answer: a profile for Inspect, a trace for Burst, else a diagnosis; or a failure."""

    task: Task
    profile: Profile | None = None
    diagnosis: Diagnosis | None = None
    trace: Trace | None = None
    held_out_losses: tuple[float, ...] = ()  # of a run that compares settings, at its checkpoints
    failure: Failure | None = None
    stream_position: int = 0  # batches that the worker had read from a stream before this burst
    files_read: tuple[str, ...] = ()  # for Inspect: the user's, named from the workload's folder
    checked: Trained = Trained()  # the steps of a task that gives no trace
    seconds: float = 0.0
    worker: str = ""
    threads: int | None = None


def raise_failure(reply: Reply) -> None:
    """Raise the failure of a task that the sweep cannot do without."""
    if failure := reply.failure:
        if failure.bad_input:
            raise InputError(failure.message)
        raise SweepError(f"Loading and checking the workload failed.\n{failure.traceback or failure.message}")


@dataclass(frozen=True, kw_only=True)
class Tick:
    """Where a running sweep is, for a progress display."""

    stage: str
    done: int = 0
    total: int | None = None
    diverged: int = 0
    seconds_left: float | None = None  # of the whole sweep
    news: str = ""  # a sentence that the user should read now


Watcher = Callable[[Tick], None]
