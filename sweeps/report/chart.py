"""A small chart, laid out from 0 to 1. The pages draw it as SVG, which stays legible on a phone and in the dark."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sweeps.report.scales import Tick

Point = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Shape:
    kind: Literal["line", "dashed", "band", "bar", "dots"]
    colour: str  # a name in `palette.LIGHT`
    points: Sequence[Point]


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    across_name: str
    up_name: str
    across: Sequence[Tick]
    up: Sequence[Tick]
    shapes: Sequence[Shape]
    note: str = ""  # stands in the middle of a chart with nothing to draw


PERCENT_TICKS = [(share, f"{share:.0%}") for share in (0, 0.25, 0.5, 0.75, 1)]


def band(colour: str, xs: Sequence[float], lows: Sequence[float], highs: Sequence[float]) -> Shape:
    outline = [*zip(xs, lows, strict=True), *reversed(list(zip(xs, highs, strict=True)))]
    return Shape(kind="band", colour=colour, points=outline)


def lines(colour: str, points: Sequence[Point | None]) -> list[Shape]:
    """A line, broken where a point is unknown."""
    stretches = (list(filter(None, group)) for _, group in itertools.groupby(points, bool))
    return [Shape(kind="line" if len(part) > 1 else "dots", colour=colour, points=part) for part in stretches if part]
