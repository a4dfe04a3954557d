"""Fit the edge model to observations.

Given a shape (widths, curvatures, floor), expectation propagation (Minka, 2001) yields a normal posterior of
the edge's weights and the shape's evidence. Unlike a Laplace fit it stays right when the edge is so sharp
that the outcomes separate perfectly. Shapes are integrated out by adaptive importance sampling.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, softmax

from stability import pockets
from stability.edge import FLOOR, LINK, PRIOR_MEAN, PRIOR_SD, SURVIVAL, WIDTH, Basis, Posterior
from stability.observation import Observation
from stability.space import Floats, Space

# All sites update at once, which oscillates unless each goes only part of the way.
DAMPING = 0.6
MAX_SWEEPS = 30
# The fit has settled when no edge moves by more than this share of its standard deviation.
SETTLED = 0.04
# The proposal adapts to at least this share of its shapes, so that one lucky shape cannot capture it.
MIN_EFFECTIVE_SHARE = 0.3
# The proposal is kept wider than the posterior, as importance sampling needs.
PROPOSAL_INFLATION = 1.15
# Nor does it get narrower than this many prior standard deviations, over the square root of the bursts.
NARROWEST = 6.0
# Past this many bursts, the last round has fewer shapes in proportion.
FULL_EFFORT_BURSTS = 200
# Shapes are fitted in groups whose arrays hold about this many numbers, to bound memory.
GROUP_NUMBERS = 2_000_000
# No smooth surface follows every slice, and no label is exact. This much doubt, in logs of the rate, stays in
# every edge however many bursts there are. Without it, 90% intervals held four in five brute-force edges.
MISFIT_SD = 0.06
STORED_DECIMALS = 5


@dataclass(frozen=True, kw_only=True)
class Effort:
    """How hard a fit works: rounds of adaptation, shapes per round and in the last, and draws kept."""

    rounds: int
    shapes: int
    final_shapes: int
    draws: int


# Steering the next bursts needs only a rough fit; the answer needs a steady 95% bound.
QUICK = Effort(rounds=0, shapes=12, final_shapes=12, draws=64)
THOROUGH = Effort(rounds=3, shapes=64, final_shapes=384, draws=800)


class EdgeFitter:
    """Fits the edge, each time starting from the shapes that its last fit found likely."""

    def __init__(self, space: Space, *, seed: int = 0) -> None:
        self._space = space
        self._random = np.random.default_rng(seed)
        self._mean, self._sd = PRIOR_MEAN, PRIOR_SD
        self._pockets, self._pocket_prior = pockets.candidates(space)
        self._pocket_belief = self._pocket_prior

    def fit(self, observations: Sequence[Observation], effort: Effort = THOROUGH) -> Posterior:
        """The posterior given observations, none of which may be an error."""
        problem = _Problem(self._space, observations)
        # Many bursts make each shape dear, and the posterior so narrow that few are needed.
        final = 2 * max(
            int(effort.final_shapes * min(FULL_EFFORT_BURSTS / len(observations), 1) / 2), effort.shapes // 2
        )
        for count in [effort.shapes] * effort.rounds + [final]:
            half = self._random.standard_normal((count // 2, len(PRIOR_MEAN)))
            noise = np.vstack([half, -half])
            smooth = self._mean + self._sd * noise
            proposal = self._pocket_proposal(problem)
            chosen = self._random.permutation(_spread_over(proposal, count, self._random.random()))
            shapes = np.hstack([smooth, self._pockets[chosen]])
            means, covariances, evidence = problem.solve(shapes)
            prior = np.log(self._pocket_prior[chosen]) - 0.5 * np.square((smooth - PRIOR_MEAN) / PRIOR_SD).sum(axis=1)
            proposed = np.log(proposal[chosen]) - 0.5 * np.square(noise).sum(axis=1)
            log_weights = np.nan_to_num(evidence + prior - proposed, nan=-1e30)
            self._adapt(smooth, log_weights, len(observations))
            self._pocket_belief = np.bincount(chosen, softmax(log_weights), len(proposal)).astype(float)

        spaced = (np.arange(effort.draws) + 0.5) / effort.draws
        # Capping the weights (Ionides, 2008) keeps one lucky shape from deciding the bound.
        capped = np.minimum(softmax(log_weights), 1 / math.sqrt(final))
        picks = _spread_over(capped / capped.sum(), effort.draws, 0.5)
        weights = means[picks]
        for pick in np.unique(picks):
            noise = self._random.standard_normal((np.sum(picks == pick), means.shape[1]))
            values, vectors = np.linalg.eigh(covariances[pick])
            weights[picks == pick] += (noise * np.sqrt(np.maximum(values, 0))) @ vectors.T
        weights[:, 0] += problem.centre + MISFIT_SD * self._random.permutation(ndtri(spaced))
        return Posterior(
            space=self._space,
            weights=weights.round(STORED_DECIMALS),
            shapes=shapes[picks].round(STORED_DECIMALS),
        )

    def _pocket_proposal(self, problem: "_Problem") -> Floats:
        """Half of it is what the last round believed, and half what the bursts suggest under the usual width."""
        usual = np.where(np.arange(len(PRIOR_MEAN)) == FLOOR, PRIOR_MEAN, self._mean)
        usual[WIDTH] = min(usual[WIDTH], PRIOR_MEAN[WIDTH])
        shapes = np.hstack([np.tile(usual, (len(self._pockets), 1)), self._pockets])
        suggested = softmax(np.log(self._pocket_prior) + problem.rough_evidence(shapes))
        return np.asarray(0.45 * (self._pocket_belief + suggested) + 0.1 * self._pocket_prior)

    def _adapt(self, shapes: Floats, log_weights: Floats, bursts: int) -> None:
        for power in 0.7 ** np.arange(40):
            weights = softmax(power * log_weights)
            if 1 / np.square(weights).sum() >= MIN_EFFECTIVE_SHARE * len(weights):
                break
        mean = weights @ shapes
        variance = PROPOSAL_INFLATION**2 * (weights @ np.square(shapes - mean))
        # A few shapes are a noisy guide, so the proposal moves only as far as their number warrants.
        trust = len(shapes) / (len(shapes) + 12)
        self._mean = trust * mean + (1 - trust) * self._mean
        narrowest = PRIOR_SD * min(NARROWEST / math.sqrt(bursts), 0.8)
        self._sd = np.clip(
            np.sqrt(trust * variance + (1 - trust) * self._sd**2), narrowest, PRIOR_SD * PROPOSAL_INFLATION
        )


def _spread_over(chances: Floats, count: int, offset: float) -> NDArray[np.intp]:
    """`count` indices, each about as often as its chance says (systematic sampling)."""
    return np.minimum(np.searchsorted(np.cumsum(chances), (np.arange(count) + offset) / count), len(chances) - 1)


def held_out_risks(posterior: Posterior, observations: Sequence[Observation], *, folds: int = 5) -> Floats:
    """Each observation's risk under an edge fitted without its fold, with the full fit's shapes."""
    shapes = posterior.shapes[:: max(len(posterior.shapes) // 8, 1)]
    fold_of = np.random.default_rng(0).permutation(len(observations)) % folds
    risks = np.empty(len(observations))
    for fold in np.unique(fold_of):
        known = _Problem(posterior.space, [o for o, f in zip(observations, fold_of, strict=True) if f != fold])
        held = _Problem(posterior.space, [o for o, f in zip(observations, fold_of, strict=True) if f == fold])
        means, covariances, _ = known.solve(shapes)
        mean, variance = held.edges(means, covariances)
        chance, _, _ = held.tilt(*held.floors_and_widths(shapes), mean + known.centre - held.centre, variance)
        risks[fold_of == fold] = np.where(held.signs > 0, chance, 1 - chance).mean(axis=0)
    return risks


class _Problem:
    """Observations as arrays, with log rates measured from a first guess of the edge."""

    def __init__(self, space: Space, observations: Sequence[Observation]) -> None:
        self._basis = Basis(space)
        self._settings = [observation.settings for observation in observations]
        self._design = self._basis(self._settings)
        self.signs = np.array([1.0 if observation.outcome.diverged else -1.0 for observation in observations])
        log_rates = np.log([settings.learning_rate for settings in self._settings])
        # If one rate split the outcomes perfectly, it would be this quantile.
        self.centre = float(np.quantile(log_rates, np.mean(self.signs < 0)))
        self._log_rates = log_rates - self.centre
        self._sites = np.zeros((2, len(observations)))

    def floors_and_widths(self, shapes: Floats) -> tuple[Floats, Floats]:
        return self._basis.floors(shapes, self._settings), self._basis.widths(shapes, self._settings)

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
        design, prior_sd = self._design, self._basis.prior_sd(shapes)
        floor, widths = self.floors_and_widths(shapes)
        scaling = prior_sd[:, :, None] * prior_sd[:, None, :]
        precision, shift = (np.tile(site, (len(shapes), 1)) for site in self._sites)
        before = np.full_like(precision, np.inf)
        for sweep in range(MAX_SWEEPS):
            system = np.eye(design.shape[1]) + scaling * ((design.T * precision[:, None, :]) @ design)
            covariances = scaling * np.linalg.inv(system)
            pull = shift @ design
            means = np.einsum("pde,pe->pd", covariances, pull)
            mean, variance = self.edges(means, covariances)
            cavity_variance = 1 / np.maximum(1 / variance - precision, 1e-6)
            cavity_mean = cavity_variance * (mean / variance - shift)
            chance, first, second = self.tilt(floor, widths, cavity_mean, cavity_variance)
            if np.max(np.abs(mean - before) / np.sqrt(variance)) < SETTLED or sweep == MAX_SWEEPS - 1:
                break
            before = mean
            # An outlier would widen the posterior; its site keeps the mean's shift and no precision.
            wanted = np.maximum(-second / np.maximum(1 + second * cavity_variance, 1e-9), 0)
            wanted_shift = wanted * (cavity_mean + cavity_variance * first) + first
            precision += DAMPING * (wanted - precision)
            shift += DAMPING * (wanted_shift - shift)

        sites = np.log(chance) + 0.5 * (
            np.log1p(precision * cavity_variance) + cavity_mean**2 / cavity_variance - mean**2 / variance
        )
        evidence = sites.sum(axis=1) + 0.5 * ((means * pull).sum(axis=1) - np.linalg.slogdet(system)[1])
        best = int(np.argmax(np.nan_to_num(evidence, nan=-np.inf)))
        self._sites = np.stack([precision[best], shift[best]])
        self._cavity = cavity_mean[best], cavity_variance[best]
        return means, covariances, evidence
