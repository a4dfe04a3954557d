"""The other ways to find an edge, each set up as an expert would. All get our labels and the same ranges."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import optuna
from scipy.special import expit, softmax
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, Matern

from stability import Observation, Settings, Space
from stability.observation import reconcile
from stability.proposal import SobolPoints
from sweeps.sampler import suggest_settings

# Runs one burst at settings and a seed.
Observe = Callable[[Settings, int], Observation]
# What a diverged trial tells TPE, as a multiple of a constant output's loss.
DIVERGED_LOSS = 10.0
# Both libraries ignore a range test's first steps, whose average is still noisy.
SKIPPED_STEPS = 10
# How sharp bisection takes an edge to be, in logs of the rate. It runs with the middle one, and is read with each.
BISECTION_WIDTHS = (0.05, 0.1, 0.2)
# The chance that it allows for an outcome far on the wrong side of the edge.
FLUKE = 0.002
# The classifier is erratic on so few points, so it is fitted with each of these.
KERNELS = {
    "trend": ConstantKernel(25, (0.1, 1e4)) * Matern([0.3, 1, 1, 1], (0.03, 30), nu=2.5)
    + ConstantKernel(100, (1, 1e5)) * DotProduct(1, "fixed"),
    "rbf": ConstantKernel(100, (1, 1e4)) * RBF([0.3, 1, 1, 1], (0.03, 30)),
    "fixed sizes": ConstantKernel(30, "fixed") * Matern([0.5, 1, 1, 1], (0.2, 10), nu=2.5)
    + ConstantKernel(1000, "fixed") * DotProduct(1, "fixed"),
}


def sobol_bursts(observe: Observe, space: Space, bursts: int, seed: int) -> list[Observation]:
    points = SobolPoints(seed)
    return [observe(space.at(points[index]), seed * 10**4 + index) for index in range(bursts)]


def tpe_bursts(observe: Observe, space: Space, bursts: int, seed: int) -> list[Observation]:
    """The trials that Ray Tune's OptunaSearch would run: multivariate TPE on the final loss."""
    observations = []

    def objective(trial: optuna.Trial) -> float:
        observations.append(found := observe(suggest_settings(trial, space), seed * 10**4 + trial.number))
        return min((found.final_loss or math.inf) / (found.constant_loss or 1.0), DIVERGED_LOSS)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True)
    optuna.create_study(sampler=sampler).optimize(objective, n_trials=bursts)
    return observations


def classifier_edges(
    space: Space, observations: Sequence[Observation], slices: Sequence[Settings], kernel: str
) -> list[float]:
    """Where scikit-learn's GP classifier, with fitted length scales, crosses one half."""

    def features(settings: Sequence[Settings]) -> np.ndarray:
        rates = space.learning_rate.position(s.learning_rate for s in settings)
        return np.column_stack([rates, space.slice_positions(settings)]) - 0.5

    observations = reconcile(observations)
    model = GaussianProcessClassifier(KERNELS[kernel])
    with warnings.catch_warnings(action="ignore"):
        model.fit(features([o.settings for o in observations]), [o.outcome.diverged for o in observations])
    rates = np.geomspace(space.learning_rate.low, space.learning_rate.high, 800)
    # The share of rates that are predicted to survive places the edge even where the prediction is not monotonic.
    surviving = [(~model.predict(features([replace(s, learning_rate=r) for r in rates]))).sum() for s in slices]
    return [float(rates[min(count, len(rates) - 1)]) for count in surviving]


def bisection_bursts(
    observe: Observe, space: Space, slices: Sequence[Settings], rounds: int, seed: int, *, steps: float = math.inf
) -> list[Observation]:
    """One burst in each slice for each round, until it has made so many `steps`.

    It is handed the very slices on which it is scored.
    """
    observations: list[Observation] = []
    for step in range(rounds):
        if sum(one.steps or 0 for one in observations) >= steps:
            break
        rates = bisection_edges(space, observations, len(slices), BISECTION_WIDTHS[1])
        observations += [
            observe(replace(settings, learning_rate=rate), seed * 10**4 + index * 100 + step)
            for index, (settings, rate) in enumerate(zip(slices, rates, strict=True))
        ]
    return observations


def bisection_edges(space: Space, observations: Sequence[Observation], slices: int, width: float) -> list[float]:
    """The median of each slice's belief about its edge, as in probabilistic bisection (Horstein, 1963).

    It halves the range as plain bisection does, but one noisy outcome cannot shut the true edge out for good.
    """
    grid = np.linspace(math.log(space.learning_rate.low), math.log(space.learning_rate.high), 2000)
    beliefs = np.zeros((slices, len(grid)))
    for index, found in enumerate(reconcile(observations)):
        risk = FLUKE + (1 - 2 * FLUKE) * expit((math.log(found.settings.learning_rate) - grid) / width)
        beliefs[index % slices] += np.log(risk if found.outcome.diverged else 1 - risk)
    return np.exp(grid[(softmax(beliefs, axis=1).cumsum(axis=1) < 0.5).sum(axis=1)]).tolist()


def range_test_readings(losses: Sequence[float], rates: Sequence[float]) -> dict[str, float]:
    """The rates that people read off fastai's and Lightning's range test, whose loss is smoothed by 0.98."""
    average, smoothed = 0.0, []
    for step, loss in enumerate(losses):
        average = 0.98 * average + 0.02 * loss
        if not math.isfinite(loss) or (step > 1 and average / (1 - 0.98 ** (step + 1)) > 4 * min(smoothed)):
            break
        smoothed.append(average / (1 - 0.98 ** (step + 1)))
    skipped = min(SKIPPED_STEPS, max(len(smoothed) - 2, 0))
    curve = np.array([*smoothed[skipped:], *smoothed[-1:]] or [0.0, 0.0])
    return {
        "stop": rates[min(len(smoothed), len(rates) - 1)],
        "lowest": rates[skipped + int(np.argmin(curve))],
        "steepest": rates[skipped + int(np.argmin(np.diff(curve)))],
    }
