"""Find the stretch of learning rates that holds the edge, however far from the usual values it lies."""

import itertools
import math
from collections.abc import Sequence

from stability.observation import Observation
from stability.outcome import Outcome
from stability.space import Axis

# No float32 model trains outside these rates.
RATE_LIMITS = Axis.between(1e-24, 1e9)
# The first rates lie a decade apart; a walk that finds nothing lengthens its stride up to MAX_STRIDE.
STRIDE, MAX_STRIDE = 10.0, 1e4
FIRST_POWERS = (0, 2, 1, -1)
# The search takes over once the edge is known within this factor.
TIGHT = 3.5
# Bracketing looks this far below the edge, so that the swept range holds every rate worth using.
DEPTH = 1e3
# Clipping and a small init can lift the edge far above the bracketed slice's; the range leaves them room.
LIFT = 1e3
# Bracketing may use this share of a sweep's bursts, and at least MIN_BURSTS.
BUDGET_SHARE, MIN_BURSTS = 0.25, 16


def budget(bursts: int) -> int:
    """The most bursts, out of a sweep's `bursts`, that bracketing may use."""
    return min(max(int(bursts * BUDGET_SHARE), MIN_BURSTS), bursts)


def next_rates(observations: Sequence[Observation], *, start: float, allowed: Axis | None = None) -> list[float]:
    """The rates to try next in one slice; none once the edge is bracketed or shown to lie outside `allowed`."""
    axis = allowed or RATE_LIMITS
    tried = sorted({observation.settings.learning_rate for observation in observations})
    if not tried:
        wanted = [start * STRIDE**power for power in FIRST_POWERS]
        if allowed:
            wanted = [axis.low, axis.high, math.sqrt(axis.low * axis.high)]
    else:
        wanted = _follow_up(observations, tried)
    rates = dict.fromkeys(min(max(float(f"{rate:.4g}"), axis.low), axis.high) for rate in wanted)
    return [rate for rate in rates if rate not in tried]


def rate_range(observations: Sequence[Observation]) -> Axis:
    """The range of rates to sweep after bracketing."""
    tried = [observation.settings.learning_rate for observation in observations]
    survivor, failures = _sides(observations)
    room = float(f"{failures[0] * LIFT:.2g}") if survivor and failures else 0.0
    return Axis.between(min(tried), min(max(*tried, room), RATE_LIMITS.high))


def _sides(observations: Sequence[Observation]) -> tuple[float | None, list[float]]:
    """The highest rate that learned (else that survived), and the rates above it that diverged or crashed."""

    def rates(*outcomes: Outcome) -> list[float]:
        return sorted(o.settings.learning_rate for o in observations if o.outcome in outcomes)

    survivor = max(rates(Outcome.STABLE) or rates(Outcome.SLOW), default=None)
    # Climbing on through crashes would find nothing that can be used.
    failures = rates(Outcome.NON_FINITE, Outcome.EXPLODED, Outcome.COLLAPSED, Outcome.ERROR)
    return survivor, [rate for rate in failures if rate > (survivor or 0.0)]


def _follow_up(observations: Sequence[Observation], tried: Sequence[float]) -> list[float]:
    survivor, failures = _sides(observations)
    stride = min(max(math.sqrt(tried[-1] / tried[0]) / STRIDE, STRIDE), MAX_STRIDE)
    if all(observation.outcome is Outcome.ERROR for observation in observations):
        # If a far lower rate crashes too, the cause lies in the other settings, which the search varies.
        return [tried[0] / DEPTH] if len(tried) <= len(FIRST_POWERS) else []
    if survivor is None:
        return [tried[0] / stride, tried[0] / stride**2]
    if not failures:
        return [tried[-1] * stride, tried[-1] * stride**2]

    wanted = []
    # One collapse may be a mislabelled slow burst with learning above it, so two failures are needed.
    if len(failures) < 2:
        wanted.append(tried[-1] * STRIDE)
    learned = any(observation.outcome is Outcome.STABLE for observation in observations)
    below = max(rate for rate in tried if rate < failures[0])
    if failures[0] / below > TIGHT:
        wanted.append(math.sqrt(below * failures[0]))
    elif not learned:
        # Nothing learned yet: the window may lie between two rates that both looked too slow.
        gaps = itertools.pairwise(max(rate, failures[0] / DEPTH) for rate in tried if rate <= survivor)
        wanted += [math.sqrt(low * high) for low, high in gaps if high / low > TIGHT]
    if not wanted and tried[0] > failures[0] / DEPTH * 1.1:
        wanted.append(float(f"{failures[0] / DEPTH:.1g}") / (1 if tried[0] > failures[0] / DEPTH * 2 else STRIDE))
    return wanted
