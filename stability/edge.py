"""The model of the edge: its basis functions, its link and its prior.

    P(diverge) = floor + (1 - floor - SURVIVAL) * link((log rate - g(slice)) / width(slice))

A slice is a batch size, an init scale and a clip. g is a linear trend in their logs plus smooth terms,
and log width is linear in them. The floor holds failures that ignore the rate, everywhere or in a pocket.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr

from stability import pockets
from stability.space import Floats, Settings, Space

# The link is a mixture of two normal distribution functions, as (weight, scale). That keeps the fit's
# integrals in closed form, and the wide one makes failures well below the edge less surprising.
LINK = ((0.75, 1.0), (0.25, 2.2))
# The share of bursts that survive far above the edge by luck. Without it, one of them would drag the edge up.
SURVIVAL = 0.005
# Highest order of a smooth term for one setting alone, and summed over settings that interact.
MAX_ORDER = 5
MAX_JOINT_ORDER = 4
# Prior standard deviations, in natural logs of the rate: of the edge's level, and of its slope per log of a
# setting (theory gives slopes between -2 and 1).
LEVEL_SD = 3.0
SLOPE_SD = 0.7
# A term's prior size falls with this power of its order, which allows a kink such as clipping's onset.
ORDER_DECAY = 1.5
# "Off" has terms of its own, as large as those of this order in the clip: even a high threshold can stop a blow-up.
OFF_ORDER = 1.0

# A shape is what the fit integrates over, with independent normal priors: log width; its slope along each setting;
# the log size of the smooth terms; each setting's share of that; the share of interactions; the log floor.
WIDTH, WIDTH_SLOPES, ROUGHNESS, CURVATURES, INTERACTION, FLOOR = 0, slice(1, 4), 4, slice(5, 8), 8, 9
PRIOR_MEAN = np.array([math.log(0.13), 0, 0, 0, math.log(0.35), 0, 0, 0, math.log(0.7), math.log(0.0005)])
PRIOR_SD = np.array([0.9, 0.7, 0.7, 0.7, 0.8, 0.6, 0.6, 0.6, 0.4, 1.7])
# After those comes the shape's pocket.
POCKET = slice(len(PRIOR_MEAN), len(PRIOR_MEAN) + pockets.COLUMNS)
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


@dataclass(frozen=True)
class Basis:
    """The functions of a slice that the edge is a weighted sum of."""

    space: Space

    @property
    def _spans(self) -> Floats:
        return np.array([a.log_span for a in (self.space.batch_size, self.space.init_scale, self.space.clip)])

    @property
    def _terms(self) -> Floats:
        """One row per smooth term: its order in batch size, init scale and clip, and whether it is for "off" only."""
        choices = [range(MAX_ORDER + 1 if span else 1) for span in self._spans]
        orders = [o for o in itertools.product(*choices) if sum(o) <= MAX_JOINT_ORDER or sum(o) == max(o)]
        terms = [(*order, 0) for order in orders if sum(order) > 1]
        if self.space.clip.off and self.space.clip.points:
            terms += [
                (batch, init, 0, 1) for batch, init, clip in orders if not clip and batch + init < MAX_JOINT_ORDER
            ]
        return np.array(terms, dtype=float).reshape(-1, 4)

    def __call__(self, settings: Sequence[Settings]) -> Floats:
        """One row per settings: the level, three trends, then the smooth terms."""
        positions, terms = self.space.slice_positions(settings), self._terms
        centred = 2 * positions - 1
        # Order 1 is a straight line, and the higher ones are cosines, which stay tame at the ends of a range.
        waves = np.cos(np.pi * positions[:, :, None] * np.arange(MAX_ORDER + 1))
        waves[:, :, 1] = centred
        smooth = waves[:, np.arange(3), terms[:, :3].astype(int)].prod(axis=2)
        off = np.array([s.clip is None for s in settings])[:, None]
        return np.hstack([np.ones((len(settings), 1)), centred * self._spans / 2, smooth * (off | (terms[:, 3] == 0))])

    def prior_sd(self, shapes: Floats) -> Floats:
        """Each function's prior size, for each row of `shapes` (laid out as PRIOR_MEAN)."""
        orders = self._terms[:, :3] + self._terms[:, 3:] * [0, 0, OFF_ORDER]
        involved = orders > 0
        count = involved.sum(axis=1)
        log_size = shapes[:, [ROUGHNESS]] + shapes[:, CURVATURES] @ (involved / count[:, None]).T
        log_size += shapes[:, [INTERACTION]] * (count - 1)
        smooth = np.exp(log_size) / np.linalg.norm(orders, axis=1) ** ORDER_DECAY
        fixed = np.array([LEVEL_SD, *[SLOPE_SD] * 3])
        return np.hstack([np.broadcast_to(fixed, (len(shapes), len(fixed))), smooth])

    def widths(self, shapes: Floats, settings: Sequence[Settings]) -> Floats:
        """The edge's width, in logs of the rate: one row per shape, one column per settings."""
        centred = self.space.slice_positions(settings) - 0.5
        return np.exp(shapes[:, [WIDTH]] + shapes[:, WIDTH_SLOPES] @ centred.T)

    def floors(self, shapes: Floats, settings: Sequence[Settings]) -> Floats:
        """The chance of failing at any rate, laid out as the widths."""
        local = pockets.floors(shapes[:, POCKET], self.space.slice_positions(settings))
        return np.minimum(np.exp(shapes[:, [FLOOR]]) + local, MAX_FLOOR)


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

    def floors(self, settings: Sequence[Settings]) -> Floats:
        return Basis(self.space).floors(self.shapes, settings)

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
