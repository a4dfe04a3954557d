"""The model of the edge: its basis functions, its link, and draws of it.

    P(diverge) = floor + (1 - floor - SURVIVAL) * link((log rate - g(slice)) / width(slice))

A slice is a batch size, an init scale, a clip and any extra settings. g is a linear trend in their logs plus smooth
terms, and log width is linear in them. The floor holds failures that ignore the rate, everywhere or in a weak spot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy.special import ndtr

from stability import weak_spots
from stability.settings import Settings
from stability.space import Floats, Space

# The link is a mixture of two normal distribution functions, as (weight, scale). That keeps the fit's
# integrals in closed form, and the wide one makes failures well below the edge less surprising.
LINK = ((0.75, 1.0), (0.25, 2.2))
# The share of bursts that survive far above the edge by luck. Without it, one of them would drag the edge up.
SURVIVAL = 0.005
# Highest order of a smooth term for one setting alone, and summed over settings that interact.
MAX_ORDER = 5
MAX_JOINT_ORDER = 4
# Interactions with an extra setting stop at this order, which keeps the weights fewer than the bursts.
MAX_EXTRA_JOINT_ORDER = 3
# Every slice begins with a batch size, an init scale and a clip.
USUAL, CLIP = 3, 2

# A shape is a row of what the fit integrates over: log width; its slope along each setting; five sizes that only
# the prior reads; the log floor; and a weak spot. The width's slopes along any extra settings end the row.
WIDTH, WIDTH_SLOPES, FLOOR = 0, slice(1, 4), 9
WEAK_SPOT = slice(FLOOR + 1, FLOOR + 1 + weak_spots.COLUMNS)
MAX_FLOOR = 0.95


def link(distance: Floats) -> Floats:
    """The chance of diverging at this many widths above the edge."""
    return np.asarray(sum(weight * ndtr(distance / scale) for weight, scale in LINK))


def inverse_link(chance: Floats) -> Floats:
    """The distance at which `link` gives this chance; minus infinity for a chance that it never goes down to."""
    distances, chances = _link_table()
    return np.interp(chance, chances, distances, left=-np.inf, right=np.inf)


@cache
def _link_table() -> tuple[Floats, Floats]:
    distances = np.linspace(-14, 14, 5601)
    return distances, link(distances)


@cache
def _terms(swept: tuple[bool, ...], off: bool) -> Floats:
    def highest(order: tuple[int, ...]) -> int:
        return MAX_EXTRA_JOINT_ORDER if any(order[USUAL:]) else MAX_JOINT_ORDER

    orders: list[tuple[int, ...]] = [()]
    for varies in swept:
        longer = ((*order, last) for order in orders for last in range(MAX_ORDER + 1 if varies else 1))
        orders = [order for order in longer if sum(order) <= highest(order) or sum(order) == max(order)]
    terms = [(*order, 0) for order in orders if sum(order) > 1]
    if off:
        terms += [(*order, 1) for order in orders if not order[CLIP] and sum(order) < highest(order)]
    return np.array(terms, dtype=float).reshape(-1, len(swept) + 1)


@dataclass(frozen=True)
class Basis:
    """The functions of a slice that the edge is a weighted sum of."""

    space: Space

    @cached_property
    def spans(self) -> Floats:
        """The lengths of the slice's axes, in logs."""
        return np.array([axis.log_span for axis in self.space.slice_axes])

    @property
    def trends(self) -> int:
        """How many of the weights are the level and the trends, which come first."""
        return 1 + len(self.spans)

    @property
    def terms(self) -> Floats:
        """One row per smooth term: its order in each of the slice's settings, and whether it is for "off" only."""
        return _terms(tuple(self.spans > 0), self.space.clip.off and bool(self.space.clip.points))

    def __call__(self, settings: Sequence[Settings]) -> Floats:
        """One row per settings: the level, a trend for each setting, then the smooth terms."""
        positions, terms = self.space.slice_positions(settings), self.terms
        centred = 2 * positions - 1
        # Order 1 is a straight line, and the higher ones are cosines, which stay tame at the ends of a range.
        waves = np.cos(np.pi * positions[:, :, None] * np.arange(MAX_ORDER + 1))
        waves[:, :, 1] = centred
        # An extra setting acts most steeply at an end, as at momentum 0, where cosines are flat. So it has polynomials.
        waves[:, USUAL:] = chebvander(np.clip(centred[:, USUAL:], -1, 1), MAX_ORDER)
        smooth = waves[:, np.arange(len(self.spans)), terms[:, :-1].astype(int)].prod(axis=2)
        off = np.array([s.clip is None for s in settings])[:, None]
        return np.hstack([np.ones((len(settings), 1)), centred * self.spans / 2, smooth * (off | (terms[:, -1] == 0))])


def widths_at(shapes: Floats, positions: Floats) -> Floats:
    """The edge's width, in logs of the rate: one row per shape, one column per slice's positions."""
    slopes = np.hstack([shapes[:, WIDTH_SLOPES], extra_slopes(shapes, positions.shape[1] - USUAL)])
    return np.exp(shapes[:, [WIDTH]] + slopes @ (positions - 0.5).T)


def extra_slopes(shapes: Floats, extras: int) -> Floats:
    return shapes[:, shapes.shape[1] - extras :]


def floors_at(shapes: Floats, positions: Floats) -> Floats:
    """The chance of failing at any rate, laid out as the widths."""
    return np.minimum(np.exp(shapes[:, [FLOOR]]) + weak_spots.floors(shapes[:, WEAK_SPOT], positions), MAX_FLOOR)


@dataclass(frozen=True, kw_only=True, eq=False)
class Posterior:
    """Equally likely draws of the edge. Results have one row per draw and one column per settings."""

    space: Space
    weights: Floats
    shapes: Floats

    def log_edges(self, settings: Sequence[Settings]) -> Floats:
        return self.weights @ Basis(self.space)(settings).T

    def widths(self, settings: Sequence[Settings]) -> Floats:
        return widths_at(self.shapes, self.space.slice_positions(settings))

    def floors(self, settings: Sequence[Settings]) -> Floats:
        return floors_at(self.shapes, self.space.slice_positions(settings))

    def risks(self, settings: Sequence[Settings]) -> Floats:
        log_rates = np.log([s.learning_rate for s in settings])
        floor = self.floors(settings)
        distance = (log_rates - self.log_edges(settings)) / self.widths(settings)
        return floor + (1 - floor - SURVIVAL) * link(distance)

    def log_rates_at(self, risk: float, settings: Sequence[Settings]) -> Floats:
        """The log rate at which each draw reaches `risk`, in the slice of each settings."""
        floor = self.floors(settings)
        distance = inverse_link((risk - floor) / (1 - floor - SURVIVAL))
        return self.log_edges(settings) + self.widths(settings) * distance
