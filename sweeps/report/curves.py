"""Loss curves, grouped by outcome and laid out from 0 to 1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stability import Outcome
from stability.space import Floats
from sweeps.folder import Ledger, Record
from sweeps.report.maps import describe_burst
from sweeps.report.palette import OUTCOME_MEANINGS, OUTCOME_SHAPES
from sweeps.report.scales import LogScale, Tick, spaced
from sweeps.tasks import SWEPT, Phase

# More curves than this in one panel merge into a blot.
MAX_CURVES = 30
MAX_POINTS = 50
# Losses beyond these are drawn at the panel's border, so that one overflow does not flatten the rest.
SMALLEST, LARGEST = 1e-30, 1e30


@dataclass(frozen=True, kw_only=True)
class Curve:
    outcome: Outcome
    xs: list[float]
    ys: list[float]
    words: str


@dataclass(frozen=True, kw_only=True)
class CurvePanel:
    title: str
    meaning: str
    curves: list[Curve]
    step_ticks: list[Tick]
    loss_ticks: list[Tick]
    constant: float | None  # the height of a constant output's loss


def curve_panels(ledger: Ledger, records: Sequence[Record]) -> list[CurvePanel]:
    """One panel for each outcome that occurred, and one for the confirmation runs."""
    measured = [record for record in records if record.outcome is not Outcome.ERROR]
    bursts = [record for record in measured if record.burst.phase in SWEPT]
    groups = [(str(o), OUTCOME_MEANINGS[o], [r for r in bursts if r.outcome is o]) for o in OUTCOME_SHAPES]
    confirmations = [record for record in measured if record.burst.phase is Phase.CONFIRM]
    groups.append(("confirmation", "longer runs on fresh seeds", confirmations))
    return [_panel(ledger, name, meaning, group) for name, meaning, group in groups if group]


def _panel(ledger: Ledger, name: str, meaning: str, records: list[Record]) -> CurvePanel:
    shown = spaced(sorted(records, key=lambda record: record.burst.settings.learning_rate), MAX_CURVES)
    traces = [(record, _averaged(trace.losses)) for record in shown if (trace := ledger.trace(record.burst.number))]
    constants = [c for record in shown if (c := record.observation.constant_loss) is not None]
    constant = [float(np.median(constants))] if constants else []
    scale, ticks = loss_scale(np.concatenate([constant, *(losses for _, (_, losses) in traces)]))
    # Bursts that broke early would otherwise huddle at the left.
    steps = max(record.steps_run for record in shown) or 1
    return CurvePanel(
        title=f"{name} ({len(records):,})"
        if len(shown) == len(records)
        else f"{name} ({len(shown)} of {len(records):,})",
        meaning=meaning,
        curves=[
            Curve(
                outcome=record.outcome,
                xs=(at / steps).round(3).tolist(),
                ys=[scale(loss) for loss in losses.tolist()],
                words=describe_burst(record),
            )
            for record, (at, losses) in traces
        ],
        step_ticks=[(step / steps, f"{step:,}") for step in sorted({0, steps // 2, steps})],
        loss_ticks=ticks,
        constant=scale(constant[0]) if constant else None,
    )


def _averaged(losses: Floats) -> tuple[Floats, Floats]:
    """Steps and losses: the first step alone, then the means of equal stretches of the finite ones."""
    steps = np.flatnonzero(np.isfinite(losses))
    if len(beyond := np.flatnonzero(np.abs(losses[steps]) > LARGEST)):
        steps = steps[: beyond[0] + 1]  # Along the border it would look like a plateau.
    if not len(steps):
        return np.empty(0), np.empty(0)
    starts = np.append(0, np.arange(1, len(steps), math.ceil(len(steps) / MAX_POINTS)))
    counts = np.diff(starts, append=len(steps))
    bounded = np.clip(losses[steps], -LARGEST, LARGEST)
    return np.add.reduceat(steps, starts) / counts, np.add.reduceat(bounded, starts) / counts


def loss_scale(losses: Floats) -> tuple[Callable[[float], float], list[Tick]]:
    """A log scale, or a linear one for a loss that goes below zero."""
    low, high = (float(losses.min()), float(losses.max())) if len(losses) else (1.0, 1.0)
    if low >= 0 and high > SMALLEST:
        ends = float(losses[losses > SMALLEST].min(initial=high)) / 1.2, high * 1.2
        scale = LogScale(*(float(f"{end:.2g}") for end in ends))  # They label an axis that is short.
        return scale, scale.ticks()
    span = high - low or 1.0
    ticks = [(0.05 + 0.9 * share, f"{low + share * span:.3g}") for share in (0, 0.5, 1)]
    return lambda loss: round(0.05 + 0.9 * (loss - low) / span, 4), ticks
