"""The stability maps as one picture, held at the user's settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sweeps.reporting import palette
from sweeps.reporting.atlas import NEAR, Atlas, Column
from sweeps.reporting.canvas import Axes, Figure, Line2D, Patch, png, styled, unit_axes
from sweeps.reporting.zones import RISK_LEVELS

FADED = 0.25
MARKS = {"yours": ("P", palette.YOURS, 11), "recommended": ("*", palette.RECOMMENDED, 17)}
# In inches: the picture's width, and the room that the legend takes of it.
WIDTHS, LEGEND = {1: 8.0, 2: 10.0, 3: 12.5}, 2.3


@styled()
def map_picture(atlas: Atlas, title: str) -> bytes:
    drawn = [index for index, setting in enumerate(atlas.settings) if setting.drawn]
    width, held = WIDTHS[len(drawn)], atlas.start
    figure = Figure(figsize=(width, 4.9))
    layout = {"left": 0.85 / width, "right": 1 - LEGEND / width, "top": 0.83, "bottom": 0.17, "wspace": 0.07}
    for index, axes in zip(drawn, figure.subplots(1, len(drawn), squeeze=False, gridspec_kw=layout)[0], strict=True):
        setting, first = atlas.settings[index], index == drawn[0]
        for run in setting.runs:
            columns = [atlas.column([*held[:index], at, *held[index + 1 :]]) for at, _ in run]
            if known := [column for column in columns if column]:
                _zones(axes, atlas, [x for _, x in run], known)
        blank = setting.ruled_out if index == 0 or atlas.column(held) else [0.5]
        for x in blank:
            axes.text(x, 0.5, "batch size ruled out", rotation=90, ha="center", va="center")
        _dots(axes, atlas, index, held)
        _marks(axes, atlas, index, held)
        unit_axes(axes, across=setting.ticks, up=[(y, label * first) for y, label in atlas.rate_ticks])
        others = (f"{s.name} {s.labels[at]}" for s, at in zip(atlas.settings, held, strict=True) if s is not setting)
        axes.set(xlabel=setting.name, ylabel="learning_rate" * first, title=f"at {', '.join(others)}")
        axes.set_facecolor(palette.UNKNOWN)
    figure.text(0.1 / width, 0.94, title, fontsize=12, fontweight="bold")
    note = "Faint marks have other values of the held settings, so this map's zones do not apply to them."
    figure.text(0.1 / width, 0.02, note, fontsize=9, color="#555555")
    figure.legend(handles=_legend(atlas), loc="center left", bbox_to_anchor=(1 - LEGEND / width, 0.5), fontsize=9)
    return png(figure)


def _zones(axes: Axes, atlas: Atlas, xs: list[float], columns: list[Column]) -> None:
    def fill(low: Any, high: Any, colour: str, **style: Any) -> None:
        axes.fill_between(xs, low, high, facecolor=colour, linewidth=0, **style)

    fill(atlas.bottom, atlas.top, palette.UNSURE)
    for level, shade in enumerate(palette.RISK_SHADES):
        fill([column.risk[level] for column in columns], atlas.top, shade)
    fill(atlas.bottom, [column.safe for column in columns], palette.SAFE)
    fill(atlas.bottom, [column.slow for column in columns], "none", hatch="///", edgecolor=palette.HATCH)
    edge, low, high = np.array([column.edge or (np.nan,) * 3 for column in columns]).T
    axes.plot(xs, edge, color=palette.INK, linewidth=1.8)
    axes.plot(xs, low, xs, high, color=palette.INK, linewidth=0.8, linestyle="--")


def _dots(axes: Axes, atlas: Atlas, index: int, held: Sequence[int]) -> None:
    centre = np.array([setting.xs[at] for setting, at in zip(atlas.settings, held, strict=True)])
    for outcome, shape in palette.OUTCOME_SHAPES.items():
        if not (dots := [dot for dot in atlas.dots if dot.outcome is outcome]):
            continue
        xs, ys = np.array([dot.xs for dot in dots]), np.array([dot.y for dot in dots])
        near = (np.delete(np.abs(xs - centre), index, axis=1) <= NEAR).all(axis=1)
        style: dict[str, Any] = {"color": palette.OUTCOME_COLOURS[outcome], "markeredgewidth": 0, "clip_on": False}
        axes.plot(xs[~near, index], ys[~near], shape, markersize=4, alpha=FADED, **style)
        axes.plot(xs[near, index], ys[near], shape, markersize=5.5, **style)


def _marks(axes: Axes, atlas: Atlas, index: int, held: Sequence[int]) -> None:
    for mark in atlas.marks:
        if (at := mark.at[index]) is not None:
            here = all(mark.at[other] == held[other] for other in range(len(held)) if other != index)
            x = atlas.settings[index].xs[at]
            axes.plot([x], [mark.y], alpha=1 if here else 0.5, clip_on=False, zorder=5, **_mark_style(mark.kind))


def _mark_style(kind: str) -> dict[str, Any]:
    shape, colour, size = MARKS[kind]
    return {"marker": shape, "color": colour, "markersize": size, "markeredgecolor": palette.INK, "linestyle": ""}


def _legend(atlas: Atlas) -> list[Any]:
    shades = zip(RISK_LEVELS, palette.RISK_SHADES, strict=True)
    outcomes, columns = {dot.outcome for dot in atlas.dots}, [column for column in atlas.columns if column]
    edge = [
        Line2D([], [], color=palette.INK, linewidth=1.8, label="edge: half diverge"),
        Line2D([], [], color=palette.INK, linewidth=0.8, linestyle="--", label="its 90% interval"),
    ]
    names = {"yours": "your settings", "recommended": "recommended"}
    return [
        *reversed([Patch(facecolor=shade, label=f"risk over {level:.0%}") for level, shade in shades]),
        Patch(facecolor=palette.UNSURE, edgecolor=palette.UNKNOWN, label="not shown to be safe"),
        Patch(facecolor=palette.SAFE, label="safe"),
        Patch(facecolor="none", edgecolor=palette.HATCH, hatch="///", linewidth=0, label="too slow"),
        Patch(facecolor=palette.UNKNOWN, label="not swept"),
        *(edge if any(column.edge for column in columns) else []),
        *(Line2D([], [], label=names[mark.kind], **_mark_style(mark.kind)) for mark in atlas.marks),
        *(
            Line2D([], [], marker=shape, linestyle="", color=palette.OUTCOME_COLOURS[outcome], label=f"{outcome} burst")
            for outcome, shape in palette.OUTCOME_SHAPES.items()
            if outcome in outcomes
        ),
    ]
