"""The lines that the summary offers give a real Keras model the recommended settings."""

from dataclasses import replace

import keras
import numpy as np
import pytest

from stability import Recommendation, Settings
from sweeps.summary import keras_lines
from tests.reporting.samples import copy_of
from tests.support import profile_of, runner_for

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = 50 * X[:, :1]
OPTIMIZERS = {
    "plain": lambda: keras.optimizers.SGD(0.5),
    "clipping_today": lambda: keras.optimizers.SGD(0.5, global_clipnorm=1e-3),
    "loss_scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5), initial_scale=4.0),
    "scheduled": lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.5, 1000)),
}


def builder(optimizer, *, declared_input=True):
    def build():
        dense = [keras.layers.Dense(4, bias_initializer="ones"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,)), *dense] if declared_input else dense)
        model.compile(OPTIMIZERS[optimizer](), "mse")
        return model, (X, Y)

    return build


def gradients(first, first_bias, second, second_bias):
    hidden = X @ first + first_bias
    error = 2 * (hidden @ second + second_bias - Y) / len(X)
    return [X.T @ (error @ second.T), (error @ second.T).sum(axis=0), hidden.T @ error, error.sum(axis=0)]


@pytest.mark.parametrize(
    ("optimizer", "clip", "declared_input"),
    [
        ("plain", 2.0, True),
        ("plain", None, False),
        ("clipping_today", None, True),
        ("loss_scaled", 2.0, True),
        ("scheduled", 2.0, False),
    ],
)
def test_pasted_lines_make_one_step_of_the_recommended_training(mixed, tmp_path, optimizer, clip, declared_input):
    build = builder(optimizer, declared_input=declared_input)
    result = replace(copy_of(mixed, tmp_path), profile=profile_of(runner_for(build, jit="graph")))
    result.save()
    settings = Settings(learning_rate=0.01, batch_size=16, init_scale=0.5, clip=clip)
    recommendation = Recommendation(settings=settings, risk=0.0, risk_upper_bound=0.0, max_safe_learning_rate=1.0)

    keras.utils.set_random_seed(0)
    twin, _ = build()
    twin(X)
    start = [weight * factor for weight, factor in zip(twin.get_weights(), (0.5, 1, 0.5, 1), strict=True)]
    steps = gradients(*start)
    norm = np.sqrt(sum(np.square(step).sum() for step in steps))
    assert norm > 2.0

    keras.utils.set_random_seed(0)
    model, _ = build()
    exec("\n".join(keras_lines(result, recommendation)), {"model": model, "x": X, "y": Y})
    for got, weight, step in zip(model.get_weights(), start, steps, strict=True):
        np.testing.assert_allclose(got, weight - 0.01 * step * (clip / norm if clip else 1), atol=1e-5)
