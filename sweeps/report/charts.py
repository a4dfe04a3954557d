"""The charts of a sweep's page beside its maps and curves: the calibration, and when bursts failed."""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

from stability import Outcome
from stability.boundary import BAND
from stability.calibration import Calibration
from sweeps.folder import Record
from sweeps.report.chart import PERCENT_TICKS, Chart, Shape

# The first step of each bar that counts failures.
STEP_BINS = (0, 3, 10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000)
# On a phone, no more labels than this fit under the bars.
MAX_BAR_LABELS = 6


def observed_shares(calibration: Calibration) -> list[tuple[float, float, float, float]]:
    """For each bin: the predicted risk, the share that diverged, and the ends of that share's exact interval."""
    rows = []
    for one in calibration.bins:
        failed, survived, tail = one.diverged, one.bursts - one.diverged, (1 - BAND) / 2
        low = betaincinv(failed, survived + 1, tail) if failed else 0.0
        high = betaincinv(failed + 1, survived, 1 - tail) if survived else 1.0
        rows.append((one.predicted, failed / one.bursts, float(low), float(high)))
    return rows


def calibration_chart(calibration: Calibration) -> Chart:
    rows = observed_shares(calibration)
    return Chart(
        title="held-out bursts (dashed: perfect)",
        across_name="predicted risk",
        up_name="diverged (90% interval)",
        across=PERCENT_TICKS,
        up=PERCENT_TICKS,
        shapes=[
            Shape(kind="dashed", colour="slow", points=[(0, 0), (1, 1)]),
            *(Shape(kind="line", colour="stable", points=[(x, low), (x, high)]) for x, _, low, high in rows),
            Shape(kind="dots", colour="stable", points=[(x, share) for x, share, _, _ in rows]),
        ],
    )


def failure_counts(bursts: Sequence[Record], steps: int) -> tuple[list[int], dict[Outcome, list[int]]]:
    """The steps that bound the bars, and each bar's failures for every outcome that occurred."""
    failed = [(r.outcome, r.failure_step) for r in bursts if r.outcome.diverged and r.failure_step is not None]
    end = max([steps, *(step + 1 for _, step in failed)])  # a warm-up makes a burst longer than `steps`
    bounds = [*(start for start in STEP_BINS if start < end), end]
    by_outcome = {outcome: [step for one, step in failed if one is outcome] for outcome in reversed(Outcome)}
    return bounds, {outcome: np.histogram(at, bounds)[0].tolist() for outcome, at in by_outcome.items() if at}


def failures_chart(bursts: Sequence[Record], steps: int) -> Chart:
    bounds, counts = failure_counts(bursts, steps)
    bars, shapes = len(bounds) - 1, []
    tops = np.cumsum([[0] * bars, *counts.values()], axis=0)
    most = max(int(tops.max()), 1)
    for outcome, below, above in zip(counts, tops / most, tops[1:] / most, strict=False):
        for bar in np.flatnonzero(above > below).tolist():
            left, right, low, high = (bar + 0.08) / bars, (bar + 0.92) / bars, below[bar], above[bar]
            corners = [(left, low), (right, low), (right, high), (left, high)]
            shapes.append(Shape(kind="bar", colour=outcome, points=corners))
    return Chart(
        title="when bursts failed",
        across_name="step at which the burst went wrong",
        up_name="bursts",
        across=[(at / bars, f"{step:,}") for at, step in enumerate(bounds)][:: 1 + (bars > MAX_BAR_LABELS)],
        up=[(count / most, str(count)) for count in sorted({0, most // 2, most})],
        shapes=shapes,
        note="" if shapes else "No burst diverged",
    )
