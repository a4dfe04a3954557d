"""How well settings learn when they do not diverge: a Gaussian-process regression of their gain."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stability.edge import Basis
from stability.observation import LEAST_GAIN, Observation
from stability.outcome import LEARNED_GAIN, Outcome, gain
from stability.settings import Settings
from stability.space import Floats, Space

# The regression costs the cube of its points, and more than these add nothing that a choice depends on.
MAX_POINTS = 320
# How much worse than a constant output a slow burst ended says nothing about where learning is good.
LOWEST_GAIN = -0.1
# Log-normal priors, as medians: length scales of log rate and of the three positions, then the noise.
PRIOR_MEDIANS = np.array([3.5, 3.0, 2.5, 3.0, 0.04])
EXTRA_PRIOR_MEDIAN = 2.5  # the length scale of each extra setting's position
PRIOR_LOG_SD = 0.7
# Bursts at the very edge scatter widely. The noise of each grows with its risk, by this factor at risk 1.
EDGE_NOISE = 8.0
# A burst that left less than this share of the loss is at its floor, which says no more about its speed.
LEAST_LEFT = 0.01
# Slices behave alike within this share of each setting's range.
ALIKE = 0.25
_STORED = ("points", "gains", "risks", "scales", "edge")


@dataclass(frozen=True, kw_only=True, eq=False)
class LossModel:
    """Predicts the gain: the share of a constant output's loss that a burst removes."""

    space: Space
    points: Floats
    gains: Floats
    risks: Floats
    scales: Floats
    # The mean weights of the edge, if there is one. Rates count from it: what lifts the edge slows learning too.
    edge: Floats | None = None
    learned_gain: float = LEARNED_GAIN  # less where targets are noisy

    @classmethod
    def fit(
        cls, space: Space, observations: Sequence[Observation], risks: Floats, edge: Floats | None = None
    ) -> "LossModel | None":
        """Fit to the observations that did not diverge, given each one's risk. None if none of them learned."""
        from scipy.optimize import minimize  # slow to import, and not needed to answer from a stored fit

        rows = [
            (o.settings, max(gain(o.final_loss, o.constant_loss), LOWEST_GAIN), risk)
            for o, risk in zip(observations, risks, strict=True)
            if not o.outcome.diverged and o.final_loss is not None and o.constant_loss is not None
        ]
        if not rows or not any(o.outcome is Outcome.STABLE for o in observations):
            return None
        rows = sorted(rows, key=lambda row: round(row[2], 1))[:MAX_POINTS]
        settings, gains, kept_risks = zip(*rows, strict=True)
        data: dict[str, Any] = {
            "points": _points(space, settings, edge),
            "gains": np.array(gains),
            "risks": np.array(kept_risks),
        }
        start = np.log(np.insert(PRIOR_MEDIANS, -1, [EXTRA_PRIOR_MEDIAN] * space.extras))

        def surprise(log_scales: Floats) -> float:
            model = cls(space=space, scales=np.exp(log_scales), **data)
            factor = np.linalg.cholesky(model._covariance)
            residual = np.linalg.solve(factor, model.gains / model._spread)
            prior = np.square((log_scales - start) / PRIOR_LOG_SD).sum()
            return float(np.log(np.diag(factor)).sum() + 0.5 * (residual @ residual + prior))

        bounds = [(value - 3, value + 3) for value in start]
        best = minimize(surprise, start, method="L-BFGS-B", bounds=bounds, options={"maxiter": 10})
        learned = (
            gain(o.final_loss, o.constant_loss)
            for o in observations
            if o.outcome is Outcome.STABLE and o.final_loss is not None and o.constant_loss is not None
        )
        needed = max(min([LEARNED_GAIN, *learned]), LEAST_GAIN)
        return cls(space=space, scales=np.exp(best.x), edge=edge, learned_gain=needed, **data)

    def predict(self, settings: Sequence[Settings]) -> tuple[Floats, Floats]:
        """The expected gain of each settings, and that expectation's standard deviation."""
        return self._predict(_points(self.space, settings, self.edge))

    def likely_gains(self, settings: Sequence[Settings]) -> Floats:
        """The expected gains, also below the lowest rate that learned, where the regression only guesses.

        There the loss falls by a factor per step, so half the rate leaves the square root of what a burst left.
        Up to a rate that was too slow in a like slice, the regression may lower that.
        """
        points, rates = _points(self.space, settings, self.edge), self.points[:, 0]
        gains, _ = self._predict(points)
        lowest = rates[self.gains >= min(self.learned_gain, self.gains.max())].min()
        below = points[:, 0] < lowest
        at_lowest, _ = self._predict(np.column_stack([np.full(below.sum(), lowest), points[below, 1:]]))
        scaled = 1 - np.maximum(1 - at_lowest, LEAST_LEFT) ** np.exp(points[below, 0] - lowest)
        offsets = self.points[rates < lowest] - points[below, None]
        measured_slow = ((offsets[..., 0] >= 0) & (np.abs(offsets[..., 1:]) <= ALIKE).all(axis=2)).any(axis=1)
        gains[below] = np.where(measured_slow, np.minimum(scaled, gains[below]), scaled)
        return gains

    def _predict(self, points: Floats) -> tuple[Floats, Floats]:
        similarity = self._kernel(points)
        pull = similarity @ self._inverse
        mean = pull @ self.gains  # far from every burst, no gain is assumed
        unexplained = np.maximum(1 - (pull * similarity).sum(axis=1), 0)
        return np.minimum(mean, self.gains.max()), self._spread * np.sqrt(unexplained)

    @property
    def _spread(self) -> float:
        return max(float(np.sqrt(np.square(self.gains).mean())), 1e-3)

    @property
    def _covariance(self) -> Floats:
        noise = self.scales[-1] * (1 + EDGE_NOISE * self.risks)
        return np.asarray(self._kernel(self.points) + np.diag(np.square(noise)))

    @cached_property
    def _inverse(self) -> Floats:
        return np.asarray(np.linalg.inv(self._covariance))

    def _kernel(self, points: Floats) -> Floats:
        """Matern 3/2 similarity of `points` to the fitted ones."""
        left, right = points / self.scales[:-1], self.points / self.scales[:-1]
        squared = np.square(left).sum(axis=1)[:, None] + np.square(right).sum(axis=1) - 2 * left @ right.T
        distance = np.sqrt(3 * np.maximum(squared, 0))
        return np.asarray((1 + distance) * np.exp(-distance))

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: array.tolist() for name in _STORED if (array := getattr(self, name)) is not None}
        return arrays | {"learned_gain": self.learned_gain}

    @classmethod
    def from_dict(cls, space: Space, stored: dict[str, Any]) -> "LossModel":
        arrays = {name: np.array(stored[name], dtype=float) for name in _STORED if name in stored}
        return cls(space=space, learned_gain=stored.get("learned_gain", LEARNED_GAIN), **arrays)


def _points(space: Space, settings: Sequence[Settings], edge: Floats | None) -> Floats:
    log_rates = np.log([s.learning_rate for s in settings]) - (0 if edge is None else Basis(space)(settings) @ edge)
    return np.column_stack([log_rates, space.slice_positions(settings)])
