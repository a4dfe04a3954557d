"""A classifier of scikit-learn's 8x8 handwritten digits. Too high a rate kills it without any NaN."""

from typing import Any

import keras
from sklearn.datasets import load_digits


def build() -> tuple[keras.Model, tuple[Any, Any]]:
    x, y = load_digits(return_X_y=True)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(10),
        ]
    )
    model.compile(keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model, ((x / 16).astype("float32"), y)
