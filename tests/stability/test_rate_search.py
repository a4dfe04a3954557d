"""A quick sweep's search finds an edge wherever it lies, and calls safe only what is."""

import math

import numpy as np
import pytest
from scipy.special import expit

from stability import Axis, Boundary, Observation, Outcome, Settings, Space
from stability.rate_search import next_rates
from sweeps.config.schema import QUICK_BURSTS

START = 1e-3


def searched(edge, width, seed, *, count=1, allowed=None):
    random, tried = np.random.default_rng(seed), []
    while left := QUICK_BURSTS - len(tried):
        for rate in next_rates(tried, start=START, allowed=allowed, count=count, left=left):
            failed = random.random() < expit(math.log(rate / edge) / width)
            outcome = Outcome.NON_FINITE if failed else Outcome.STABLE
            tried.append(Observation(settings=Settings(learning_rate=rate, batch_size=32), outcome=outcome))
    return tried


def fitted(tried):
    rates = [one.settings.learning_rate for one in tried]
    pinned = {"batch_size": Axis.of(32), "init_scale": Axis.of(1.0), "clip": Axis.of(None)}
    return Boundary.fit(Space(learning_rate=Axis.between(min(rates), max(rates)), **pinned), tried)


@pytest.mark.parametrize("edge", [1e-9, 3e-4, 0.2, 1e4])
def test_a_sharp_edge_is_found_however_far_from_the_users_rate(edge):
    tried = searched(edge, 0.05, 0)
    assert tried[0].settings.learning_rate == START
    assert fitted(tried).edge(tried[0].settings).rate == pytest.approx(edge, rel=0.2)
    assert min(one.settings.learning_rate for one in tried) < edge / 10


def test_at_the_safe_limit_the_true_risk_is_under_five_percent():
    risks = []
    for seed, width in enumerate(np.geomspace(0.03, 0.3, 24)):
        tried = searched(0.1, width, seed)
        (limit,) = fitted(tried).max_safe_rates([tried[0].settings])
        risks += [expit(math.log(limit / 0.1) / width)] if limit else []
    assert len(risks) > 20 and np.mean(risks) < 0.02 and np.mean(np.array(risks) > 0.05) <= 0.05


def test_several_workers_get_different_rates_inside_the_range():
    tried = searched(0.1, 0.1, 0, count=4, allowed=Axis.between(0.01, 0.5))
    rates = [one.settings.learning_rate for one in tried]
    assert len(rates) == QUICK_BURSTS and len(set(rates[4:8])) == 4 and 0.01 <= min(rates) <= max(rates) <= 0.5


def test_it_gives_up_when_every_burst_crashes():
    crashed = [
        Observation(settings=Settings(learning_rate=rate, batch_size=32), outcome=Outcome.ERROR) for rate in (1, 2, 3)
    ]
    assert next_rates(crashed, start=START, allowed=None, count=1, left=9) == []
