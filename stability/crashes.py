"""Bursts that crashed are left out of the fit. Where they gather, nothing was measured, so nothing is safe."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stability.observation import Observation
from stability.outcome import Outcome
from stability.space import Axis, Space

# Fewer crashes than this may lie together by chance.
MIN_CRASHES = 3


def highest_survivor(observations: Sequence[Observation]) -> float | None:
    """The highest rate that survived. If crashes gather at high rates, they may hide divergence: stay below them."""
    survived = [o.settings.learning_rate for o in observations if o.outcome in (Outcome.STABLE, Outcome.SLOW)]
    crashed = [o.settings.learning_rate for o in observations if o.outcome is Outcome.ERROR]
    if survived and len(crashed) >= MIN_CRASHES and np.median(crashed) > np.quantile(survived, 0.9):
        survived = [rate for rate in survived if rate < min(crashed)]
    return max(survived, default=None)


def measured_space(space: Space, observations: Sequence[Observation]) -> Space | None:
    """The space without the ends of init scale and clip where bursts only crashed; None if there are none."""
    measured = [o.settings for o in observations if o.outcome is not Outcome.ERROR]
    narrowed = {}
    for name in ("init_scale", "clip") if measured else ():
        ran = Axis.of(*(getattr(settings, name) for settings in measured))
        if sum(not ran.contains(getattr(o.settings, name)) for o in observations) >= MIN_CRASHES:
            narrowed[name] = Axis.between(ran.low, ran.high, off=ran.off) if ran.points else ran
    return replace(space, **narrowed) if narrowed else None
