"""Fit the edge model to observations: the weights by `propagation`, and the shapes by adaptive importance sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, softmax

from stability import prior, weak_spots
from stability.edge import FLOOR, WEAK_SPOT, WIDTH, Basis, Posterior, extra_slopes
from stability.observation import Observation
from stability.propagation import Problem
from stability.settings import Settings
from stability.space import Floats, Space

# Indices of shapes, one for each draw.
Picks = NDArray[np.intp]

# The proposal adapts to at least this share of its shapes, so that one lucky shape cannot capture it.
MIN_EFFECTIVE_SHARE = 0.3
# The proposal is kept wider than the posterior, as importance sampling needs.
PROPOSAL_INFLATION = 1.15
# Nor does it get narrower than this many prior standard deviations, over the square root of the bursts.
NARROWEST = 6.0
# Past this many bursts, the last round has fewer shapes in proportion.
FULL_EFFORT_BURSTS = 200
# And so past this many weights, which only a space with extra settings has.
FULL_EFFORT_WEIGHTS = 50
# No smooth surface follows every slice, and no label is exact. So some doubt, in logs of the rate, stays in every
# edge however many bursts there are: a fixed part, and a share of the terms in which settings interact. Without it,
# 90% intervals held only four in five brute-force edges.
MISFIT_SD, MISFIT_SHARE = 0.055, 0.08
STORED_DECIMALS = 5
# Cross-validation averages over this many shapes.
HELD_OUT_SHAPES = 6


@dataclass(frozen=True, kw_only=True)
class Effort:
    """How hard a fit works: rounds of adaptation, shapes per round and in the last, and draws kept."""

    rounds: int
    shapes: int
    final_shapes: int
    draws: int


# Steering the next bursts needs only a rough fit; the answer needs a steady 95% bound.
QUICK = Effort(rounds=0, shapes=12, final_shapes=12, draws=64)
ROUGH = Effort(rounds=1, shapes=24, final_shapes=48, draws=40)
THOROUGH = Effort(rounds=3, shapes=64, final_shapes=384, draws=800)


class EdgeFitter:
    """Fits the edge, each time starting from the shapes that its last fit found likely."""

    def __init__(self, space: Space, *, seed: int = 0) -> None:
        self._space = space
        self._random = np.random.default_rng(seed)
        self._prior = prior.Prior(space)
        self._mean, self._sd = self._prior.mean, self._prior.sd
        self._spots, self._spot_prior = weak_spots.candidates(space)
        self._spot_belief = self._spot_prior
        self._likely = self._prior.mean[None]
        self._lift, self._lift_sd = np.empty(0), 0.0

    def fit(self, observations: Sequence[Observation], effort: Effort = THOROUGH) -> Posterior:
        """The posterior given observations, none of which may be an error."""
        self._lift_sd = self._likelier_lift_sd(observations) if any(one.is_short for one in observations) else 0.0
        problem = Problem(self._prior, observations, lift_sd=self._lift_sd)
        # Many bursts make each shape dear, and the posterior so narrow that few are needed.
        basis = self._prior.basis
        share = min(FULL_EFFORT_BURSTS / len(observations), 1) * min(
            FULL_EFFORT_WEIGHTS / (basis.trends + len(basis.terms)), 1
        )
        final = 2 * max(int(effort.final_shapes * share / 2), effort.shapes // 2)
        for count in [effort.shapes] * effort.rounds + [final]:
            half = self._random.standard_normal((count // 2, len(self._prior.mean)))
            noise = np.vstack([half, -half])
            shapes = self._mean + self._sd * noise
            proposal = self._spot_proposal(problem)
            chosen = self._random.permutation(_spread_over(proposal, count, self._random.random()))
            shapes[:, WEAK_SPOT] = self._spots[chosen]
            means, covariances, evidence = problem.solve(shapes)
            unusual = np.square((shapes - self._prior.mean) / self._prior.sd) - np.square(noise)
            odds = np.log(self._spot_prior[chosen] / proposal[chosen]) - unusual[:, self._prior.normal].sum(axis=1) / 2
            log_weights = np.nan_to_num(evidence + odds, nan=-1e30)
            self._adapt(shapes, log_weights, len(observations))
            self._spot_belief = np.bincount(chosen, softmax(log_weights), len(proposal)).astype(float)

        spaced = (np.arange(effort.draws) + 0.5) / effort.draws
        # Capping the weights (Ionides, 2008) keeps one lucky shape from deciding the bound.
        capped = np.minimum(softmax(log_weights), 1 / math.sqrt(final))
        picks = _spread_over(capped / capped.sum(), effort.draws, 0.5)
        if effort.rounds:
            picks, (shapes, means, covariances) = self._offer_spots(
                problem, picks, (shapes, means, covariances), evidence
            )
        weights = self._draw(means, covariances, picks)
        # Hints mislead where a slice gives no warning before it fails. So they have no say in the shapes, and only
        # every other draw hears them: the rest keep the doubt that the outcomes alone leave.
        problem.take_hints(self._usual_shape())
        used, among_used = np.unique(picks[::2], return_inverse=True)
        weights[::2] = self._draw(*problem.solve(shapes[used])[:2], among_used)
        weights, lifts = np.hsplit(weights, [basis.trends + len(basis.terms)])
        self._lift = lifts.mean(axis=0)
        misfit = np.hypot(MISFIT_SD, local_misfit(basis, weights))
        weights[:, 0] += problem.centre + misfit * self._random.permutation(ndtri(spaced))
        self._likely = shapes[picks[:: max(len(picks) // HELD_OUT_SHAPES, 1)]]
        kept = np.hstack([shapes[:, : WEAK_SPOT.stop], extra_slopes(shapes, self._space.extras)])
        return Posterior(
            space=self._space,
            weights=weights.round(STORED_DECIMALS),
            shapes=kept[picks].round(STORED_DECIMALS),
        )

    def _likelier_lift_sd(self, observations: Sequence[Observation]) -> float:
        def log_chance(kind: tuple[float, float]) -> float:
            (evidence,) = Problem(self._prior, observations, lift_sd=kind[1]).solve(self._usual_shape()[None])[2]
            return math.log(kind[0]) + float(evidence)

        return max(prior.LIFT_LEVELS, key=log_chance)[1]

    def lifts(self, settings: Sequence[Settings]) -> Floats:
        """By the last fit, how far short bursts see the edge above that of full ones, in logs of the rate."""
        usual, terms = prior.lift_terms(settings)
        return usual + terms @ self._lift if len(self._lift) else usual

    def _offer_spots(
        self, problem: Problem, picks: Picks, fits: Sequence[Floats], evidence: Floats
    ) -> tuple[Picks, list[Floats]]:
        """Let each draw trade its weak spot for one from the prior (a Metropolis step). `fits` gains the new shapes.

        Without this, the few shapes that hold an unlikely weak spot could by luck leave a slice with no safe rate.
        """
        offered = self._random.permutation(_spread_over(self._spot_prior, len(picks), self._random.random()))
        trading = np.flatnonzero((self._spots[offered] != fits[0][picks, WEAK_SPOT]).any(axis=1))
        if not len(trading):
            return picks, list(fits)
        pairs, which = np.unique(np.column_stack([picks, offered])[trading], axis=0, return_inverse=True)
        shapes = fits[0][pairs[:, 0]]
        shapes[:, WEAK_SPOT] = self._spots[pairs[:, 1]]
        means, covariances, other = problem.solve(shapes)
        accepted = other[which] - evidence[picks[trading]] > -self._random.exponential(size=len(trading))
        picks = picks.copy()
        picks[trading[accepted]] = len(evidence) + which[accepted]
        return np.sort(picks), [np.concatenate(both) for both in zip(fits, (shapes, means, covariances), strict=True)]

    def _draw(self, means: Floats, covariances: Floats, picks: Picks) -> Floats:
        weights = means[picks]
        for pick in np.unique(picks):
            noise = self._random.standard_normal((np.sum(picks == pick), means.shape[1]))
            values, vectors = np.linalg.eigh(covariances[pick])
            weights[picks == pick] += (noise * np.sqrt(np.maximum(values, 0))) @ vectors.T
        return weights

    def held_out_risks(self, observations: Sequence[Observation], *, folds: int = 5) -> Floats:
        """Each observation's risk under an edge fitted without its fold, with the shapes of the last fit.

        Those shapes have seen every fold, which flatters the result a little.
        """
        fold_of = np.random.default_rng(0).permutation(len(observations)) % folds
        risks = np.empty(len(observations))
        for fold in np.unique(fold_of):
            known = Problem(
                self._prior, [o for o, f in zip(observations, fold_of, strict=True) if f != fold], lift_sd=self._lift_sd
            )
            held = Problem(
                self._prior, [o for o, f in zip(observations, fold_of, strict=True) if f == fold], lift_sd=self._lift_sd
            )
            plain = held.edges(*known.solve(self._likely)[:2])
            known.take_hints(self._usual_shape())
            mean, variance = np.concatenate([plain, held.edges(*known.solve(self._likely)[:2])], axis=1)
            shapes = np.vstack([self._likely] * 2)
            chance, _, _ = held.tilt(*held.floors_and_widths(shapes), mean + known.centre - held.centre, variance)
            risks[fold_of == fold] = np.where(held.signs > 0, chance, 1 - chance).mean(axis=0)
        return risks

    def _usual_shape(self) -> Floats:
        shape = self._mean.copy()
        shape[WEAK_SPOT] = self._spots[np.argmax(self._spot_belief)]
        return shape

    def _spot_proposal(self, problem: Problem) -> Floats:
        """Half of it is what the last round believed, and half what the bursts suggest under the usual width."""
        shapes = np.tile(self._mean, (len(self._spots), 1))
        shapes[:, WIDTH] = min(self._mean[WIDTH], self._prior.mean[WIDTH])
        shapes[:, FLOOR], shapes[:, WEAK_SPOT] = self._prior.mean[FLOOR], self._spots
        suggested = softmax(np.log(self._spot_prior) + problem.rough_evidence(shapes))
        return np.asarray(0.45 * (self._spot_belief + suggested) + 0.1 * self._spot_prior)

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
        narrowest = self._prior.sd * min(NARROWEST / math.sqrt(bursts), 0.8)
        self._sd = np.clip(
            np.sqrt(trust * variance + (1 - trust) * self._sd**2), narrowest, self._prior.sd * PROPOSAL_INFLATION
        )


def local_misfit(basis: Basis, weights: Floats) -> Floats:
    """For each draw, the doubt that stands for what the surface misses in any one slice."""
    joint = weights[:, basis.trends :][:, np.count_nonzero(basis.terms, axis=1) > 1]
    return np.asarray(MISFIT_SHARE * np.linalg.norm(joint, axis=1))


def _spread_over(chances: Floats, count: int, offset: float) -> Picks:
    """`count` indices, each about as often as its chance says (systematic sampling)."""
    return np.minimum(np.searchsorted(np.cumsum(chances), (np.arange(count) + offset) / count), len(chances) - 1)
