"""How far the edge moves when runs are longer than bursts, from a few long runs in one slice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from stability.boundary import BAND, Boundary
from stability.edge import SURVIVAL, link
from stability.settings import Settings
from stability.space import ROUNDING, Floats
from stability.stored import Stored

# The log of the factor is probably small, but may be large: a mixture of normals, as (weight, standard deviation).
PRIOR = ((0.85, 0.7), (0.15, 3.5))
LOG_FACTORS = np.linspace(-12, 4, 641)
# Long runs start in rounds of this many, so that their rates do not depend on the number of workers.
ROUND = 4


@dataclass(frozen=True, kw_only=True)
class LongRun:
    """One run near the edge. It failed unless it ended stable."""

    learning_rate: float
    failed: bool


@dataclass(frozen=True, kw_only=True)
class Drift(Stored):
    """The edge of runs of `steps` over that of bursts, with its 90% interval, in the slice of `settings`."""

    settings: Settings
    steps: int
    runs: int
    failures: int
    factor: float | None  # None if all runs ended alike, which bounds it on one side only
    low: float
    high: float
    failed_share: float | None = None  # the lowest rate that failed, over the bursts' safe limit

    @classmethod
    def fit(cls, boundary: Boundary, settings: Settings, runs: Sequence[LongRun], *, steps: int) -> "Drift":
        chances, _ = _posterior(boundary, settings, runs)
        low, factor, high = np.exp(_quantiles(LOG_FACTORS, chances.sum(axis=0), [(1 - BAND) / 2, 0.5, (1 + BAND) / 2]))
        failed = [run.learning_rate for run in runs if run.failed]
        (limit,) = boundary.max_safe_rates([settings])
        return cls(
            settings=settings,
            steps=steps,
            runs=len(runs),
            failures=len(failed),
            factor=float(factor) if 0 < len(failed) < len(runs) else None,
            low=float(low),
            high=float(high),
            failed_share=min(failed) / limit if failed and limit else None,
        )

    @property
    def safe_share(self) -> float:
        """The share of a burst's safe limit that long runs bear. Their edge may be wider, so each failure counts."""
        factor = self.factor or (self.low if self.failures else 1.0)
        return min(factor, self.failed_share or 1.0, 1.0)

    def rules_out(self, rate: float, limit: float) -> bool:
        """Whether long runs cannot be trusted at `rate`, in a slice where bursts are safe up to `limit`."""
        return self.safe_share < 1 and rate >= limit * self.safe_share * (1 - ROUNDING)

    def __str__(self) -> str:
        if self.factor is None:
            ending = "failed" if self.failures else "were stable"
            bound = f"at most {self.high:.2g}" if self.failures else f"at least {self.low:.2g}"
            return f"All {self.runs} runs of {self.steps:,} steps {ending}: their edge is {bound} times the bursts'."
        return (
            f"Over {self.steps:,} steps the edge lies at {self.factor:.2g} times the bursts' "
            f"(90% interval {self.low:.2g} to {self.high:.2g}, from {self.runs} runs)."
        )


def next_settings(boundary: Boundary, settings: Settings, runs: Sequence[LongRun], count: int) -> list[Settings]:
    """Settings for `count` more long runs, whose rates cut the long runs' edge into equally likely parts."""
    chances, log_edges = _posterior(boundary, settings, runs)
    rates = np.exp(_quantiles(log_edges.ravel(), chances.ravel(), np.arange(1, count + 1) / (count + 1)))
    return [replace(settings, learning_rate=float(f"{rate:.4g}")) for rate in rates]


def _posterior(boundary: Boundary, settings: Settings, runs: Sequence[LongRun]) -> tuple[Floats, Floats]:
    """For each draw of the bursts' edge (rows) and each factor (columns): its chance, and the long runs' log edge."""
    posterior = boundary.posterior
    log_edges = posterior.log_edges([settings]) + LOG_FACTORS
    widths, floors = posterior.widths([settings]), posterior.floors([settings])
    prior = sum(weight / sd * np.exp(-0.5 * np.square(LOG_FACTORS / sd)) for weight, sd in PRIOR)
    log_chances = np.zeros_like(log_edges) + np.log(prior)
    for run in runs:
        risks = floors + (1 - floors - SURVIVAL) * link((math.log(run.learning_rate) - log_edges) / widths)
        log_chances += np.log(np.maximum(risks if run.failed else 1 - risks, 1e-12))
    return softmax(log_chances), log_edges


def _quantiles(values: Floats, chances: Floats, shares: Floats | list[float]) -> Floats:
    return np.asarray(np.quantile(values, shares, weights=chances, method="inverted_cdf"))
