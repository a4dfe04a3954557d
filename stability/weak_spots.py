"""Weak spots: parts of the space where some bursts fail whatever the rate.

A rare batch that only clipping survives, or an init scale that overflows, fails far below the edge and only in
part of the space. One floor for the whole space would average that away and call those settings safe. So each
draw of the posterior may hold one weak spot: a stretch of one setting, with a floor of its own.
"""

import numpy as np

from stability.settings import SLICE_NAMES, show
from stability.space import Floats, Space

# Stretches as (setting, low, high), in positions from 0 to 1: small or large batches, a large or small init,
# and clipping that is off, loose or tight.
STRETCHES = (
    (0, 0.0, 0.2), (0, 0.0, 0.49), (0, 0.51, 1.0),
    (1, 0.6, 1.0), (1, 0.8, 1.0), (1, 0.0, 0.25),
    (2, 0.99, 1.0), (2, 0.55, 1.0), (2, 0.0, 0.25),
)  # fmt: skip
# Each extra setting has its two ends: no warm-up, say, or a long memory.
EXTRA_STRETCHES = ((0.0, 0.25), (0.75, 1.0))
FLOORS = (0.1, 0.3, 0.9)
# The prior chance that a workload has any weak spot.
PRIOR_CHANCE = 0.1
# A weak spot is a row of (setting, low, high, floor).
NONE = (0, 0.0, 0.0, 0.0)
COLUMNS = len(NONE)


def candidates(space: Space) -> tuple[Floats, Floats]:
    """Every possible weak spot, "none" first, and the prior chance of each."""
    axes = space.slice_axes
    extra = ((index, *ends) for index in range(len(SLICE_NAMES), len(axes)) for ends in EXTRA_STRETCHES)
    stretches = [*STRETCHES, *extra]
    spots = [(*stretch, floor) for stretch in stretches for floor in FLOORS if not axes[stretch[0]].pinned]
    prior = np.array([1 - PRIOR_CHANCE, *(PRIOR_CHANCE / len(spots) for _ in spots)])
    return np.array([NONE, *spots]), prior / prior.sum()


def floors(spots: Floats, positions: Floats) -> Floats:
    """Each weak spot's floor (rows) at each slice's positions (columns); zero outside it."""
    along = positions.T[spots[:, 0].astype(int)]
    return np.asarray(((along >= spots[:, [1]] - 1e-5) & (along <= spots[:, [2]] + 1e-5)) * spots[:, [3]])


def likeliest(spots: Floats, space: Space) -> str:
    """The stretch that most of these weak spots lie in, such as "clip off"."""
    stretches, counts = np.unique(spots[spots[:, 3] > 0, :3], axis=0, return_counts=True)
    setting, low, high = stretches[np.argmax(counts)]
    name = space.slice_names[int(setting)]
    axis = space.axis(name)
    values = axis.grid(41)
    inside = [v for v, position in zip(values, axis.position(values), strict=True) if low <= round(position, 5) <= high]
    return f"{name} {' to '.join(dict.fromkeys(map(show, (inside[0], inside[-1]))))}"
