"""The model of the edge: its basis functions, its link and its prior.

    P(diverge) = floor + (1 - floor - SURVIVAL) * link((log rate - g(slice)) / width(slice))

A slice is a batch size, an init scale and a clip. g is a linear trend in their logs plus a cosine series,
and log width is linear in them. The floor holds failures that ignore the rate.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr

from stability.space import Floats, Settings, Space

# The link is a mixture of two normal distribution functions, as (weight, scale). That keeps the fit's
# integrals in closed form, and the wide one makes failures well below the edge less surprising.
LINK = ((0.75, 1.0), (0.25, 2.2))
# The share of bursts that survive far above the edge by luck. Without it, one of them would drag the edge up.
SURVIVAL = 0.005
# Highest cosine order for one setting alone, and summed over settings that interact.
MAX_ORDER = 5
MAX_JOINT_ORDER = 4
# Prior standard deviations, in natural logs of the rate: of the edge's level; of its slope per log of a
# setting (theory gives slopes between -2 and 1); and of the step between the largest clip and "off".
LEVEL_SD = 3.0
SLOPE_SD = 0.7
OFF_SD = 0.25
# A cosine's prior size falls with this power of its order, which allows a kink such as clipping's onset.
ORDER_DECAY = 1.5

# What the fit integrates over, with independent normal priors: log width; its slope along each of the three
# settings; the log size of each setting's curvature; the log share of that in interactions; the log floor.
WIDTH, WIDTH_SLOPES, CURVATURES, INTERACTION, FLOOR = 0, slice(1, 4), slice(4, 7), 7, 8
PRIOR_MEAN = np.array([math.log(0.15), 0, 0, 0, *[math.log(0.25)] * 3, math.log(0.6), math.log(0.001)])
PRIOR_SD = np.array([1.2, 0.7, 0.7, 0.7, 0.9, 0.9, 0.9, 0.5, 1.8])
MAX_FLOOR = 0.9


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


@dataclass(frozen=True)
class Basis:
    """The functions of a slice that the edge is a weighted sum of."""

    space: Space

    @property
    def _spans(self) -> Floats:
        return np.array([a.log_span for a in (self.space.batch_size, self.space.init_scale, self.space.clip)])

    @property
    def _orders(self) -> Floats:
        choices = [range(MAX_ORDER + 1 if span else 1) for span in self._spans]
        kept = [o for o in itertools.product(*choices) if sum(o) <= MAX_JOINT_ORDER or sum(o) == max(o)]
        return np.array(kept[1:], dtype=float).reshape(-1, 3)

    def __call__(self, settings: Sequence[Settings]) -> Floats:
        """One row per settings: level, three trends, three terms for "off", then the cosines."""
        positions = self.space.slice_positions(settings)
        ones = np.ones((len(settings), 1))
        off = np.array([s.clip is None and not self.space.clip.pinned for s in settings])[:, None]
        cosines = np.cos(np.pi * positions[:, None, :] * self._orders).prod(axis=2)
        trends = (positions - 0.5) * self._spans
        return np.hstack([ones, trends, off * np.hstack([ones, positions[:, :2] - 0.5]), cosines])

    def prior_sd(self, shapes: Floats) -> Floats:
        """Each function's prior size, for each row of `shapes` (laid out as PRIOR_MEAN)."""
        orders = self._orders
        involved = orders > 0
        count = involved.sum(axis=1)
        log_size = shapes[:, CURVATURES] @ (involved / count[:, None]).T + shapes[:, [INTERACTION]] * (count - 1)
        cosines = np.exp(log_size) / np.linalg.norm(orders, axis=1) ** ORDER_DECAY
        fixed = np.array([LEVEL_SD, *[SLOPE_SD] * 3, *[OFF_SD] * 3])
        return np.hstack([np.broadcast_to(fixed, (len(shapes), len(fixed))), cosines])

    def widths(self, shapes: Floats, settings: Sequence[Settings]) -> Floats:
        """The edge's width, in logs of the rate: one row per shape, one column per settings."""
        centred = self.space.slice_positions(settings) - 0.5
        return np.exp(shapes[:, [WIDTH]] + shapes[:, WIDTH_SLOPES] @ centred.T)


def floors(shapes: Floats) -> Floats:
    """A column with each shape's chance of failing at any rate."""
    return np.minimum(np.exp(shapes[:, [FLOOR]]), MAX_FLOOR)


@dataclass(frozen=True, kw_only=True, eq=False)
class Posterior:
    """Equally likely draws of the edge. Results have one row per draw and one column per settings."""

    space: Space
    weights: Floats
    shapes: Floats

    def log_edges(self, settings: Sequence[Settings]) -> Floats:
        return self.weights @ Basis(self.space)(settings).T

    def widths(self, settings: Sequence[Settings]) -> Floats:
        return Basis(self.space).widths(self.shapes, settings)

    def risks(self, settings: Sequence[Settings]) -> Floats:
        log_rates = np.log([s.learning_rate for s in settings])
        floor = floors(self.shapes)
        distance = (log_rates - self.log_edges(settings)) / self.widths(settings)
        return floor + (1 - floor - SURVIVAL) * link(distance)

    def log_rates_at(self, risk: float, settings: Sequence[Settings]) -> Floats:
        """The log rate at which each draw reaches `risk`, in the slice of each settings."""
        floor = floors(self.shapes)
        distance = inverse_link((risk - floor) / (1 - floor - SURVIVAL))
        return self.log_edges(settings) + self.widths(settings) * distance
