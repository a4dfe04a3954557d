"""Workloads whose own settings are not safe, quadratics whose edge is known, and models whose edge was moved."""

from typing import Any

import keras
import numpy as np

from benchmarks import models
from benchmarks.models import Workload
from sweeps.examples import diabetes, digits

ROWS = 32
# The edge of `lowered_diabetes` lies this many times under the example's, in every slice.
LOWERING = 1.5


def regression() -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, 4)) * [1.5, 1.0, 0.7, 0.5]
    y = x @ [[1.0], [-2.0], [0.5], [1.5]] + 0.3 * random.normal(size=(ROWS, 1))
    return x.astype("float32"), y.astype("float32")


def curvature() -> float:
    """The largest eigenvalue of the Hessian of the mean squared error."""
    x, _ = regression()
    return float(np.linalg.eigvalsh(2 * x.T @ x / ROWS).max())


def quadratic(*, nesterov: bool = False) -> Workload:
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.01, nesterov=nesterov), "mse")
    return model, regression()


def nesterov() -> Workload:
    return quadratic(nesterov=True)


def cold_transformer() -> Workload:
    """The transformer without its warm-up, at the rate where 5% of its bursts fail by brute force."""
    return models.transformer(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.25, 4000)))


def _at_rate(workload: Workload, rate: float) -> Workload:
    workload[0].optimizer.learning_rate = rate
    return workload


def hot_diabetes() -> Workload:
    return _at_rate(diabetes.build(), 0.15)


def hot_digits() -> Workload:
    return _at_rate(digits.build(), 0.15)


class Hasty(keras.optimizers.SGD):
    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        super().update_step(gradient, variable, LOWERING * learning_rate)


def lowered_diabetes() -> Workload:
    model, data = diabetes.build()
    model.compile(Hasty.from_config(model.optimizer.get_config()), model.loss)
    return model, data
