"""A small stability map in characters: the rate runs along each row."""

from collections.abc import Callable, Iterator

from stability import Recommendation, Settings
from stability.settings import WARMUP, show
from sweeps.answer.answer import Answer
from sweeps.report.scales import LogScale
from sweeps.report.zones import RISK_LEVELS, Zones, zones_of

SLOW, SAFE, RISKY, DIVERGES, YOURS, RECOMMENDED = ".", "=", "~", "x", "Y", "R"
MEANINGS = {SLOW: "too slow", SAFE: "safe", RISKY: "not safe", DIVERGES: "diverges"}
MIN_CELLS, MAX_CELLS = 24, 60

Paint = Callable[[str], str]


def terminal_map(
    result: Answer, recommendation: Recommendation | None, *, width: int = 80, paint: Paint = str
) -> list[str]:
    """The map's lines, about `width` wide; none if the rate is pinned. `paint` may colour each cell."""
    rates = result.boundary.space.learning_rate
    if rates.pinned:
        return []
    rows = list(_rows(result, recommendation))
    margin = max(len(label) for label in ("learning_rate", *(row[0] for row in rows))) + 2
    count = min(max(width - margin, MIN_CELLS), MAX_CELLS)
    scale = LogScale(rates.low, rates.high)

    lines, used = ["learning_rate".ljust(margin) + _ruler(scale, count)], set()
    for (label, settings, letter), zones in zip(rows, zones_of(result.boundary, [r[1] for r in rows]), strict=True):
        if zones is None:
            lines.append(f"{label.ljust(margin)}(ruled out)")
            continue
        # A cell is judged at its highest rate, so none is shown as safe that holds an unsafe rate.
        cells = [_cell(zones, scale.value_at((index + 1) / count)) for index in range(count)]
        if letter and rates.contains(settings.learning_rate):
            cells[min(int(scale(settings.learning_rate) * count), count - 1)] = letter
        used |= set(cells)
        lines.append(label.ljust(margin) + "".join(map(paint, cells)))
    meanings = MEANINGS | {YOURS: "yours", RECOMMENDED: "recommended"}
    return [*lines, "  ".join(f"{paint(cell)} {meaning}" for cell, meaning in meanings.items() if cell in used)]


def _rows(result: Answer, recommendation: Recommendation | None) -> Iterator[tuple[str, Settings, str]]:
    """The user's slice, each setting alone moved to the ends of its range, and the recommendation's slice."""
    base = result.reference
    own = base == result.present and result.knows_own_rate
    yield (
        "your settings" if own else "nearest swept" if result.knows_own_rate else "usual settings",
        base,
        YOURS if own else "",
    )
    boundary = result.boundary
    ends = {name: boundary.space.axis(name).grid() for name in boundary.space.slice_names}
    if boundary.warmed and boundary.warmed.has_edge:  # the last warm-up that was tried as a remedy
        ends[WARMUP.name] = boundary.warmed.space.axis(WARMUP.name).grid()[-1:]
    for name, values in ends.items():
        for value in dict.fromkeys([values[0], values[-1]]):
            if value != base.get(name):
                yield f" with {name} {show(value)}", base.changed({name: value}), ""
    if recommendation:
        yield "recommended", recommendation.settings, RECOMMENDED


def _cell(zones: Zones, rate: float) -> str:
    if rate >= zones.risk_from[RISK_LEVELS.index(0.5)]:
        return DIVERGES
    return RISKY if rate > zones.safe_to else SLOW if rate <= zones.slow_to else SAFE


def _ruler(scale: LogScale, count: int) -> str:
    line = ""
    for position, label in scale.ticks():
        start = min(int(position * count), count - 1)
        if (not line or start > len(line)) and start + len(label) < count:
            line = f"{line.ljust(start)}|{label}"
    return line
