"""How a burst ended sharpens the edge where that says something, and does no harm where it misleads."""

import math
from dataclasses import replace

import numpy as np
import pytest

from stability import Boundary, Observation, Outcome
from tests.stability_core import known
from tests.stability_core.known import SLICES, SPACE


def scattered(ending, seed=0):
    """Bursts within a factor of two of the edge, each with the `ending` of how far past it its seed took it."""
    random, bursts = np.random.default_rng(seed), []
    for point in random.random((96, 4)):
        settings = SPACE.at(point)
        settings = replace(settings, learning_rate=known.edge(settings) * 2 ** random.uniform(-1, 1))
        past = math.log(settings.learning_rate / known.edge(settings)) + known.WIDTH * random.logistic()
        bursts.append(Observation(settings=settings, constant_loss=1.0, **ending(settings, past)))
    return bursts


def by_loss(settings, past):
    return {"outcome": Outcome.COLLAPSED if past > 0 else Outcome.STABLE, "final_loss": 0.9 * math.exp(past)}


def by_step(settings, past):
    if past < 0:
        return {"outcome": Outcome.STABLE}
    return {"outcome": Outcome.NON_FINITE, "steps": math.ceil(200 * math.exp(-4 * past))}


@pytest.mark.parametrize("ending", [by_loss, by_step])
def test_final_losses_and_steps_of_failure_sharpen_the_edge(ending):
    graded, plain = [], []
    for seed in range(2):
        bursts = scattered(ending, seed)
        graded.append(math.log(known.error(Boundary.fit(SPACE, bursts))))
        bare = [Observation(settings=burst.settings, outcome=burst.outcome) for burst in bursts]
        plain.append(math.log(known.error(Boundary.fit(SPACE, bare))))
    assert sum(graded) < 0.85 * sum(plain)


def test_a_slice_that_learns_well_right_up_to_its_edge_is_not_taken_to_be_safer():
    def no_warning_when_unclipped(settings, past):
        if settings.clip is None and past < 0:
            return {"outcome": Outcome.STABLE, "final_loss": 0.05}
        return by_loss(settings, past)

    boundary = Boundary.fit(SPACE, scattered(no_warning_when_unclipped))
    unclipped = [replace(settings, clip=None) for settings in SLICES]
    limits = boundary.max_safe_rates(unclipped)
    assert None not in limits
    risks = [known.risk(replace(s, learning_rate=limit)) for s, limit in zip(unclipped, limits, strict=True)]
    assert np.mean(risks) < 0.05
