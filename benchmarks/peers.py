"""The other ways to find an edge, each set up as an expert would. All get our labels and the same ranges."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import optuna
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


def bisection_edges(
    observe: Observe, space: Space, slices: Sequence[Settings], steps: int, seed: int
) -> list[list[float]]:
    """Each slice's edge after each step. It is handed the very slices on which it is scored."""
    history = []
    for index, settings in enumerate(slices):
        low, high, edges = space.learning_rate.low, space.learning_rate.high, []
        for step in range(steps):
            middle = math.sqrt(low * high)
            diverged = observe(
                replace(settings, learning_rate=middle), seed * 10**4 + index * 100 + step
            ).outcome.diverged
            low, high = (low, middle) if diverged else (middle, high)
            edges.append(math.sqrt(low * high))
        history.append(edges)
    return history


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
