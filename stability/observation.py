"""A burst reduced to what the fits need, and the labels that only other bursts can settle."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stability.judge import label
from stability.outcome import LEARNED_GAIN, MOVED_FAR, ROSE_CLEARLY, Outcome, Trace, above, gain, unlearned
from stability.settings import Settings, extra_logs
from stability.space import OFF_DISTANCE, Floats

# The best rate of a slice is read from this many of the most similar bursts that learned.
NEIGHBOURS = 8
# Init scales or clips whose logs differ by no more than this (a third) behave alike.
ALIKE = 0.3
# So do warm-ups and the optimizer's arguments within a factor of two.
EXTRAS_ALIKE = 0.7
# A gain that noise cannot turn into none.
CLEAR_GAIN = 0.25
# Where targets are noisy, no model gets a tenth below a constant. Then a burst has learned if it gains this share of
# what the best one does, and this many standard errors. The constant itself may be off by up to LEAST_GAIN.
BEST_SHARE, GAIN_NOISES, LEAST_GAIN = 0.25, 3.0, 0.005
# There it has failed to learn only if it falls short by this many standard errors.
SHORTFALL_NOISES = 2.0
# Models that usually start this many times above a constant's loss, as with a rare class, first fall to that loss.
PLATEAU_FACTOR = 3.0
# A model that ends this many times above a constant's loss is not resting there.
RESTING_FACTOR = 2.0
# Where no burst learned, the best so many show at which rates learning lies.
BEST_EXAMPLES = 3
# Without a probe, a loss that ends this many times above its start was wrecked, wherever the best rate lies.
BLIND_ROSE_FACTOR = 2.0
# Weights that moved by less than this share of their norm were hardly trained, however high the rate looks.
STIRRED = 0.15
# A pretrained model learns, and is wrecked, with far less movement than that. So weights have also stirred once they
# moved this many times as far as those of bursts that learned.
STIRRED_FACTOR = 2.0
# Too low a rate leaves the loss where it was. It cannot lift it this many times above both its start and a constant's.
WORSE_FACTOR = 1.1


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
    close_loss: float | None = None  # the final loss as more examples show it, on the scale of `constant_loss`
    noise: float | None = None  # the standard error of that; without it, only `final_loss` counts
    error: str | None = None  # the first line of a crash's message
    is_short: bool = False  # whether it was to end once it had learned or stalled
    share: float = 1.0  # of a full burst's steps, that a short one made

    @property
    def reached_constant(self) -> bool:
        """Whether the loss fell from far above a constant's to about that, which training at a sound rate does."""
        start, final, constant = self.start_loss, self.close_loss, self.constant_loss
        if start is None or final is None or constant is None or self.outcome.diverged:
            return False
        return above(start, constant, PLATEAU_FACTOR) and not above(final, constant, 1 + ROSE_CLEARLY)

    @classmethod
    def of(cls, settings: Settings, trace: Trace | None) -> "Observation":
        """Label a trace; a burst that left none is an error."""
        if trace is None:
            return cls(settings=settings, outcome=Outcome.ERROR)
        close_loss = noise = None
        if (probe := trace.probe) is None:
            noise = None if trace.may_rise_by else trace.tail_noise
        elif probe.close_gain is not None and probe.gain_noise is not None:
            close_loss = probe.constant_loss - probe.close_gain * abs(probe.constant_loss)
            noise = probe.gain_noise * abs(probe.constant_loss)
        return cls(
            settings=settings,
            outcome=label(trace),
            final_loss=finite(trace.final_loss),
            start_loss=None if trace.may_rise_by else finite(trace.start_loss),  # Such losses have no gain to judge.
            constant_loss=finite(trace.probe.constant_loss) if trace.probe else None,
            moved=finite(trace.moved),
            steps=len(trace.losses),
            close_loss=finite(close_loss),
            noise=finite(noise),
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
    it diverged. So did one whose weights stirred, at a higher rate than most similar bursts learned at,
    or that stirred them and ended worse than it began.
    A burst that could not measure a constant output's loss is first judged against `constant_loss`, or else
    against the loss that the sweep's untrained models start from. Where even the best bursts gain little over a
    constant, learning is judged against them and the noise of the measurement.
    """
    peers = observations if among is None else among
    judged = _reconciled(observations, peers, constant_loss)
    if not any(one.is_short for one in observations):
        return judged
    # That a full burst learned does not show that a short one had the time to.
    short = _reconciled(observations, [peer for peer in peers if peer.is_short], constant_loss)
    return [among_short if one.is_short else one for one, among_short in zip(judged, short, strict=True)]


def _reconciled(
    observations: Sequence[Observation], peers: Sequence[Observation], constant_loss: float | None
) -> list[Observation]:
    blind = _BlindJudge(peers, constant_loss)
    peers = [blind(peer) for peer in peers]
    needed = _needed_gain(peers)
    # In such sweeps a healthy burst ends near a constant's loss, so that alone is no sign of a collapse.
    faint = needed < LEARNED_GAIN or _has_plateau(peers)
    judged = [blind(observation) for observation in observations]
    if faint:
        judged, peers = ([_by_noise(observation, needed) for observation in group] for group in (judged, peers))
    judged = [replace(one, outcome=Outcome.COLLAPSED) if _got_worse(one) else one for one in judged]
    learned = [peer for peer in peers if peer.outcome is Outcome.STABLE]
    if faint and not learned:
        learned = sorted((peer for peer in peers if _close_gain(peer)), key=_gain, reverse=True)[:BEST_EXAMPLES]
    slow = [index for index, observation in enumerate(judged) if observation.outcome is Outcome.SLOW]
    if not learned or not slow:
        return judged

    clips = [o.settings.clip for o in (*learned, *judged) if o.settings.clip is not None]
    off = math.log(max(clips, default=1.0)) + OFF_DISTANCE
    like = learned[0].settings
    slices = np.array([_slice(o.settings, off, like) for o in learned])
    losses = np.array([math.inf if o.final_loss is None else o.final_loss for o in learned])
    gains = np.array([_gain(o) for o in learned])
    clear = gains >= CLEAR_GAIN
    rates = np.array([o.settings.learning_rate for o in learned])
    # The best of bursts that did not learn show nothing of how far learning moves the weights.
    moves = np.array([(o.outcome is Outcome.STABLE and o.moved) or math.inf for o in learned])
    for index in slow:
        own, offsets = observations[index], slices - _slice(judged[index].settings, off, like)
        # A tighter clip slows learning down, so bursts with a much looser one say nothing about this one.
        comparable = offsets[:, 2] <= ALIKE
        limits = [math.inf]
        if own.constant_loss is None:
            limits += _best_rate(rates, losses, _nearest(offsets, comparable | (not comparable.any())))
        elif faint:
            near, (gained, noise) = _nearest(offsets, np.full(len(rates), True)), _close_gain(own) or (_gain(own), 0.0)
            usual = float(np.median(gains[near]))
            if _stirred(own, moves[near]) and gained + SHORTFALL_NOISES * noise < min(needed, usual):
                limits.append(_usual_rate(rates[near], slices[near]))
        else:
            # Its own measurements showed no harm. The less its weights moved, the more it takes to overrule them.
            alike = (offsets[:, 0] <= 0) & (np.abs(offsets[:, 1]) <= ALIKE)
            alike &= (np.abs(offsets[:, 3:]) <= EXTRAS_ALIKE).all(axis=1)
            limits += _best_rate(rates, losses, _nearest(offsets, comparable & clear & alike))
            near, moved = _nearest(offsets, comparable), own.moved or 0.0
            if clear[near].any() and _stirred(own, moves[near]):
                limits.append(_usual_rate(rates[near], slices[near]))
                limits += _best_rate(rates, losses, near) if moved > MOVED_FAR else []
        if own.settings.learning_rate > min(limits):
            judged[index] = replace(judged[index], outcome=Outcome.COLLAPSED)
    return judged


def _got_worse(observation: Observation) -> bool:
    """Whether a burst that looks slow stirred its weights, and ended clearly worse than no training at all."""
    start, constant = observation.start_loss, observation.constant_loss
    final = observation.final_loss if observation.close_loss is None else observation.close_loss
    if observation.outcome is not Outcome.SLOW or start is None or constant is None or final is None:
        return False
    clearly = final - max(start, constant) > SHORTFALL_NOISES * (observation.noise or 0.0)
    return (observation.moved or 0.0) > STIRRED and clearly and above(final, max(start, constant), WORSE_FACTOR)


def _stirred(observation: Observation, moves_of_learners: Floats) -> bool:
    return (observation.moved or 0.0) > min(STIRRED, STIRRED_FACTOR * float(np.median(moves_of_learners)))


def _nearest(offsets: Floats, among: NDArray[np.bool_]) -> NDArray[np.intp]:
    distances = np.where(among, np.square(offsets).sum(axis=1), np.inf)
    count = min(NEIGHBOURS, len(distances))
    return np.flatnonzero(among & (distances <= np.partition(distances, count - 1)[count - 1]))


def _usual_rate(rates: Floats, slices: Floats) -> float:
    """Each slice counts once. Otherwise the many bursts that settle the user's own low rate would outvote the rest."""
    by_slice = defaultdict(list)
    for rate, one in zip(rates.tolist(), slices.tolist(), strict=True):
        by_slice[tuple(one)].append(rate)
    return float(statistics.median(map(statistics.median, by_slice.values())))


def _best_rate(rates: Floats, losses: Floats, near: NDArray[np.intp]) -> list[float]:
    return [rates[near[np.argmin(losses[near])]]] if len(near) else []


def _gain(observation: Observation) -> float:
    final, constant = observation.final_loss, observation.constant_loss
    return -math.inf if final is None or constant is None else gain(final, constant)


def _close_gain(observation: Observation) -> tuple[float, float] | None:
    """The gain and its standard error, where both were measured."""
    loss, constant, noise = observation.close_loss, observation.constant_loss, observation.noise
    if loss is None or not constant or noise is None or observation.outcome in (Outcome.NON_FINITE, Outcome.EXPLODED):
        return None
    return gain(loss, constant), noise / abs(constant)


def _needed_gain(peers: Sequence[Observation]) -> float:
    """The gain that counts as learning in this sweep."""
    close = [_close_gain(peer) for peer in peers]
    if not any(close):
        return LEARNED_GAIN
    gains = (
        found[0] - found[1] if found else _gain(peer)
        for peer, found in zip(peers, close, strict=True)
        if found or peer.outcome is Outcome.STABLE
    )
    return min(max(BEST_SHARE * max(gains), LEAST_GAIN), LEARNED_GAIN)


def _has_plateau(peers: Sequence[Observation]) -> bool:
    if not any(_close_gain(peer) for peer in peers if peer.moved is not None):
        return False
    started = [
        (o.settings.init_scale, o.start_loss, o.constant_loss) for o in peers if o.start_loss and o.constant_loss
    ]
    scales, starts, constants = np.array(started, dtype=float).reshape(-1, 3).T
    return bool(np.median((starts / constants)[scales <= np.median(scales)]) > PLATEAU_FACTOR) if started else False


def _by_noise(observation: Observation, needed: float) -> Observation:
    """STABLE if a closer look shows that it learned. One that rests near a constant's loss is SLOW for a start."""
    if (close := _close_gain(observation)) is None or (final := observation.close_loss) is None:
        return observation
    outcome: Outcome = observation.outcome
    resting = close[0] > 1 - RESTING_FACTOR and not above(final, observation.start_loss or final, 1 + ROSE_CLEARLY)
    if close[0] >= min(max(needed, GAIN_NOISES * close[1]), LEARNED_GAIN):
        outcome = Outcome.STABLE
    elif resting or outcome is Outcome.STABLE:
        outcome = Outcome.SLOW
    return replace(observation, outcome=outcome, final_loss=final)


def _slice(settings: Settings, off: float, like: Settings) -> Floats:
    clip = off if settings.clip is None else math.log(settings.clip)
    return np.array([math.log(settings.batch_size), math.log(settings.init_scale), clip, *extra_logs(settings, like)])


class _BlindJudge:
    """Labels the bursts that have only their training losses, against where the sweep's models start."""

    def __init__(self, peers: Sequence[Observation], constant_loss: float | None) -> None:
        self._constant_known, self._reference = constant_loss is not None, constant_loss
        self._start: tuple[float, float] | None = None
        if started := [(o.settings.init_scale, o.start_loss) for o in peers if o.start_loss is not None]:
            scales, losses = np.array(started).T
            usual = losses[scales <= np.median(scales)]  # a large init starts far above a constant output
            self._reference = float(np.median(usual)) if constant_loss is None else constant_loss
            self._one_scale = np.ptp(scales) == 0
            with np.errstate(all="ignore"):
                self._start = float(usual.mean()), float(usual.std() / math.sqrt(len(usual)))

    def __call__(self, observation: Observation) -> Observation:
        final, reference = observation.final_loss, self._reference
        if observation.constant_loss is not None or final is None or reference is None:
            return observation
        if observation.outcome not in (Outcome.SLOW, Outcome.STABLE):
            return observation
        start = reference if observation.start_loss is None else max(observation.start_loss, reference)
        if self._unlearned(observation, final):
            outcome = Outcome.EXPLODED
        elif gain(final, reference) >= LEARNED_GAIN:
            outcome = Outcome.STABLE
        else:
            outcome = Outcome.COLLAPSED if above(final, start, BLIND_ROSE_FACTOR) else Outcome.SLOW
        # A small gain over the first losses says nothing, as a model that ignores its input makes one too.
        close_loss = final if self._constant_known else None
        return replace(observation, outcome=outcome, constant_loss=reference, close_loss=close_loss)

    def _unlearned(self, observation: Observation, final: float) -> bool:
        if self._start is None or observation.noise is None:
            return False
        start, noise = self._start
        if not self._one_scale and observation.start_loss is not None:
            start = max(start, observation.start_loss)
        return unlearned(final, start, math.hypot(noise, observation.noise))
