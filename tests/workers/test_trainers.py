"""What every trainer owes the runner, on a quadratic whose edge is at rate 1."""

import numpy as np
import pytest

from stability import Outcome, label
from sweeps.project.job import load_job
from sweeps.tasks import Phase
from sweeps.workers.runner import Runner
from tests.support import profile_of, run_burst


def own_loop(learning_rate, seed, steps):
    weight = np.random.default_rng(seed).normal()
    for _ in range(steps):
        yield (weight - 3) ** 2
        weight -= learning_rate * 2 * (weight - 3)


def keras_model():
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    x = np.tile([[1.0], [-1.0]], (64, 1))
    return model, (x, 3 * x)


@pytest.fixture(scope="module", params=[own_loop, keras_model])
def job(request):
    return load_job(request.param)


@pytest.fixture(scope="module")
def runner(job):
    return Runner(job)


@pytest.mark.parametrize("phase", [Phase.SEARCH, Phase.COMPARE, Phase.CONFIRM, Phase.DRIFT])
def test_each_kind_of_run_learns_below_the_edge_and_diverges_above_it(runner, phase):
    assert "learning_rate" not in profile_of(runner).inert
    assert label(run_burst(runner, learning_rate=0.96, phase=phase)) is Outcome.STABLE
    assert label(run_burst(runner, learning_rate=1.04, phase=phase)).diverged


def test_a_seed_repeats_whatever_ran_in_between(runner):
    first, other, _, again = (
        run_burst(runner, learning_rate=rate, seed=seed).losses
        for rate, seed in ((0.01, 1), (0.01, 2), (9, 3), (0.01, 1))
    )
    assert len(first) == 200 and np.array_equal(first, again) and first[0] != other[0]


def test_a_stop_rule_ends_a_burst_and_no_confirmation(job, runner):
    stopping = Runner(job, stop_rule=lambda losses: losses[-1] < 0.5 * losses[0])
    whole = run_burst(runner, learning_rate=0.005).losses
    # The loss falls by 0.99 squared in each step, so it has halved by step 35, and the rule is asked every 10.
    assert np.array_equal(run_burst(stopping, learning_rate=0.005).losses, whole[:40])
    assert len(run_burst(stopping, learning_rate=0.005, phase=Phase.CONFIRM).losses) == 200
