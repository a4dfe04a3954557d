"""How far a change of each setting moves the edge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stability import Boundary, Settings
from stability.boundary import BAND
from stability.settings import SETTING_NAMES, show
from sweeps.report.scales import LogScale


@dataclass(frozen=True, kw_only=True)
class Effect:
    """The factor by which a change multiplies the edge's rate, with its 90% interval."""

    change: str
    factor: float
    low: float
    high: float

    @property
    def clear(self) -> bool:
        return not self.low <= 1 <= self.high

    def __str__(self) -> str:
        if not self.clear:
            return f"{self.change} makes no clear difference (a factor of {self.low:.2f} to {self.high:.2f})."
        if self.factor > 1:
            return f"{self.change} raises the edge {_times(self.factor, self.low, self.high)}."
        return f"{self.change} lowers the edge {_times(1 / self.factor, 1 / self.high, 1 / self.low)}."


def factor_scale(effects: Sequence[Effect]) -> LogScale:
    """An axis with room for every interval, and for halving and doubling."""
    return LogScale(min([0.5, *(e.low / 1.3 for e in effects)]), max([2, *(e.high * 1.3 for e in effects)]))


def _times(*factors: float) -> str:
    factor, low, high = (f"{f:.2f}" if f < 1.1 else f"{f:.1f}" if f < 10 else f"{f:,.0f}" for f in factors)
    return f"{factor} times (90% interval {low} to {high})"


def effects_at(boundary: Boundary, start: Settings) -> list[Effect]:
    """Changes of one setting, with the others as in `start`, between values at which the sweep found the edge."""
    effects = []
    for name in boundary.space.slice_names:
        slices = {value: start.changed({name: value}) for value in boundary.space.axis(name).grid()}
        known = [value for value, settings in slices.items() if _has_bounded_edge(boundary, settings)]
        numbers = [value for value in known if value is not None]
        if len(numbers) > 1:
            low, high = numbers[0], numbers[-1]
            if name in SETTING_NAMES:
                change, per = f"Doubling {name} (between {show(low)} and {show(high)})", math.log2(high / low)
            else:  # These may be 0 or near 1, where doubling means nothing.
                change, per = f"Raising {name} from {show(low)} to {show(high)}", 1.0
            effects.append(_effect(boundary, change, slices[low], slices[high], per=per))
        if numbers and None in known:
            effects.append(_effect(boundary, f"Clipping at {show(numbers[0])}", slices[None], slices[numbers[0]]))
    return effects


def _has_bounded_edge(boundary: Boundary, settings: Settings) -> bool:
    """Where bursts may fail whatever the rate, the edge's interval reaches zero, and no factor describes it."""
    edge = boundary.edge(settings)
    return edge is not None and edge.low > 0


def _effect(boundary: Boundary, change: str, before: Settings, after: Settings, *, per: float = 1.0) -> Effect:
    draws = boundary.posterior.log_rates_at(0.5, [before, after])
    moved = np.diff(draws[np.isfinite(draws).all(axis=1)]) / per
    low, factor, high = np.exp(np.quantile(moved, [(1 - BAND) / 2, 0.5, (1 + BAND) / 2])).tolist()
    return Effect(change=change, factor=factor, low=low, high=high)
