"""A regression on scikit-learn's diabetes data, standardized. With momentum SGD, too high a rate ends in NaN."""

from typing import Any

import keras
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale


def build() -> tuple[keras.Model, tuple[Any, Any]]:
    x, y = load_diabetes(return_X_y=True)
    model = keras.Sequential(
        [
            keras.Input((10,)),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    return model, (scale(x).astype("float32"), scale(y).astype("float32")[:, None])
