"""When a short burst ends. The workloads are NumPy loops."""

import math

import pytest

from stability import Outcome, Settings, label
from sweeps.project.job import load_job
from sweeps.tasks import Burst, Phase
from sweeps.workers.runner import Runner


def trace_of(loss_at, climb=0):
    def train(settings, seed, steps):
        yield from map(loss_at, range(steps))

    settings = Settings(learning_rate=0.1, batch_size=32)
    burst = Burst(
        number=0, phase=Phase.SEARCH, settings=settings, seed=0, steps=200, mode="graph", patience=70, climb=climb
    )
    return Runner(load_job(train)).run(burst).trace


@pytest.mark.parametrize(
    ("loss_at", "steps", "outcome"),
    [
        pytest.param(lambda step: 0.9**step, 25, Outcome.STABLE, id="learns clearly"),
        pytest.param(lambda step: 0.85 if step else 1.0, 70, Outcome.STABLE, id="learns a little"),
        pytest.param(lambda step: 1.0, 70, Outcome.SLOW, id="stalls"),
        pytest.param(lambda step: 50.0 if step > 1 else 1.0, 70, Outcome.EXPLODED, id="stays blown up"),
        pytest.param(lambda step: 500 * 0.94**step if step > 1 else 1.0, 140, Outcome.STABLE, id="heals from a spike"),
        pytest.param(lambda step: math.nan if step == 9 else 1.0, 10, Outcome.NON_FINITE, id="breaks"),
    ],
)
def test_a_short_burst_ends_when_its_outcome_is_clear(loss_at, steps, outcome):
    trace = trace_of(loss_at)
    assert (len(trace.losses), label(trace)) == (steps, outcome)


def test_a_short_burst_does_not_end_before_its_rate_has_peaked():
    trace = trace_of(lambda step: 0.9**step if step < 100 else math.inf, climb=100)
    assert label(trace) is Outcome.NON_FINITE
