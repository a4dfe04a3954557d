"""Axes in real units, laid out from 0 to 1, so that the pictures, the page and the terminal place things alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Tick = tuple[float, str]
Item = TypeVar("Item")
MAX_TICKS = 8


@dataclass(frozen=True)
class LogScale:
    low: float
    high: float

    def __call__(self, value: float) -> float:
        """Where a value lies; one beyond an end lies at that end."""
        inside = math.log(min(max(value, self.low), self.high))
        return round((inside - math.log(self.low)) / (math.log(self.high) - math.log(self.low)), 4)

    def value_at(self, position: float) -> float:
        return math.exp(math.log(self.low) * (1 - position) + math.log(self.high) * position)

    def ticks(self) -> list[Tick]:
        """Powers of ten, or finer round values on a short axis."""
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for digits in ((1,), (1, 2, 5), range(1, 10)):
            candidates = (float(f"{digit}e{power}") for power in powers for digit in digits)
            if len(values := [v for v in candidates if self.low <= v <= self.high]) >= 3:
                break
        else:
            values = [self.low, self.high]
        return [(self(value), f"{value:g}") for value in values[:: math.ceil(len(values) / MAX_TICKS)]]


def spaced(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly spread, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[index] for index in np.linspace(0, len(items) - 1, count).round().astype(int)]
