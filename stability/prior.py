"""What an edge looks like before any burst has run: the prior of the shapes, and of the weights given a shape."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from stability.edge import CLIP, FLOOR, USUAL, WEAK_SPOT, WIDTH, WIDTH_SLOPES, Basis
from stability.settings import Settings
from stability.space import Floats, Space

# Standard deviations, in natural logs of the rate: of the edge's level, and of its slope per log of a setting
# (theory gives slopes between -2 and 1).
LEVEL_SD = 3.0
SLOPE_SD = 0.7
# A smooth term's size falls with this power of its order.
ORDER_DECAY = 1.5
# "Off" has terms of its own, as large as those of this order in the clip: even a high threshold can stop a blow-up.
OFF_ORDER = 1.0
# The edge climbs steeply with a small batch size and levels off at a large one, so those terms are this much larger.
BATCH_BEND = 2.0

# The parts of a shape that only the prior reads, as logs of sizes: all smooth terms, each setting's share of that,
# the share of interactions, and that of "off".
ROUGHNESS, CURVATURES, INTERACTION, OFF = 4, slice(5, 8), 8, WEAK_SPOT.stop
# Two bends recur, and smooth terms alone would need many bursts to follow them. Each has a place, from 0 to 1 along
# its setting, and a log slope. A clip below the usual gradient's size shortens every step, which lifts the edge.
# Past some init scale the loss starts so sharply curved that the first steps blow up, unless they are clipped.
CLIP_BEND, CLIP_SLOPE, INIT_BEND, INIT_SLOPE = range(OFF + 1, OFF + 5)
# How gradually each one sets in, and how far its place is left to the weights, in logs of its setting.
CLIP_SOFTNESS, INIT_SOFTNESS, BEND_SD = 0.35, 0.2, 0.5
# Gradients shrink with a power of the batch size between 0 and a half, and the clip's bend moves with them.
BATCH_POWER, BATCH_POWER_SD = 0.25, 0.25
# The init's bend fades over this many logs of the clip, and is this much steeper again without one.
CLIP_FADE, UNCLIPPED_FACTOR = 1.5, 2.0
# A bend is turned into weights on this many values of each setting, to about this error.
GRID_VALUES, GRID_ERROR = 11, 0.03
# With extra settings a whole grid would be too large, and this many random points stand for it.
GRID_POINTS = 768
# A warm-up spares those first steps too. One of this length halves the init's bend.
INIT_BEND_STEPS = 12
# Each extra setting adds a curvature and a slope of the width to a shape, with the same priors as the others have.
CURVATURE_SD, WIDTH_SLOPE_SD = 0.6, 0.7
# A short burst has less time to fail, or to heal. So its edge lies off a full one's, by a lift in logs of the rate.
# Its level is small in most sweeps, and large where failures come late. These are the chance of each kind of sweep, and
# the level's standard deviation there.
LIFT_LEVELS = ((0.9, 0.2), (0.1, 0.7))
# Small batches fail by rare, noisy steps, which a short burst can miss. So the lift falls with the log of the batch
# size, from its level at this size, by about this slope with this standard deviation.
LIFT_BATCH, LIFT_SLOPE, LIFT_SLOPE_SD = 32, -0.04, 0.06

_NORMALS: list[tuple[int | slice, float, float]] = [
    (WIDTH, math.log(0.13), 0.9),
    (WIDTH_SLOPES, 0.0, WIDTH_SLOPE_SD),
    (ROUGHNESS, math.log(0.28), 0.8),
    (CURVATURES, 0.0, CURVATURE_SD),
    (INTERACTION, math.log(0.7), 0.4),
    (FLOOR, math.log(0.0005), 1.7),
    (WEAK_SPOT, 0.0, 1.0),  # unused: a weak spot is chosen from a list
    (OFF, 0.0, 0.6),
    (CLIP_BEND, 0.5, 0.25),
    (CLIP_SLOPE, math.log(0.5), 1.0),
    (INIT_BEND, 0.55, 0.2),
    (INIT_SLOPE, math.log(0.5), 1.0),
]
MEAN, SD = np.empty((2, INIT_SLOPE + 1))
for _part, _mean, _sd in _NORMALS:
    MEAN[_part], SD[_part] = _mean, _sd


class Prior:
    """Given a shape, the weights are normal around zero. The `normal` parts of a shape have a `mean` and an `sd`."""

    def __init__(self, space: Space) -> None:
        self.basis = basis = Basis(space)
        self.mean = np.append(MEAN, np.zeros(2 * space.extras))
        self.sd = np.append(SD, np.repeat([CURVATURE_SD, WIDTH_SLOPE_SD], space.extras))
        self.normal = np.delete(np.arange(len(self.mean)), WEAK_SPOT)
        if space.extras:
            grid = [space.at(point) for point in np.random.default_rng(0).random((GRID_POINTS, len(space.names)))]
        else:
            shares = np.linspace(0, 1, GRID_VALUES)
            grid = space.slices(dict.fromkeys(map(axis.at, shares)) for axis in space.slice_axes)
        self._positions, self._extras = np.hsplit(space.slice_positions(grid), [USUAL])
        self._cold = 1 / (1 + np.array([settings.warmup_steps for settings in grid]) / INIT_BEND_STEPS)
        self._off = np.array([settings.clip is None for settings in grid])
        design, ridge = basis(grid), np.diag(np.square(GRID_ERROR / self.sizes(self.mean[None])[0]))
        self._to_weights = np.linalg.solve(design.T @ design + ridge, design.T).T

    def sizes(self, shapes: Floats) -> Floats:
        """Each weight's standard deviation without the bends, for each shape."""
        terms = self.basis.terms
        orders = terms[:, :-1].copy()
        orders[:, CLIP] += terms[:, -1] * OFF_ORDER
        curvatures = np.hstack([shapes[:, CURVATURES], shapes[:, len(MEAN) :][:, : self.basis.space.extras]])
        involved = orders > 0
        count = involved.sum(axis=1)
        log_size = shapes[:, [ROUGHNESS]] + curvatures @ (involved / count[:, None]).T
        log_size += shapes[:, [INTERACTION]] * (count - 1) + shapes[:, [OFF]] * terms[:, -1]
        smooth = np.exp(log_size) / np.linalg.norm(orders, axis=1) ** ORDER_DECAY
        smooth[:, involved[:, 0] & (count == 1)] *= BATCH_BEND
        fixed = np.array([LEVEL_SD, *[SLOPE_SD] * len(self.basis.spans)])
        return np.hstack([np.broadcast_to(fixed, (len(shapes), len(fixed))), smooth])

    def covariances(self, shapes: Floats) -> Floats:
        """The weights' covariance, for each shape."""
        bends = np.stack([*self._clip_bend(shapes), *self._init_bend(shapes)], axis=1) @ self._to_weights
        sizes = self.sizes(shapes)
        return np.asarray(bends.transpose(0, 2, 1) @ bends + np.square(sizes)[:, None, :] * np.eye(sizes.shape[1]))

    def _clip_bend(self, shapes: Floats) -> list[Floats]:
        """The bend on the grid, and how it changes if its place is elsewhere or moves with the other settings."""
        batch, init, _ = ((self._positions - 0.5) * self.basis.spans[:USUAL]).T
        past = (shapes[:, [CLIP_BEND]] - self._positions[:, 2]) * self.basis.spans[2] - BATCH_POWER * batch
        bend, shift = np.exp(shapes[:, [CLIP_SLOPE]]) * ~self._off * _hinge(past, CLIP_SOFTNESS)
        others = [init, *(2 * self._extras - 1).T]
        return [bend, shift * BEND_SD, shift * BATCH_POWER_SD * batch, *(shift * BEND_SD * one for one in others)]

    def _init_bend(self, shapes: Floats) -> list[Floats]:
        past = (self._positions[:, 1] - shapes[:, [INIT_BEND]]) * self.basis.spans[1]
        bend, shift = np.exp(shapes[:, [INIT_SLOPE]]) * _hinge(past, INIT_SOFTNESS) * self._cold
        loose = np.exp((self._positions[:, 2] - self._positions[:, 2].max()) * self.basis.spans[2] / CLIP_FADE)
        return [bend * loose, bend * self._off * UNCLIPPED_FACTOR, shift * self._off * BEND_SD]


def lift_terms(settings: Sequence[Settings]) -> tuple[Floats, Floats]:
    """The lift to expect at each settings, and the row of terms that may add to it: a level and a slope."""
    batch = np.log([one.batch_size / LIFT_BATCH for one in settings])
    return LIFT_SLOPE * batch, np.column_stack([np.ones(len(settings)), batch])


def _hinge(past: Floats, softness: float) -> Floats:
    """A rounded max(0, past), and its slope."""
    return np.stack([softness * np.logaddexp(0, past / softness), expit(past / softness)])
