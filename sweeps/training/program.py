"""A training program: whatever drives the user's steps, and can be put back to its start. It imports no TensorFlow."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Protocol

from stability import Outcome, Trace, early_end, label
from stability.diagnosis import Diagnosis
from stability.space import Floats
from sweeps.tasks import Burst, Diagnose, Profile, TryLearning


class TrainingRun(Protocol):
    """One run that is under way."""

    @property
    def losses(self) -> Floats:
        """One for each step so far."""

    @property
    def constant_loss(self) -> float | None:
        """That of the best constant output, if it is known."""

    def train_to(self, step: int) -> bool:
        """Train until so many steps are done. Returns False once a step was not finite, or the script has ended."""

    def trace(self) -> Trace:
        """Measure the model as it is now. That does not change how it trains on."""


class TrainingProgram(ABC):
    """One loaded workload. A new kind of program needs the three abstract methods, and may refine the others."""

    def __init__(self) -> None:
        self.checked: list[int] = []  # the rows of each step that inspecting and diagnosing ran; the runner empties it

    @abstractmethod
    def inspect(self, workers: int) -> Profile:
        """The program's own settings, and which settings can take effect."""

    @abstractmethod
    def diagnose(self, task: Diagnose) -> Diagnosis:
        """The faults that show at rate 0."""

    @abstractmethod
    def begin(self, burst: Burst) -> AbstractContextManager[TrainingRun]:
        """A run with the burst's settings and seed, before its first step. Nothing of earlier runs may remain."""

    def try_learning(self, task: TryLearning) -> Diagnosis:
        """Whether any rate makes the model learn, and if none does, why."""
        return Diagnosis.unknown("the loop shows only what it yields")

    def burst(self, burst: Burst) -> Trace:
        """Train to the last step, or until the judge has seen enough."""
        with self.begin(burst) as run:
            if trace := _end_short(run, burst) if burst.patience else _end_failed(run, burst):
                return trace
            run.train_to(burst.steps)
            return run.trace()

    def compare(self, burst: Burst) -> tuple[Trace, tuple[float, ...]]:
        """A long run, and its losses on held-out data at the checkpoints, if there is such data."""
        return self.burst(burst), ()

    def confirm(self, burst: Burst) -> Trace:
        """A long run that is as much like the user's own training as it can be."""
        return self.burst(burst)

    def explain(self, burst: Burst) -> Diagnosis:
        """The post-mortem of a confirmation run that failed. It is empty where steps cannot be run again singly."""
        return Diagnosis()

    def position(self, burst: Burst) -> int:
        """How far the stream that would feed this burst has been read. It is 0 where each run reads its data anew."""
        return 0

    def seek(self, burst: Burst, position: int) -> None:  # noqa: B027 - most programs have no stream to move
        """Move that stream to a position that was recorded."""


def _end_failed(run: TrainingRun, burst: Burst) -> Trace | None:
    """The trace of a full burst that has diverged before its end. Long runs seldom fail, and are not looked at."""
    for step in early_end.looks(burst.steps, burst.settings.warmup_steps) if burst.may_end_early else ():
        if not run.train_to(step):
            return run.trace()
        if not early_end.is_stuck(run.losses, run.constant_loss):
            break
        if early_end.is_settled(trace := run.trace()):
            return trace
    return None


def _end_short(run: TrainingRun, burst: Burst) -> Trace | None:
    """The trace of a short burst that has learned, stalled or broken before its end."""
    for step in early_end.short_looks(burst.patience, burst.steps - burst.climb):
        if not run.train_to(burst.climb + step):
            return run.trace()
        losses, reference = run.losses[burst.climb :], run.constant_loss
        if early_end.has_learned(losses, run.losses[0] if reference is None else reference, burst.patience):
            if label(trace := run.trace()) is Outcome.STABLE:
                return trace
        elif early_end.has_stalled(losses, burst.patience):
            return run.trace()
    return None
