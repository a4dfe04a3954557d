"""A burst reduced to what the fits need, and the labels that only other bursts can settle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stability.outcome import LEARNED_GAIN, MOVED_FAR, Outcome, Trace, above, gain, label
from stability.space import OFF_DISTANCE, Floats, Settings

# The best rate of a slice is read from this many of the most similar bursts that learned.
NEIGHBOURS = 8
# Init scales or clips whose logs differ by no more than this (a third) behave alike.
ALIKE = 0.3
# A gain that noise cannot turn into none.
CLEAR_GAIN = 0.25
# Without a probe, a loss that ends this many times above its start was wrecked, wherever the best rate lies.
BLIND_ROSE_FACTOR = 2.0
# Weights that moved by less than this share of their norm were hardly trained, however high the rate looks.
STIRRED = 0.15


@dataclass(frozen=True, kw_only=True)
class Observation:
    """Settings and what came of them. Losses that are unknown or not finite are None."""

    settings: Settings
    outcome: Outcome
    final_loss: float | None = None
    start_loss: float | None = None
    constant_loss: float | None = None
    moved: float | None = None  # distance that the weights travelled, over their initial norm
    steps: int | None = None  # how many ran; a non-finite value ends a burst early

    @classmethod
    def of(cls, settings: Settings, trace: Trace | None) -> "Observation":
        """Label a trace; a burst that left none is an error."""
        if trace is None:
            return cls(settings=settings, outcome=Outcome.ERROR)
        return cls(
            settings=settings,
            outcome=label(trace),
            final_loss=finite(trace.final_loss),
            start_loss=finite(trace.start_loss),
            constant_loss=finite(trace.probe.constant_loss) if trace.probe else None,
            moved=finite(trace.moved),
            steps=len(trace.losses),
        )


def finite(value: float | None) -> float | None:
    """The value, or None where it is NaN or infinite."""
    return float(value) if value is not None and math.isfinite(value) else None


def reconcile(
    observations: Sequence[Observation],
    *,
    among: Sequence[Observation] | None = None,
    constant_loss: float | None = None,
) -> list[Observation]:
    """Settle SLOW against COLLAPSED by comparing each observation with those `among` (by default, the rest).

    A burst that did not learn, at a rate above the one that learns best in similar bursts, was not too slow:
    it diverged. So did one whose weights stirred, at a higher rate than most similar bursts learned at.
    A burst that could not measure a constant output's loss is first judged against `constant_loss`, or else
    against the loss that the sweep's untrained models start from.
    """
    peers = observations if among is None else among
    reference = _untrained_loss(peers) if constant_loss is None else constant_loss
    judged = [_judge(observation, reference) for observation in observations]
    learned = [o for o in (_judge(peer, reference) for peer in peers) if o.outcome is Outcome.STABLE]
    slow = [index for index, observation in enumerate(judged) if observation.outcome is Outcome.SLOW]
    if not learned or not slow:
        return judged

    clips = [o.settings.clip for o in (*learned, *judged) if o.settings.clip is not None]
    off = math.log(max(clips, default=1.0)) + OFF_DISTANCE
    slices = np.array([_slice(o.settings, off) for o in learned])
    losses = np.array([math.inf if o.final_loss is None else o.final_loss for o in learned])
    clear = np.array([_learned_clearly(o) for o in learned])
    rates = np.array([o.settings.learning_rate for o in learned])
    for index in slow:
        own, offsets = observations[index], slices - _slice(judged[index].settings, off)
        # A tighter clip slows learning down, so bursts with a much looser one say nothing about this one.
        comparable = offsets[:, 2] <= ALIKE
        limits = [math.inf]
        if own.constant_loss is None:
            limits += _best_rate(rates, losses, _nearest(offsets, comparable | (not comparable.any())))
        else:
            # Its own measurements showed no harm. The less its weights moved, the more it takes to overrule them.
            alike = (offsets[:, 0] <= 0) & (np.abs(offsets[:, 1]) <= ALIKE)
            limits += _best_rate(rates, losses, _nearest(offsets, comparable & clear & alike))
            near, moved = _nearest(offsets, comparable), own.moved or 0.0
            if clear[near].any() and moved > STIRRED:
                limits += [np.median(rates[near]), *(_best_rate(rates, losses, near) if moved > MOVED_FAR else [])]
        if own.settings.learning_rate > min(limits):
            judged[index] = replace(judged[index], outcome=Outcome.COLLAPSED)
    return judged


def _nearest(offsets: Floats, among: NDArray[np.bool_]) -> NDArray[np.intp]:
    distances = np.where(among, np.square(offsets).sum(axis=1), np.inf)
    count = min(NEIGHBOURS, len(distances))
    return np.flatnonzero(among & (distances <= np.partition(distances, count - 1)[count - 1]))


def _best_rate(rates: Floats, losses: Floats, near: NDArray[np.intp]) -> list[float]:
    return [rates[near[np.argmin(losses[near])]]] if len(near) else []


def _learned_clearly(observation: Observation) -> bool:
    final, constant = observation.final_loss, observation.constant_loss
    return final is not None and constant is not None and gain(final, constant) >= CLEAR_GAIN


def _slice(settings: Settings, off: float) -> Floats:
    clip = off if settings.clip is None else math.log(settings.clip)
    return np.array([math.log(settings.batch_size), math.log(settings.init_scale), clip])


def _untrained_loss(observations: Sequence[Observation]) -> float | None:
    """The usual first loss at the smaller init scales. A large one starts far above a constant output."""
    started = [(o.settings.init_scale, o.start_loss) for o in observations if o.start_loss is not None]
    if not started:
        return None
    scales, losses = np.array(started).T
    return float(np.median(losses[scales <= np.median(scales)]))


def _judge(observation: Observation, reference: float | None) -> Observation:
    final = observation.final_loss
    if observation.constant_loss is not None or final is None or reference is None:
        return observation
    if observation.outcome not in (Outcome.SLOW, Outcome.STABLE):
        return observation
    start = reference if observation.start_loss is None else max(observation.start_loss, reference)
    if gain(final, reference) >= LEARNED_GAIN:
        outcome = Outcome.STABLE
    else:
        outcome = Outcome.COLLAPSED if above(final, start, BLIND_ROSE_FACTOR) else Outcome.SLOW
    return replace(observation, outcome=outcome, constant_loss=reference)
