"""The edge's weights given a shape, by expectation propagation (Minka, 2001).

It yields a normal posterior and the shape's evidence. Unlike a Laplace fit it stays right when the edge is so sharp
that the outcomes separate perfectly.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from stability import severity
from stability.edge import LINK, SURVIVAL, floors_at, widths_at
from stability.observation import Observation
from stability.prior import LIFT_SLOPE_SD, Prior, lift_terms
from stability.space import Floats

# All sites update at once, which oscillates unless each goes only part of the way.
DAMPING = 0.6
MAX_SWEEPS = 30
# A shape's fit has settled when no edge moves by more than this share of its standard deviation.
SETTLED = 0.04
# Among more shapes than this, those that have settled rest while the others go on.
FEW_SHAPES = 32
# Shapes are fitted in groups whose arrays hold about this many numbers, to bound memory.
GROUP_NUMBERS = 2_000_000


class Problem:
    """Observations as arrays, with log rates measured from a first guess of the edge.

    With a `lift_sd`, more weights follow the edge's own: those of the lift, by which short bursts see it higher.
    """

    def __init__(self, prior: Prior, observations: Sequence[Observation], *, lift_sd: float = 0.0) -> None:
        settings = [observation.settings for observation in observations]
        self._prior, self._design = prior, prior.basis(settings)
        short = np.array([one.is_short for one in observations])
        usual_lift, lift = lift_terms(settings)
        self._lift_sds = np.array([lift_sd, LIFT_SLOPE_SD] if lift_sd else [])
        self._design = np.hstack([self._design, lift * short[:, None]]) if lift_sd else self._design
        self._positions = prior.basis.space.slice_positions(settings)
        self.signs = np.array([1.0 if observation.outcome.diverged else -1.0 for observation in observations])
        log_rates = np.log([one.learning_rate for one in settings]) - usual_lift * short
        # If one rate split the outcomes perfectly, it would be this quantile.
        self.centre = float(np.quantile(log_rates, np.mean(self.signs < 0)))
        self._log_rates = log_rates - self.centre
        self._sites = np.zeros((2, len(observations)))
        self._severities = severity.severities(observations)
        self._hints = severity.Hints.none(self._design.shape[1])

    def take_hints(self, shape: Floats) -> None:
        """Let the bursts' severities count too, judged against the edge that the outcomes give under this shape."""
        (mean,), (covariance,), _ = self._propagate(shape[None])
        (widths,) = widths_at(shape[None], self._positions)
        pilot = severity.Pilot(
            design=self._design, log_rates=self._log_rates, widths=widths, mean=mean, covariance=covariance
        )
        self._hints = severity.hints(self._severities, pilot, self._prior)

    def floors_and_widths(self, shapes: Floats) -> tuple[Floats, Floats]:
        return floors_at(shapes, self._positions), widths_at(shapes, self._positions)

    def edges(self, means: Floats, covariances: Floats) -> tuple[Floats, Floats]:
        """The mean and variance of the edge at each observation."""
        variance = np.einsum("pnd,nd->pn", self._design @ covariances, self._design)
        return means @ self._design.T, np.maximum(variance, 1e-14)

    def tilt(self, floor: Floats, widths: Floats, mean: Floats, variance: Floats) -> tuple[Floats, Floats, Floats]:
        """The chance of each outcome under a normal edge, and its log's two derivatives in the mean."""
        chance = np.where(self.signs > 0, floor, SURVIVAL)
        first, second = np.zeros_like(chance), np.zeros_like(chance)
        for weight, scale in LINK:
            spread = np.sqrt(variance + np.square(scale * widths))
            z = self.signs * (self._log_rates - mean) / spread
            share = weight * (1 - floor - SURVIVAL)
            density = share * np.exp(-0.5 * z * z) / (math.sqrt(2 * math.pi) * spread)
            chance = chance + share * ndtr(z)
            first -= self.signs * density
            second -= z * density / spread
        return chance, first / chance, second / chance - np.square(first / chance)

    def rough_evidence(self, shapes: Floats) -> Floats:
        """Each shape's log chance of the outcomes, each left out in turn, under the edge of the first shape."""
        self._propagate(shapes[:1])
        return np.asarray(np.log(self.tilt(*self.floors_and_widths(shapes), *self._cavity)[0]).sum(axis=1))

    def solve(self, shapes: Floats) -> tuple[Floats, Floats, Floats]:
        """For each shape: the weights' posterior mean and covariance, and the log evidence."""
        size = max(GROUP_NUMBERS // self._design.size, 1)
        groups = [self._propagate(shapes[start : start + size]) for start in range(0, len(shapes), size)]
        means, covariances, evidence = (np.concatenate(parts) for parts in zip(*groups, strict=True))
        return means, covariances, evidence

    def _propagate(self, shapes: Floats) -> tuple[Floats, Floats, Floats]:
        design, prior = self._design, self._prior.covariances(shapes)
        if lifts := len(self._lift_sds):
            prior = np.pad(prior, [(0, 0), (0, lifts), (0, lifts)])
            prior[:, -lifts:, -lifts:] = np.diag(np.square(self._lift_sds))
        floor, widths = self.floors_and_widths(shapes)
        precision, shift = (np.tile(site, (len(shapes), 1)) for site in self._sites)
        system, covariances = np.empty_like(prior), np.empty_like(prior)
        pull, means = np.empty((2, *prior.shape[:2]))
        mean, variance, cavity_mean, cavity_variance, chance = np.full((5, *precision.shape), np.inf)
        at = np.arange(len(shapes))  # the shapes that have not settled
        for sweep in range(MAX_SWEEPS):
            known = (design.T * precision[at, None, :]) @ design + self._hints.precision
            system[at] = np.eye(design.shape[1]) + prior[at] @ known
            covariances[at] = np.linalg.solve(system[at], prior[at])
            pull[at], before = shift[at] @ design + self._hints.pull, mean[at]
            means[at] = np.einsum("pde,pe->pd", covariances[at], pull[at])
            mean[at], variance[at] = self.edges(means[at], covariances[at])
            cavity_variance[at] = 1 / np.maximum(1 / variance[at] - precision[at], 1e-6)
            cavity_mean[at] = cavity_variance[at] * (mean[at] / variance[at] - shift[at])
            chance[at], first, second = self.tilt(floor[at], widths[at], cavity_mean[at], cavity_variance[at])
            moving = np.max(np.abs(mean[at] - before) / np.sqrt(variance[at]), axis=1) >= SETTLED
            if not moving.any() or sweep == MAX_SWEEPS - 1:
                break
            if len(shapes) > FEW_SHAPES:
                at, first, second = at[moving], first[moving], second[moving]
            # An outlier would widen the posterior; its site keeps the mean's shift and no precision.
            wanted = np.maximum(-second / np.maximum(1 + second * cavity_variance[at], 1e-9), 0)
            wanted_shift = wanted * (cavity_mean[at] + cavity_variance[at] * first) + first
            precision[at] += DAMPING * (wanted - precision[at])
            shift[at] += DAMPING * (wanted_shift - shift[at])

        sites = np.log(chance) + 0.5 * (
            np.log1p(precision * cavity_variance) + cavity_mean**2 / cavity_variance - mean**2 / variance
        )
        evidence = sites.sum(axis=1) + 0.5 * ((means * pull).sum(axis=1) - np.linalg.slogdet(system)[1])
        best = int(np.argmax(np.nan_to_num(evidence, nan=-np.inf)))
        self._sites = np.stack([precision[best], shift[best]])
        self._cavity = cavity_mean[best], cavity_variance[best]
        return means, covariances, evidence
