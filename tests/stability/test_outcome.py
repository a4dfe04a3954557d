import numpy as np
import pytest

from stability import Observation, Outcome, Settings, Trace, label
from stability.observation import reconcile
from stability.outcome import Probe, failure_step


def trace(losses, *, moved=0.1, final=None, start=None, spreads=(0.1, 0.5), **more):
    losses = np.array(losses, dtype=float)
    probe = Probe(
        start_loss=losses[0] if start is None else start,
        final_loss=losses[-1] if final is None else final,
        constant_loss=2.3,
        start_spread=spreads[0],
        final_spread=spreads[1],
        final_size=1.0,
    )
    return Trace(losses=losses, probe=probe, moved=moved, **more)


LEARNING = np.linspace(2.3, 0.3, 100)


@pytest.mark.parametrize(
    ("burst", "outcome"),
    [
        (trace(LEARNING), Outcome.STABLE),
        (trace([2.3, 900, 40, *LEARNING], moved=3), Outcome.STABLE),
        (trace([0.1] * 100, moved=0), Outcome.STABLE),
        (trace([2.3, 50, np.nan]), Outcome.NON_FINITE),
        (trace(LEARNING, gradient_norms=np.append(np.ones(99), np.inf)), Outcome.NON_FINITE),
        (trace(LEARNING, non_finite_variable="norm/moving_variance"), Outcome.NON_FINITE),
        (trace(LEARNING, final=np.nan), Outcome.NON_FINITE),
        (trace(LEARNING, skipped_steps=10, loss_scale=32.0), Outcome.STABLE),
        (trace([2.3] * 20, skipped_steps=20, loss_scale=0.03), Outcome.NON_FINITE),
        (trace(np.geomspace(2.3, 1e9, 100), moved=99), Outcome.EXPLODED),
        (trace([2.3] * 100, moved=9, spreads=(0.1, 0.01)), Outcome.COLLAPSED),
        (trace([2.3] * 100, moved=0.1, spreads=(0.1, 0.0)), Outcome.COLLAPSED),
        (trace(np.linspace(1.0, 2.3, 100), moved=0.1), Outcome.COLLAPSED),
        (trace(LEARNING, final=40), Outcome.COLLAPSED),
        (trace([2.3] * 100, moved=0.001, spreads=(0.1, 0.09)), Outcome.SLOW),
        (trace(np.linspace(90, 9, 100), moved=0.05, spreads=(50, 8)), Outcome.SLOW),
        (trace(np.linspace(12, 2.4, 100), moved=2), Outcome.SLOW),
        (trace(np.linspace(6, 2.4, 100), moved=0.7, spreads=(2, 1)), Outcome.SLOW),
    ],
    ids=[
        "learns", "spike that recovers", "starts good and stays good", "NaN loss", "infinite gradient",
        "infinite statistic", "NaN at inference", "early skips", "endless skips", "explodes", "wrecked by large steps",
        "dead outputs", "loses what it knew", "useless at inference", "barely moves", "falls from a huge start",
        "learns a large mean", "sheds a random start",
    ],
)  # fmt: skip
def test_label(burst, outcome):
    assert label(burst) is outcome


def test_a_trained_model_that_loses_its_lead_has_exploded_though_it_beats_a_constant():
    assert label(trace([0.02, *[1.9] * 99])) is Outcome.EXPLODED
    assert label(trace([0.02, *[0.1] * 99])) is Outcome.STABLE


def test_a_loss_that_runs_away_below_zero_has_exploded_and_a_likelihood_that_turns_negative_has_not():
    assert label(Trace(losses=1 - np.geomspace(1, 1e30, 100))) is Outcome.EXPLODED
    assert label(trace(np.linspace(2.3, -900, 100))) is Outcome.STABLE


def test_from_losses_alone_a_late_blow_up_is_not_stable():
    assert label(Trace(losses=np.array([2.3, *[0.05] * 179, *[4.6] * 20]))) is not Outcome.STABLE


def test_the_step_of_failure_is_the_first_bad_one():
    assert failure_step(trace([2, 3, np.inf]), Outcome.NON_FINITE) == 2
    assert failure_step(trace([2, 3, 50, 900, 2.3]), Outcome.COLLAPSED) == 2
    assert failure_step(trace(LEARNING), Outcome.STABLE) is None


def blind(rate, start, final, init_scale=1.0):
    losses = np.append(np.full(10, start), np.full(90, final))
    return Observation.of(Settings(learning_rate=rate, batch_size=32, init_scale=init_scale), Trace(losses=losses))


def test_from_losses_alone_not_learning_above_the_best_rate_is_divergence():
    bursts = [
        blind(1e-5, 2.3, 2.29),
        blind(0.01, 2.3, 0.2),
        blind(0.1, 2.3, 1.0),
        blind(1, 2.3, 2.3),
        blind(2, 90, 2.3, 4),
    ]
    assert [o.outcome.value for o in reconcile(bursts)] == ["slow", "stable", "stable", "collapsed", "collapsed"]


def test_a_known_constant_loss_unmasks_a_model_that_learned_only_the_mean():
    bursts = [blind(0.01, 29000, 2900), blind(1, 29000, 5900)]
    assert reconcile(bursts)[1].outcome is Outcome.STABLE
    assert reconcile(bursts, constant_loss=5900)[1].outcome is Outcome.COLLAPSED


@pytest.mark.parametrize(
    ("other", "outcome"),
    [
        ({}, Outcome.COLLAPSED),
        ({"clip": 0.1}, Outcome.SLOW),
        ({"init_scale": 4}, Outcome.SLOW),
        ({"learning_rate": 0.01}, Outcome.SLOW),
    ],
    ids=["same slice", "tighter clip", "larger init", "lower rate"],
)
def test_a_harmless_looking_burst_diverged_only_if_its_like_learned_at_a_lower_rate(other, outcome):
    learned = Observation.of(Settings(learning_rate=0.1, batch_size=32), trace(LEARNING))
    stalled = Observation.of(Settings(**{"learning_rate": 0.5, "batch_size": 32} | other), trace([2.3] * 100))
    assert reconcile([learned, stalled])[1].outcome is outcome


@pytest.mark.parametrize(
    ("rate", "moved", "outcome"),
    [
        (0.2, 3.0, Outcome.COLLAPSED),
        (0.05, 3.0, Outcome.SLOW),
        (0.5, 0.3, Outcome.COLLAPSED),
        (0.2, 0.3, Outcome.SLOW),
        (0.5, 0.01, Outcome.SLOW),
    ],
)
def test_the_further_its_weights_moved_the_sooner_unlike_bursts_show_that_one_was_not_slow(rate, moved, outcome):
    learned = [probed(0.1, 1, 0.2), probed(0.3, 1, 0.4), probed(0.4, 1, 0.7)]
    assert reconcile([*learned, probed(rate, 2, 0.95, moved)])[-1].outcome is outcome


def test_many_bursts_at_the_users_low_rate_do_not_make_a_slow_burst_elsewhere_diverge():
    learned = [probed(rate, scale, 0.5, 1.0) for rate, scale in ((0.2, 1.5), (0.3, 2), (0.4, 3))]
    settling = [probed(rate, 1, 0.6, 0.2) for rate in np.geomspace(0.001, 0.002, 16)]
    slow, too_fast = (reconcile([*learned, *settling, probed(rate, 6, 1.2, 0.4)])[-1] for rate in (0.03, 0.5))
    assert (slow.outcome, too_fast.outcome) == (Outcome.SLOW, Outcome.COLLAPSED)


def probed(rate, init_scale, loss, moved=None):
    settings = Settings(learning_rate=rate, batch_size=32, init_scale=init_scale)
    outcome = Outcome.STABLE if loss <= 0.9 else Outcome.SLOW
    return Observation(settings=settings, outcome=outcome, final_loss=loss, constant_loss=1.0, moved=moved)


@pytest.mark.parametrize("moved", [0.1, 0.4, 0.6, 5])
def test_moving_further_never_clears_a_burst_whose_own_slice_learned_at_a_lower_rate(moved):
    peers = [probed(0.01, 4, 0.5), *(probed(rate, 2, 0.2) for rate in (0.1, 0.2, 0.3))]
    assert reconcile([*peers, probed(0.08, 4, 0.95, moved)])[-1].outcome is Outcome.COLLAPSED


def test_where_all_bursts_barely_learn_one_that_just_misses_has_not_diverged():
    peers = [probed(rate, 1, 0.89) for rate in (0.01, 0.02, 0.04)]
    assert reconcile([*peers, probed(0.05, 1, 0.91, moved=2)])[-1].outcome is Outcome.SLOW
