"""Least squares by full-batch gradient descent, which diverges exactly when the rate exceeds 2 / curvature."""

from typing import Any

import numpy as np

ROWS, FEATURES = 256, 8


def data() -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, FEATURES)) * [2.0, *[1.0] * (FEATURES - 1)]
    return x.astype("float32"), (x @ np.full((FEATURES, 1), 3.0)).astype("float32")


def exact_edge() -> float:
    x = data()[0].astype(float)
    return float(2 / np.linalg.eigvalsh(2 * x.T @ x / ROWS)[-1])


def build() -> tuple[Any, tuple[Any, Any]]:
    import keras

    model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model, data()
