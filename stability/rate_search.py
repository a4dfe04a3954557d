"""Find one slice's edge in few bursts: each runs where the edge most probably is, given all the earlier ones."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from stability.bracket import RATE_LIMITS
from stability.edge import SURVIVAL, WIDTH, link
from stability.observation import Observation
from stability.outcome import Outcome
from stability.prior import MEAN, SD
from stability.space import Axis

# Before any burst, the edge lies about this many times above the user's rate, give or take this factor. The doubt is
# Cauchy's, so that strides lengthen while every burst ends alike.
USUAL_HEADROOM, DOUBT_FACTOR = 10.0, 10.0
GRID_STEP = 0.04  # in logs of the rate
WIDTHS = np.exp(MEAN[WIDTH] + SD[WIDTH] * np.array([-1.0, -0.3, 0.3, 1.0]))
# The last bursts run at these shares of the edge, unless one has run within this factor. They show whether rates that
# are worth recommending learn.
LOW_SHARES, NEAR_FACTOR = (1 / 5, 1 / 25), 2.3
# After this many bursts that all crashed, the rate is not the cause.
MAX_CRASHES = 3


def next_rates(
    tried: Sequence[Observation], *, start: float, allowed: Axis | None, count: int, left: int
) -> list[float]:
    """Up to `count` rates to run at once, when `left` bursts remain. The very first is the user's own, `start`."""
    axis, count = allowed or RATE_LIMITS, min(count, left)
    if len(tried) >= MAX_CRASHES and all(one.outcome is Outcome.ERROR for one in tried):
        return []
    *rates, edge = _edge_quantiles(tried, start, axis, [*((np.arange(count) + 0.5) / count), 0.5])
    ran = np.log([one.settings.learning_rate for one in tried])
    lows = [max(edge * share, axis.low) for share in LOW_SHARES]
    lows = [low for low in lows if not (np.abs(ran - math.log(low)) < math.log(NEAR_FACTOR)).any()]
    if len(ran) and ran.min() < math.log(edge * LOW_SHARES[-1]):
        lows = [low for low in lows if low > edge * LOW_SHARES[-1]]
    rounded = [float(f"{rate:.4g}") for rate in (lows if left - count < len(lows) else []) + rates]
    return [min(max(rate, axis.low), axis.high) for rate in [start] * (not tried) + rounded][:count]


def _edge_quantiles(tried: Sequence[Observation], start: float, axis: Axis, shares: Sequence[float]) -> list[float]:
    edges = np.arange(math.log(axis.low) - 1, math.log(axis.high) + 1, GRID_STEP)
    belief = np.tile(
        -np.log1p(((edges - math.log(start * USUAL_HEADROOM)) / math.log(DOUBT_FACTOR)) ** 2), (len(WIDTHS), 1)
    )
    for one in tried:
        risk = SURVIVAL + (1 - 2 * SURVIVAL) * link((math.log(one.settings.learning_rate) - edges) / WIDTHS[:, None])
        belief += np.log(risk if one.outcome.diverged or one.outcome is Outcome.ERROR else 1 - risk)
    found: list[float] = np.exp(np.interp(shares, softmax(belief).sum(axis=0).cumsum(), edges)).tolist()
    return found
