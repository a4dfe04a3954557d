"""The pictures beside the maps: loss curves, effects, calibration and the diagnosis."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np

from stability import Outcome
from stability.calibration import Calibration
from stability.diagnosis import Diagnosis
from sweeps.folder import Record
from sweeps.report import palette
from sweeps.report.canvas import Figure, LineCollection, png, styled, unit_axes
from sweeps.report.chart import PERCENT_TICKS
from sweeps.report.charts import failure_counts, observed_shares
from sweeps.report.curves import CurvePanel
from sweeps.report.effects import Effect, factor_scale

BLUE, GREY = "#0072b2", "#6b6b6b"
PANELS_ACROSS = 3
CHARACTERS_PER_INCH = 12.5
HATCHES = {Outcome.EXPLODED: "//", Outcome.NON_FINITE: ".."}


@styled()
def curves_picture(panels: Sequence[CurvePanel]) -> bytes:
    across, down = min(len(panels), PANELS_ACROSS), math.ceil(len(panels) / PANELS_ACROSS)
    width, height = max(4 * across, 6), 3.2 * down + 0.6
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(
        left=0.9 / width, right=1 - 0.3 / width, top=1 - 0.95 / height, bottom=0.55 / height, wspace=0.28, hspace=0.5
    )
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(down, across, index + 1)
        lines = [np.column_stack([curve.xs, curve.ys]) for curve in panel.curves]
        colours = [palette.OUTCOME_COLOURS[curve.outcome] for curve in panel.curves]
        axes.add_collection(LineCollection(lines, colors=colours, linewidths=0.9, alpha=0.55))
        if panel.constant is not None:
            axes.axhline(panel.constant, color=palette.INK, linewidth=1, linestyle="--")
        unit_axes(axes, across=panel.step_ticks, up=panel.loss_ticks)
        axes.set(title=f"{panel.title}\n{panel.meaning}", xlabel="step", ylabel="" if index % across else "loss")
    figure.text(0.1 / width, 1 - 0.3 / height, "Loss by outcome (dashed: a constant output's)", fontweight="bold")
    return png(figure)


@styled()
def effects_picture(effects: Sequence[Effect]) -> bytes:
    height = 1.2 + 0.38 * len(effects)
    labels = max(3.57, max(len(effect.change) for effect in effects) / CHARACTERS_PER_INCH)
    figure = Figure(figsize=((width := labels + 4.03), height))
    axes = figure.add_axes((labels / width, 0.6 / height, 3.72 / width, 1 - 1.05 / height))
    scale = factor_scale(effects)
    rows = [1 - (index + 0.5) / len(effects) for index in range(len(effects))]
    for y, effect in zip(rows, effects, strict=True):
        colour = BLUE if effect.clear else GREY
        axes.plot([scale(effect.low), scale(effect.high)], [y, y], color=colour, linewidth=2)
        axes.plot([scale(effect.factor)], [y], "o", color=colour, markerfacecolor=colour if effect.clear else "white")
    axes.axvline(scale(1), color=palette.INK, linewidth=0.8)
    across = [(position, f"\N{MULTIPLICATION SIGN}{label}") for position, label in scale.ticks()]
    unit_axes(axes, across=across, up=[(y, effect.change) for y, effect in zip(rows, effects, strict=True)])
    axes.set_xlabel("factor on the edge's rate, with its 90% interval")
    figure.text(0.015, 1 - 0.3 / height, "How far each setting moves the edge", fontweight="bold")
    return png(figure)


@styled()
def calibration_picture(calibration: Calibration) -> bytes:
    figure = Figure(figsize=(5, 4))
    axes = figure.add_axes((0.16, 0.14, 0.8, 0.74))
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle="--")
    for predicted, share, low, high in observed_shares(calibration):
        axes.plot([predicted] * 2, [low, high], color=BLUE, linewidth=1.5)
        axes.plot([predicted], [share], "o", color=BLUE)
    unit_axes(axes, across=PERCENT_TICKS, up=PERCENT_TICKS)
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xlabel="predicted risk", ylabel="diverged (90% interval)")
    figure.text(0.02, 0.93, "Calibration on held-out bursts (dashed: perfect)", fontweight="bold")
    return png(figure)


@styled()
def diagnosis_picture(diagnosis: Diagnosis, bursts: Sequence[Record], steps: int) -> bytes:
    figure = Figure(figsize=(7, 3.4))
    axes = figure.add_axes((0.1, 0.16, 0.68, 0.56))
    bounds, failures = failure_counts(bursts, steps)
    starts, ends = bounds[:-1], bounds[1:]
    stacked = np.zeros(len(starts))
    for outcome, counts in failures.items():
        colour, hatch = palette.OUTCOME_COLOURS[outcome], HATCHES.get(outcome)
        axes.bar(range(len(starts)), counts, bottom=stacked, color=colour, hatch=hatch, ec="white", label=outcome)
        stacked += counts
    axes.set_xticks(range(len(starts)), [f"{start}-{end - 1}" for start, end in zip(starts, ends, strict=True)])
    axes.set(xlim=(-0.6, len(starts) - 0.4), xlabel="step at which the burst went wrong", ylabel="bursts")
    axes.set_ylim(0, max(stacked.max() * 1.05, 1))
    axes.locator_params(axis="y", integer=True, nbins=4)
    if stacked.any():
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    else:
        axes.text(0.5, 0.5, "No burst diverged", transform=axes.transAxes, ha="center")
    codes = ", ".join(dict.fromkeys(finding.code for finding in diagnosis.findings))
    found = f"The opening checks found: {codes}." if codes else "The opening checks found no fault."
    figure.text(0.015, 0.92, "Diagnosis, and when bursts fail", fontweight="bold")
    figure.text(0.015, 0.88, textwrap.fill(found, 90, max_lines=2), va="top")
    return png(figure)
