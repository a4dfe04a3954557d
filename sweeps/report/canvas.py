"""Matplotlib, without a display, without the user's style, and without new files in the user's home folder."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

from sweeps.report.palette import HATCH, INK
from sweeps.report.scales import Tick
from sweeps.system.environment import lent_home

DPI = 110
STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.parse_math": False,  # a dollar sign in a user's name is a dollar sign
    "text.color": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    # A title placed by hand is not measured against the axes, which is a third of the drawing time.
    "axes.titley": 1.0,
    "hatch.color": HATCH,
    "hatch.linewidth": 0.6,
    "legend.frameon": False,
}


with lent_home():
    import matplotlib.style
    from matplotlib.axes import Axes
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

__all__ = ["Axes", "Figure", "Line2D", "LineCollection", "Patch", "png", "styled", "unit_axes"]


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE]):
        yield


def unit_axes(axes: Axes, *, across: Sequence[Tick], up: Sequence[Tick]) -> None:
    """Axes from 0 to 1, labelled in real units."""
    axes.set_xticks([position for position, _ in across], [label for _, label in across])
    axes.set_yticks([position for position, _ in up], [label for _, label in up])
    axes.set(xlim=(0, 1), ylim=(0, 1))


def png(figure: Figure) -> bytes:
    figure.set_dpi(DPI)
    written = io.BytesIO()
    FigureCanvasAgg(figure).print_png(written, pil_kwargs={"compress_level": 3})  # type: ignore[no-untyped-call]
    return written.getvalue()
