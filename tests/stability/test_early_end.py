"""The rule that ends a burst early stops only runs that have diverged for good."""

from dataclasses import replace

import numpy as np
import pytest

from stability import Outcome, Trace, label
from stability.early_end import is_settled, is_stuck, looks
from stability.outcome import Probe
from sweeps.tasks import Phase
from tests.support import run_burst, runner_for

NOISE = np.random.default_rng(0).normal(1, 0.02, 40)
ALIVE = Probe(start_loss=2.3, final_loss=2.3, constant_loss=2.3, start_spread=1, final_spread=1, final_size=1)
DEAD = replace(ALIVE, final_spread=1e-6)


def trace(level, probe, *, moved=3.0):
    losses = np.append([2.3, 2.3], (level * NOISE)[2:])
    return Trace(losses=losses, probe=replace(probe, final_loss=losses[-1]), moved=moved)


@pytest.mark.parametrize(
    ("found", "settled"),
    [
        (trace(2.3, DEAD), True),
        (trace(30, ALIVE), True),
        (trace(2.3, DEAD, moved=0.1), False),
        (trace(2.6, ALIVE), False),
        (trace(np.geomspace(300, 30, 40), ALIVE), False),
        (trace(np.geomspace(30, 3000, 40), ALIVE), False),
        (trace(30, replace(ALIVE, start_loss=40)), False),
    ],
    ids=["dead", "level far up", "hardly moved", "near a constant", "recovering", "rising", "a large init"],
)
def test_only_a_level_loss_with_a_dead_model_or_far_above_its_start_is_settled(found, settled):
    assert is_settled(found) is settled
    assert label(found).diverged or not settled


def test_looks_come_after_the_warm_up_and_before_the_end():
    assert looks(200, 0) == [40, 60, 80, 100, 140]
    assert looks(1000, 800) == [840, 860, 880, 900, 940]
    assert (looks(60, 0), looks(40, 0)) == ([40, 42], [])


def test_a_burst_that_learns_is_not_even_measured():
    assert not is_stuck(2.0 * NOISE, 2.3) and is_stuck(2.2 * NOISE, 2.3)
    assert not is_stuck(np.append([1, 1], 9 * NOISE), None) and is_stuck(np.append([1, 1], 11 * NOISE), None)


def staged(learning_rate, seed, steps):
    """Above rate 1 it explodes at once. Above 2 it learns first, and blows up at step 150."""
    for step in range(steps):
        broken = step > 150 if learning_rate > 2 else learning_rate > 1 and step > 2
        yield 100.0 if broken else 1 / (1 + step)


def test_an_own_loop_ends_early_only_as_a_burst_that_has_exploded():
    runner = runner_for(staged)
    runs = [run_burst(runner, learning_rate=rate) for rate in (0.5, 1.5, 2.5)]
    assert [(len(one.losses), label(one)) for one in runs] == [
        (200, Outcome.STABLE),
        (40, Outcome.EXPLODED),
        (200, Outcome.EXPLODED),
    ]
    for phase in (Phase.COMPARE, Phase.CONFIRM, Phase.DRIFT):
        assert len(run_burst(runner, learning_rate=1.5, phase=phase).losses) == 200
