"""The values that a sweep gives the settings."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stability.settings import SETTING_NAMES, SLICE_NAMES, ClipMode, Settings, round_down, show
from stability.stored import Stored

# MLflow models that the first release logged import the settings from here.
__all__ = ["SETTING_NAMES", "Axis", "ClipMode", "Floats", "Settings", "Space", "round_down", "show"]

Floats = NDArray[np.float64]

# "Off" acts like a threshold that is never reached, so it lies this far (in logs) above the largest one.
OFF_DISTANCE = 1.0
# A quarter of the bursts run unclipped: most users train that way, so that slice must be known well.
OFF_SHARE = 0.25
# This share of draws lands exactly on each end of a range, where a fit is otherwise weakest.
END_SHARE = 0.06
# A value that was printed and typed back in still counts as inside its range.
ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True)
class Axis(Stored):
    """The values of one setting: listed `points`, or everything between two of them, and perhaps "off"."""

    points: tuple[float, ...]
    continuous: bool = False
    off: bool = False

    def __post_init__(self) -> None:
        if not (self.points or self.off) or not all(0 < point < math.inf for point in self.points):
            raise ValueError(f"A setting needs positive, finite values; got {self.points}.")
        if list(self.points) != sorted(set(self.points)) or (self.continuous and len(self.points) != 2):
            raise ValueError(f"A range runs from a low to a higher value; got {self.points}.")

    @classmethod
    def between(cls, low: float, high: float, *, off: bool = False) -> "Axis":
        """Every value from `low` to `high`, spread evenly on a log scale."""
        if low == high:
            return cls(points=(low,), off=off)
        return cls(points=(low, high), continuous=True, off=off)

    @classmethod
    def of(cls, *values: float | None) -> "Axis":
        """Only these values; None stands for "off"."""
        return cls(points=tuple(sorted({v for v in values if v is not None})), off=None in values)

    @property
    def low(self) -> float:
        return self.points[0]

    @property
    def high(self) -> float:
        return self.points[-1]

    @property
    def pinned(self) -> bool:
        return len(self.points) + self.off == 1

    def contains(self, value: float | None) -> bool:
        """Whether `value` lies within what is swept. Values between listed points do."""
        if value is None:
            return self.off
        return bool(self.points) and self.low * (1 - ROUNDING) <= value <= self.high * (1 + ROUNDING)

    def nearest(self, value: float | None) -> float | None:
        """The swept value that is most like `value`."""
        if value is None or not self.points:
            return None if self.off else self.high
        if self.continuous:
            return min(max(value, self.low), self.high)
        return min(self.points, key=lambda point: abs(math.log(point / value)))

    def at(self, share: float) -> float | None:
        """The value at `share` (0 to 1) of the way along the axis; "off" comes last."""
        if not self.continuous:
            options = self.grid()
            return options[min(int(share * len(options)), len(options) - 1)]
        if self.off:
            if share >= 1 - OFF_SHARE:
                return None
            share /= 1 - OFF_SHARE
        share = (share - END_SHARE) / (1 - 2 * END_SHARE)
        return self.nearest(float(f"{self.low * (self.high / self.low) ** share:.4g}"))

    def grid(self, count: int = 9) -> list[float | None]:
        """The listed values, or `count` round ones across the range."""
        values: list[float | None] = list(self.points)
        if self.continuous:
            spread = np.geomspace(self.low, self.high, count)
            values = list(dict.fromkeys(self.nearest(float(f"{value:.2g}")) for value in spread))
        return [*values, None] if self.off else values

    @property
    def log_span(self) -> float:
        """The axis's length on a log scale, "off" included."""
        return math.log(self.high / self.low) + OFF_DISTANCE * self.off if self.points else 0.0

    def position(self, values: Iterable[float | None]) -> Floats:
        """Where values lie on a log scale that runs from 0 to 1 across the axis."""
        if self.pinned:
            return np.array([0.5 for _ in values])
        low, span = self.low, self.log_span
        return np.array([1.0 if v is None else math.log(v / low) / span for v in values])

    def __str__(self) -> str:
        if self.continuous:
            return f"{show(self.low)} to {show(self.high)}" + (", or off" if self.off else "")
        return ", ".join(show(value) for value in self.grid())


@dataclass(frozen=True, kw_only=True)
class Space(Stored):
    """What a sweep covers. Nothing outside it is ever called safe."""

    learning_rate: Axis
    batch_size: Axis
    init_scale: Axis
    clip: Axis

    @property
    def slice_axes(self) -> list[Axis]:
        return [getattr(self, name) for name in SLICE_NAMES]

    def slices(self, values: Iterable[Iterable[float | None]]) -> list[Settings]:
        """At the lowest rate, every combination of these values, which come in the order of SLICE_NAMES."""
        rows: Iterable[Any] = itertools.product(*values)
        return [Settings(learning_rate=self.learning_rate.low, **dict(zip(SLICE_NAMES, r, strict=True))) for r in rows]

    def outside(self, settings: Settings) -> list[str]:
        """The names of the settings that lie outside what is swept."""
        return [name for name in SETTING_NAMES if not getattr(self, name).contains(getattr(settings, name))]

    def nearest(self, settings: Settings) -> Settings:
        """The swept settings that are most like these."""
        return Settings(**{n: getattr(self, n).nearest(getattr(settings, n)) for n in SETTING_NAMES})

    def at(self, shares: Iterable[float]) -> Settings:
        """The settings at one point of the unit cube, whose axes are in the order of SETTING_NAMES."""
        pairs = zip(SETTING_NAMES, shares, strict=True)
        return Settings(**{name: getattr(self, name).at(float(share)) for name, share in pairs})

    def slice_positions(self, settings: Sequence[Settings]) -> Floats:
        """One row per settings: where its batch size, init scale and clip lie between 0 and 1."""
        columns = [getattr(self, n).position(getattr(s, n) for s in settings) for n in SLICE_NAMES]
        return np.stack(columns, axis=1)
