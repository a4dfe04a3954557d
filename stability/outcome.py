"""What one burst measured, and the single function that names its outcome."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from stability.space import Floats

# A model has learned once its loss is a tenth below a constant output's. Where no burst gets much further than
# that, `observation.reconcile` asks for less.
LEARNED_GAIN = 0.1
# A loss that ends this many times above both its start and a constant output's has exploded.
EXPLODED_FACTOR = 4.0
# The same where the start is only one noisy batch and no constant output's loss is known.
BLIND_EXPLODED_FACTOR = 10.0
# A loss without a lower bound can blow up downwards. No sound one ends this many times its first size below zero.
RUNAWAY_FACTOR = 1e4
# A trained model whose loss rose that far is wrecked, even below the constant's, once it lost this share of its lead.
FORGOTTEN = 0.25
# A model that starts trained has diverged if it ends this many times above its start, and the rise is this many
# standard errors.
UNLEARNED_FACTOR, RISE_NOISES = 1.5, 2.0
# Too low a rate leaves the weights near their start; too high a one moves them by over half their norm.
MOVED_FAR = 0.5
# A rise of the loss, on the same examples, that the jitter of a healthy run does not reach.
ROSE_SLIGHTLY = 0.02
ROSE_CLEARLY = 0.25
# A fall of this many standard errors is real. Such a run sheds its random start, and is not dying.
FALLING_NOISES = 3.0
# Outputs whose spread is under this share of both its start and their size no longer depend on the input.
DEAD_SPREAD = 0.003
# A healthy model does about as well at inference as in training; one this many times worse is useless.
INFERENCE_FACTOR = 3.0
# Loss scaling starts at 2**15 and halves on each skipped step. No finite gradient needs it this low.
SPENT_LOSS_SCALE = 2.0**-15
# A warm-up can settle a model so well that a blow-up starts from rounding errors, and is still small when the burst
# ends. No sound run's loss or gradient norm grows this many times over the last half, at nearly every step, while
# its loss gains less than this share.
REGROWTH_FACTOR, REGROWTH_SHARE, MIN_REGROWTH_STEPS, NO_GAIN = 30.0, 0.9, 8, 1e-3
# The end of a run is its last tenth; with no fixed examples to measure on, the last quarter, for less noise.
TAIL_SHARE = 0.1
BLIND_TAIL_SHARE = 0.25


class Outcome(StrEnum):
    """How a burst ended. Divergence is a measurement; only ERROR says that nothing was measured."""

    NON_FINITE = "non_finite"
    EXPLODED = "exploded"
    COLLAPSED = "collapsed"
    SLOW = "slow"
    STABLE = "stable"
    ERROR = "error"

    @property
    def diverged(self) -> bool:
        return self in (Outcome.NON_FINITE, Outcome.EXPLODED, Outcome.COLLAPSED)


@dataclass(frozen=True, kw_only=True)
class Probe:
    """The model at inference on fixed examples, before and after a burst. Losses are without penalties."""

    start_loss: float
    final_loss: float
    constant_loss: float
    start_spread: float
    final_spread: float
    final_size: float  # the outputs' root mean square; a spread is their standard deviation over examples
    penalty: float = 0.0  # regularizers and added losses at the end, which the per-step losses include
    # These are measured on more examples, and only where the first ones leave the outcome in doubt.
    close_gain: float | None = None
    gain_noise: float | None = None  # the standard error of that gain
    rise_noise: float | None = None  # that of the final loss less the first, for a model that starts trained

    @property
    def starts_trained(self) -> bool:
        return gain(self.start_loss, self.constant_loss) >= LEARNED_GAIN

    @property
    def dead(self) -> bool:
        """Whether the outputs no longer depend on the input."""
        return self.final_spread < DEAD_SPREAD * self.start_spread and (
            self.final_spread <= DEAD_SPREAD * self.final_size
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """Everything a burst measured, so that it can be labelled again without training."""

    losses: Floats
    # Before clipping. Empty if unknown; -1 on a step that made no update (accumulated or skipped).
    gradient_norms: Floats = field(default_factory=lambda: np.empty(0))
    probe: Probe | None = None
    moved: float | None = None  # distance that the weights travelled, over their initial norm
    non_finite_variable: str | None = None  # the weight, statistic or optimizer slot where that began
    most_moved_variable: str | None = None  # relative to its own initial norm
    skipped_steps: int = 0
    loss_scale: float | None = None
    clip_size: float | None = None  # the median of what the clip mode compares with its threshold
    clipped_share: float | None = None
    warmup_steps: int = 0

    @property
    def judged_losses(self) -> Floats:
        """Those after the warm-up, during which the rate had not yet reached its value."""
        return self.losses[min(self.warmup_steps, len(self.losses) - 1) :]

    @property
    def start_loss(self) -> float:
        return self.probe.start_loss if self.probe else float(self.losses[0])

    @property
    def final_loss(self) -> float:
        """The loss at inference, or halfway to that of the last steps if they were worse: it may be a lucky moment."""
        if self.probe is None:
            ending = np.median(_tail(self.judged_losses, TAIL_SHARE))
            return float(np.maximum(np.mean(_tail(self.judged_losses, BLIND_TAIL_SHARE)), ending))
        if self.probe.rise_noise is not None:
            return self.probe.final_loss  # it is compared with the start, so it is measured alike
        training = float(np.median(_tail(self.judged_losses, TAIL_SHARE))) - self.probe.penalty
        return float(np.maximum(self.probe.final_loss, (self.probe.final_loss + training) / 2))

    @property
    def tail_noise(self) -> float:
        """The standard error of the last losses' mean."""
        tail = _tail(self.judged_losses, BLIND_TAIL_SHARE)
        with np.errstate(all="ignore"):
            return float(np.std(tail) / math.sqrt(len(tail)))


def gain(loss: float, constant_loss: float) -> float:
    """The share of a constant output's loss that a model with this loss has removed."""
    return (constant_loss - loss) / max(abs(constant_loss), 1e-30)


def above(loss: float, reference: float, factor: float) -> bool:
    """Whether `loss` exceeds `factor` times `reference`, in a form that also holds for negative losses."""
    return loss > reference + (factor - 1) * abs(reference)


def unlearned(final_loss: float, start_loss: float, noise: float) -> bool:
    """Whether a run ended so far above its start that it lost what the model knew."""
    return above(final_loss, start_loss, UNLEARNED_FACTOR) and final_loss - start_loss > RISE_NOISES * noise


def label(trace: Trace) -> Outcome:
    """Name a burst's outcome from its trace alone.

    Without a probe, SLOW and STABLE are provisional: `observation.reconcile` settles them from other bursts.

    >>> label(Trace(losses=np.array([2.3, 40.0, np.inf])))
    <Outcome.NON_FINITE: 'non_finite'>
    """
    if _non_finite(trace):
        return Outcome.NON_FINITE
    ending = float(np.median(_tail(trace.judged_losses, TAIL_SHARE)))
    if ending < -RUNAWAY_FACTOR * max(abs(trace.start_loss), 1.0):
        return Outcome.EXPLODED
    if trace.warmup_steps and _regrows(trace):
        return Outcome.EXPLODED
    if trace.probe is not None:
        return _label_probed(trace, trace.probe)
    if above(ending, float(np.max(trace.losses[:2])), BLIND_EXPLODED_FACTOR):
        return Outcome.EXPLODED
    return Outcome.STABLE if gain(trace.final_loss, trace.start_loss) >= LEARNED_GAIN else Outcome.SLOW


def failure_step(trace: Trace, outcome: Outcome) -> int | None:
    """The zero-based step at which a diverged burst went wrong; None for any other outcome."""
    if not outcome.diverged:
        return None
    broken = ~np.isfinite(trace.losses)
    if len(trace.gradient_norms):
        broken |= ~np.isfinite(trace.gradient_norms)
    if broken.any():
        return int(np.argmax(broken))
    if outcome is Outcome.NON_FINITE:
        return len(trace.losses) - 1
    first = float(trace.losses[0])
    spiked = trace.losses > first + (EXPLODED_FACTOR - 1) * abs(first)  # `above`, for all steps at once
    return int(np.argmax(spiked if spiked.any() else trace.losses))


def _tail(losses: Floats, share: float) -> Floats:
    return losses[-math.ceil(len(losses) * share) :]


def _regrows(trace: Trace) -> bool:
    losses = _tail(trace.judged_losses, 0.5)
    if len(losses) < MIN_REGROWTH_STEPS or gain(losses[-1], losses[0]) > NO_GAIN:
        return False
    curves = (curve for curve in (losses, trace.gradient_norms[-len(losses) :]) if len(curve))
    return any(0 < REGROWTH_FACTOR * c[0] < c[-1] and np.mean(np.diff(c) > 0) >= REGROWTH_SHARE for c in curves)


def still_falling(losses: Floats) -> bool:
    """Whether the last quarter of the losses lies below the one before, by more than their noise."""
    quarter = max(len(losses) // 4, 1)
    before, last = losses[-2 * quarter : -quarter], losses[-quarter:]
    noise = np.std(np.diff(losses[-2 * quarter :])) / math.sqrt(quarter)
    return bool(before.mean() - last.mean() > max(FALLING_NOISES * noise, ROSE_SLIGHTLY * abs(last.mean())))


def _non_finite(trace: Trace) -> bool:
    endless_skips = trace.skipped_steps >= len(trace.losses) or (
        trace.loss_scale is not None and trace.loss_scale <= SPENT_LOSS_SCALE
    )
    return (
        endless_skips
        or trace.non_finite_variable is not None
        or not np.isfinite(trace.losses).all()
        or not np.isfinite(trace.gradient_norms).all()
        or not math.isfinite(trace.final_loss)
    )


def _label_probed(trace: Trace, probe: Probe) -> Outcome:
    tail = _tail(trace.judged_losses, TAIL_SHARE)
    ordinary = max(probe.start_loss, probe.constant_loss, float(trace.losses[0]))
    if above(float(np.median(tail)), ordinary, EXPLODED_FACTOR):
        return Outcome.EXPLODED
    known = probe.constant_loss - probe.start_loss
    if (
        above(probe.final_loss, probe.start_loss, EXPLODED_FACTOR)
        and 0 < FORGOTTEN * known < probe.final_loss - probe.start_loss
    ):
        return Outcome.EXPLODED
    if probe.rise_noise is not None and unlearned(probe.final_loss, probe.start_loss, probe.rise_noise):
        return Outcome.EXPLODED
    if gain(trace.final_loss, probe.constant_loss) >= LEARNED_GAIN and not probe.dead:
        return Outcome.STABLE

    training = max(float(np.mean(tail)) - probe.penalty, probe.constant_loss)
    if probe.dead or above(probe.final_loss, training, INFERENCE_FACTOR):
        return Outcome.COLLAPSED
    if above(probe.final_loss, probe.start_loss, 1 + ROSE_CLEARLY):
        return Outcome.COLLAPSED
    # Learning a large target mean moves the weights too, but then the outputs spread and the loss falls.
    damaged = (
        (probe.final_spread < probe.start_spread and not still_falling(trace.judged_losses))
        or above(probe.final_loss, probe.start_loss, 1 + ROSE_SLIGHTLY)
        or above(float(np.mean(trace.judged_losses)) - probe.penalty, ordinary, 1 + ROSE_CLEARLY)
    )
    return Outcome.COLLAPSED if damaged and (trace.moved or 0.0) > MOVED_FAR else Outcome.SLOW
