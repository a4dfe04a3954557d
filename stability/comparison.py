"""Long runs of rival settings on the same examples and seeds, and when they show one settings to be better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from stability.outcome import LEARNED_GAIN
from stability.settings import Settings
from stability.space import Floats
from stability.stored import Stored

# A run's loss is measured after these shares of its examples. They crowd early, where small data sets do best.
CHECKPOINTS = (1 / 64, 1 / 32, 1 / 16, 3 / 32, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1)
HALFWAY = CHECKPOINTS.index(1 / 2)
# A held-out loss must be this share lower to be worth a change.
MARGIN = 0.02
# A difference needs this many seeds, and this confidence in a paired t-test.
MIN_SEEDS, CONFIDENCE = 3, 0.9


@dataclass(frozen=True, kw_only=True)
class TrialRun:
    """One run. Runs with the same `seed` start from the same draws, and hold out the same rows."""

    settings: Settings
    seed: int
    losses: tuple[float, ...] = ()  # at the CHECKPOINTS; none if the run diverged or crashed
    untrained_loss: float = 0.0
    crashed: bool = False

    @property
    def best(self) -> float:
        return min(self.losses, default=math.inf)

    @property
    def last(self) -> float:
        return float(np.mean(self.losses[-2:])) if self.losses else math.inf

    @property
    def outlook(self) -> float:
        """The best loss to expect from real, longer training: it may fall again as it did in the second half.

        This keeps a high rate that has already levelled off from beating a lower one that is still improving.
        """
        if not self.losses:
            return math.inf
        halfway = min(self.losses[: HALFWAY + 1])
        return self.best**2 / halfway if self.best > 0 else 2 * self.best - halfway


@dataclass(frozen=True, kw_only=True)
class Comparison(Stored):
    """The runs made to answer one question, in which the settings in `pinned` were fixed."""

    pinned: dict[str, float | None]
    examples: int  # that each run trained on
    held_out: bool  # if not, the losses are training losses
    runs: tuple[TrialRun, ...]

    @property
    def settings(self) -> list[Settings]:
        """Those whose runs all got through."""
        return [one for one in dict.fromkeys(run.settings for run in self.runs) if all(r.losses for r in self.of(one))]

    def of(self, settings: Settings) -> list[TrialRun]:
        return [run for run in self.runs if run.settings == settings]

    @property
    def first_round(self) -> "Comparison":
        """The runs on the first seed, which every settings had."""
        return self.on_first(1)

    def on_first(self, seeds: int) -> "Comparison":
        kept = list(dict.fromkeys(run.seed for run in self.runs))[:seeds]
        return replace(self, runs=tuple(run for run in self.runs if run.seed in kept))

    def undecided(self, finalists: Sequence[Settings]) -> list[Settings]:
        """Those worth another seed: the holder, which comes first, and the rivals that still lead it.

        There are none once each such rival is shown to be better.
        """
        leading = [rival for rival in finalists[1:] if self.advantage(rival, finalists[0])]
        return [] if all(self.shows_better(rival, finalists[0]) for rival in leading) else [finalists[0], *leading]

    def outlook(self, settings: Settings) -> float:
        return float(np.mean([run.outlook for run in self.of(settings)] or [math.inf]))

    def shared(self, one: Settings, other: Settings) -> list[tuple[TrialRun, TrialRun]]:
        return [(a, b) for a in self.of(one) for b in self.of(other) if a.seed == b.seed]

    def advantage(self, rival: Settings, holder: Settings) -> float | None:
        """By how much the rival's outlook is better, if it is by a margin in the mean, and so is its best loss."""
        pairs = [(a, b) for a, b in self.shared(rival, holder) if a.losses and b.losses]
        if not pairs:
            return None
        margin = MARGIN * abs(float(np.mean([b.best for _, b in pairs])))
        if not self.held_out:
            # A lower training loss may only be overfitting, so it counts only where the holder is far too slow.
            margin = max(margin, LEARNED_GAIN * abs(pairs[0][1].untrained_loss))
        best, outlook = np.mean([(b.best - a.best, b.outlook - a.outlook) for a, b in pairs], axis=0)
        return float(outlook) if best > margin and outlook > margin / 2 else None

    def shows_better(self, rival: Settings, holder: Settings) -> bool:
        """Whether the rival's advantage is beyond the noise of the seeds, and it does not clearly end worse."""
        pairs = self.shared(rival, holder)
        if len(pairs) < MIN_SEEDS or self.advantage(rival, holder) is None:
            return False
        best, last = np.array([(b.best - a.best, b.last - a.last) for a, b in pairs]).T
        return _clearly_positive(best) and not _clearly_positive(-last)


def checkpoint_steps(steps: int) -> list[int]:
    return [math.ceil(share * steps) for share in CHECKPOINTS]


def training_losses(losses: Floats) -> tuple[float, ...]:
    """In place of held-out losses: the mean training loss over the quarter of the steps before each checkpoint."""
    return tuple(float(losses[step * 3 // 4 : step].mean()) for step in checkpoint_steps(len(losses)))


def _clearly_positive(differences: Sequence[float] | Floats) -> bool:
    count = len(differences)
    return bool(np.mean(differences) > stdtrit(count - 1, CONFIDENCE) * np.std(differences, ddof=1) / math.sqrt(count))
