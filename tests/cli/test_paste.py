"""The lines that the summary offers give a real Keras model the recommended settings."""

from dataclasses import replace

import keras
import numpy as np
import pytest

from stability import Recommendation, Settings
from sweeps.answer.paste import keras_lines, schedule_note
from sweeps.tasks import Profile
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
def test_pasted_lines_make_one_step_of_the_recommended_training(
    mixed, tmp_path, monkeypatch, optimizer, clip, declared_input
):
    build = builder(optimizer, declared_input=declared_input)
    monkeypatch.chdir(tmp_path)  # No sweep is here, as on a machine that has only the script.
    result = replace(mixed, folder=tmp_path / "gone", profile=profile_of(runner_for(build, jit="graph")))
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


OWN = Settings(learning_rate=0.5, batch_size=32)
FIT = "model.fit(x, y, batch_size=32)"


def lines_for(result, profile, **changes):
    result = replace(result, profile=Profile(**{"own": OWN, "mode": "graph", "rows": 64} | profile))
    settings = replace(result.profile.own, **changes)
    recommendation = Recommendation(settings=settings, risk=0.0, risk_upper_bound=0.0, max_safe_learning_rate=1.0)
    return keras_lines(result, recommendation), schedule_note(result, settings)


@pytest.mark.parametrize(
    ("profile", "changes", "expected"),
    [
        ({}, {}, []),
        ({"scheduled": True, "clips_today": True, "own": replace(OWN, clip=1.0)}, {}, []),
        ({"scheduled": True}, {"clip": 2.0}, ["optimizer = model.optimizer", "optimizer.global_clipnorm = 2.0"]),
        (
            {"clips_today": True},
            {},
            [
                "optimizer = model.optimizer",
                "optimizer.global_clipnorm = optimizer.clipnorm = optimizer.clipvalue = None",
            ],
        ),
    ],
)
def test_the_lines_set_only_what_changes(mixed, profile, changes, expected):
    assert lines_for(mixed, profile, **changes) == ([*expected, FIT], None)


@pytest.mark.parametrize(("size", "factor", "effect"), [(128, "0.25", "end before"), (8, "4", "too early")])
def test_another_batch_size_says_what_becomes_of_a_schedule(mixed, size, factor, effect):
    lines, note = lines_for(mixed, {"scheduled": True}, batch_size=size, learning_rate=0.1)
    assert f"decay steps by {factor}," in note and effect in note
    assert lines[-2].startswith(f"# An epoch now has {factor} times the steps")
    assert "/" not in "".join(lines)
    assert lines_for(mixed, {}, batch_size=size) == ([f"model.fit(x, y, batch_size={size})"], None)
