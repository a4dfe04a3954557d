"""Hand-written loops get a boundary and a recommendation too."""

import numpy as np
import pytest

from stability import Outcome
from sweeps.errors import InputError
from sweeps.folder import Ledger
from sweeps.tasks import Phase
from sweeps.workers.replay import replay
from tests.support import QUADRATIC, profile_of, run_burst, runner_for, sweep_in_process


def test_a_loop_gets_its_edge_and_a_confirmed_recommendation_and_its_seed_repeats(tmp_path):
    config = {"space": {"batch_size": [512], "clip": "off"}, "bursts": 48, "steps": 100, "confirm_seeds": 2}
    result = sweep_in_process(QUADRATIC, tmp_path / "a", **config)
    assert result.check().edge_learning_rate == pytest.approx(1, rel=0.05)
    assert result.recommend().confirmed
    assert result.recommend().learning_rate < 0.5
    assert replay(result.folder, 20).exact
    assert sweep_in_process(QUADRATIC, tmp_path / "b", **config).boundary.to_dict() == result.boundary.to_dict()


def collapses_quietly(learning_rate, seed, steps):
    """Learns faster up to rate 0.1, and above it stays at its first loss without any spike."""
    speed = learning_rate if learning_rate < 0.1 else 0
    yield from 0.1 + 2.2 * np.exp(-speed * np.arange(steps)) + np.random.default_rng(seed).normal(0, 0.01, steps)


def test_not_learning_above_the_best_rate_is_divergence_and_unnamed_settings_are_not_swept(tmp_path):
    result = sweep_in_process(collapses_quietly, tmp_path, bursts=64, confirm_seeds=1)
    assert result.outcomes[Outcome.COLLAPSED] and result.outcomes[Outcome.SLOW]
    assert result.check().edge_learning_rate == pytest.approx(0.1, rel=0.05)
    assert set(result.profile.inert) == {"batch_size", "init_scale", "clip"}


def test_settings_that_fail_in_long_runs_are_stepped_back_from(tmp_path):
    def fails_late(learning_rate, seed, steps):
        for step in range(steps):
            yield np.inf if learning_rate > (0.02 if step > 500 else 0.1) else 1 / (1 + learning_rate * step)

    result = sweep_in_process(fails_late, tmp_path, bursts=64, compare_seeds=0)
    assert result.recommend().confirmed
    assert 0.005 < result.recommend().learning_rate <= 0.02
    with Ledger(tmp_path) as ledger:
        seeds = [record.burst.seed for record in ledger.records()]
        long_runs = [record for record in ledger.records() if record.burst.phase is Phase.CONFIRM]
    assert len(set(seeds)) == len(seeds)
    assert (long_runs[0].outcome, long_runs[-1].steps_run) == (Outcome.NON_FINITE, 2000)


def test_a_setting_that_the_loop_ignores_is_found_by_trying_it(tmp_path):
    def ignores_clip(settings, seed, steps):
        for step in range(steps):
            yield settings["init_scale"] / settings.batch_size + settings.learning_rate * step

    assert list(profile_of(runner_for(ignores_clip)).inert) == ["clip"]
    with pytest.raises(InputError, match="clip cannot take effect"):
        sweep_in_process(ignores_clip, tmp_path, space={"clip": [1, 10]})


def test_python_overflow_is_divergence():
    def overflows(settings, seed, steps):
        yield from (10.0 ** (100 * step) for step in range(steps))

    assert run_burst(runner_for(overflows), learning_rate=1).losses[-1] == np.inf


def stops_early(settings, seed, steps):
    yield 1.0


def yields_logs(settings, seed, steps):
    yield {"loss": 1.0}


def takes_nothing():
    yield 1.0


@pytest.mark.parametrize(
    ("loop", "message"),
    [(stops_early, "yielded 1 losses"), (yields_logs, "yielded a dict"), (takes_nothing, r"\(settings, seed, steps\)")],
)
def test_a_wrong_loop_is_refused_with_the_way_out(loop, message):
    with pytest.raises(InputError, match=message):
        profile_of(runner_for(loop))


@pytest.mark.parametrize(("fits_in_bursts", "fits_in_long_runs"), [(8, 8), (128, 32)])
def test_a_batch_size_that_runs_out_of_memory_is_ruled_out_at_any_stage(tmp_path, fits_in_bursts, fits_in_long_runs):
    def hungry(learning_rate, seed, steps, batch_size=128):
        if steps > 20 and batch_size > (fits_in_bursts if steps == 200 else fits_in_long_runs):
            raise MemoryError
        for step in range(steps):
            yield np.inf if learning_rate > 0.1 else 1 / (1 + learning_rate * step * batch_size / 64)

    result = sweep_in_process(hungry, tmp_path, bursts=64, confirm_seeds=2)
    assert (result.recommend().batch_size, result.recommend().confirmed) == (fits_in_long_runs, True)
    assert "ran out of memory" in result.check(batch_size=128).reason
    assert not any(confirmation.failures for confirmation in result.confirmations)


@pytest.mark.parametrize(
    ("message", "outcome"), [("Loss is NaN", Outcome.NON_FINITE), ("Cholesky failed", Outcome.ERROR)]
)
def test_divergence_that_raises_is_never_called_safe(tmp_path, message, outcome):
    def guarded(learning_rate, batch_size, seed, steps):
        if learning_rate > 0.01 * batch_size:
            raise ValueError(message)
        yield from (1 / (1 + learning_rate * step + 1 / batch_size) for step in range(steps))

    result = sweep_in_process(
        guarded, tmp_path, bursts=64, confirm_seeds=0, space={"learning_rate": {"low": 1e-3, "high": 5}}
    )
    assert result.outcomes[outcome] > 10
    assert not any(result.check(learning_rate=0.015 * size, batch_size=size).safe for size in (8, 32, 128))


@pytest.mark.parametrize(
    ("noise", "inert", "unseeded"), [(1e-7, ["clip"], False), (0.1, [], True)], ids=["GPU", "seed"]
)
def test_rounding_is_not_taken_for_an_ignored_seed_and_hides_no_unused_setting(noise, inert, unseeded):
    random = np.random.default_rng(0)

    def rounds(settings, seed, steps):
        for step in range(steps):
            loss = settings["init_scale"] / settings.batch_size + settings.learning_rate * step
            yield loss * (1 + noise * random.normal())

    profile = profile_of(runner_for(rounds))
    assert (list(profile.inert), any("ignores its seed" in note for note in profile.notes)) == (inert, unseeded)
