"""What a sweep spends when it is given no numbers, and that it stays true. The workloads are NumPy loops."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from stability import Settings
from sweeps.config.schema import with_changes
from sweeps.engine.clock import Clock
from sweeps.engine.driver import is_complete
from sweeps.engine.stages import conduct
from sweeps.folder import Ledger
from sweeps.project.job import load_job
from sweeps.project.recorded import record_job
from sweeps.tasks import SWEPT, Phase, Profile
from sweeps.workers.pool import InProcessPool
from sweeps.workers.runner import Runner
from tests.engine.test_wrong_safe import ONE_SLICE, descent, loop
from tests.support import sweep_in_process

pytestmark = pytest.mark.slow


def too_fast(seed, steps, learning_rate=1.4, batch_size=32, init_scale=1.0, clip=None):
    yield from (1 + 1e-3 * min(learning_rate * init_scale * batch_size / 32 / (clip or 1), 9)) * descent(
        learning_rate, batch_size, init_scale, clip, seed, steps
    )


def runs_of(folder, *phases):
    with Ledger(folder) as ledger:
        return ledger.records(*phases)


def test_a_default_sweep_tells_its_verdict_first_and_confirms_its_advice_in_under_15000_steps(tmp_path):
    trained, told, job = [], [], load_job(too_fast)
    run = (runner := Runner(job)).run
    runner.run = lambda *args, **options: trained.append(reply := run(*args, **options)) or reply

    def watch(tick):
        if tick.news:
            told.append((tick.news, sum(len(one.trace.losses) if one.trace else one.checked.steps for one in trained)))

    with Ledger(tmp_path, create=True) as ledger:
        record_job(ledger, job)
        result = conduct(job.config, ledger, InProcessPool(runner), Clock(job.config, watch))
        ledger.note(state="finished")
        assert is_complete(ledger, job.config) and not is_complete(ledger, with_changes(job.config, {"bursts": 256}))
    ((news, steps),) = told
    assert "diverged" in news and "blew up at step 2" in news and steps <= 500
    assert result.steps_trained <= 15_000 and result.recommend().confirmation.runs == 2
    assert result.check().edge.rate == pytest.approx(1, rel=0.15)
    assert [one.setting for one in result.remedies() if one.confirmed] == ["learning_rate"]
    searched = [one.burst for one in runs_of(tmp_path, Phase.SEARCH)]
    assert {(one.patience, one.settings.batch_size) for one in searched} == set(
        itertools.product((70, 0), (8, 32, 128))
    )


def test_spikes_that_heal_slowly_neither_lower_the_edge_nor_break_the_budget(tmp_path):
    def spike(settings, step, _):
        return 0.05 + 500 * 0.95**step if step > 1 and 0.2 < settings.learning_rate < 0.85 else None

    result = sweep_in_process(loop(spike, rate=0.4), tmp_path, space=ONE_SLICE, precision=1.001)
    assert result.check().edge.rate == pytest.approx(1, rel=0.15)
    assert 13_000 < result.steps_trained <= 15_000


def test_short_bursts_wait_for_the_workloads_own_warm_up(tmp_path):
    late = loop(lambda settings, step, _: math.nan if step >= 100 and settings.learning_rate > 0.1 else None, rate=0.01)
    job = load_job(late, {"space": ONE_SLICE, "confirm_seeds": 0})
    with (runner := Runner(job)).program() as program:
        profile = replace(program.inspect(1), own_warmup=5000)
        program.inspect = lambda _: profile
    with Ledger(tmp_path, create=True) as ledger:
        record_job(ledger, job)
        conduct(job.config, ledger, InProcessPool(runner))
    short = [one for one in runs_of(tmp_path, *SWEPT) if one.burst.patience and one.burst.settings.learning_rate > 0.1]
    assert short and all(one.outcome.diverged for one in short)


def test_failures_that_short_bursts_miss_are_found_by_full_ones(tmp_path):
    late = loop(lambda settings, step, _: math.nan if step > 120 and settings.learning_rate > 0.1 else None, rate=0.3)
    result = sweep_in_process(late, tmp_path, space=ONE_SLICE, confirm_seeds=0)
    verdict = result.check()
    assert not verdict.safe and verdict.edge.rate == pytest.approx(0.1, rel=0.2)
    assert 0.03 < verdict.max_safe_learning_rate < 0.1


def test_a_batch_size_that_fails_late_at_any_rate_is_not_safe(tmp_path):
    late = loop(lambda settings, step, _: math.nan if step > 120 and settings.batch_size == 8 else None)
    result = sweep_in_process(late, tmp_path, space={"init_scale": 1, "clip": "off"}, confirm_seeds=0)
    assert result.check().safe and result.check(batch_size=8).max_safe_learning_rate is None


def test_a_sweep_ends_once_the_edge_is_as_sure_as_was_asked(tmp_path):
    rough, fine = (
        sweep_in_process(loop(), tmp_path / str(factor), space=ONE_SLICE, confirm_seeds=0, precision=factor)
        for factor in (1.2, 1.001)
    )
    assert rough.steps_trained < 0.7 * fine.steps_trained and rough.check().safe


def test_numbers_that_were_asked_for_are_kept_to(tmp_path):
    sweep_in_process(loop(), tmp_path, space=ONE_SLICE, bursts=20, confirm_seeds=3, compare_seeds=0)
    assert [(one.burst.steps, one.burst.patience) for one in runs_of(tmp_path, *SWEPT)] == [(200, 0)] * 20
    assert [one.burst.steps for one in runs_of(tmp_path, Phase.CONFIRM)] == [2000] * 3
    by_steps = load_job(loop(), {"steps": 50}).config
    assert (by_steps.bursts, by_steps.short_steps) == (128, 0)


def test_a_short_training_is_compared_and_confirmed_by_the_same_runs_of_its_own_length(tmp_path):
    job = load_job(too_fast, {"space": ONE_SLICE, "bursts": 24})
    with (runner := Runner(job)).program() as program:
        profile = replace(program.inspect(1), run_steps=360)
        program.inspect = lambda _: profile
    with Ledger(tmp_path, create=True) as ledger:
        record_job(ledger, job)
        advice = conduct(job.config, ledger, InProcessPool(runner)).recommend()
    compared, confirming = (runs_of(tmp_path, phase) for phase in (Phase.COMPARE, Phase.CONFIRM))
    assert {one.burst.steps for one in (*compared, *confirming)} == {360}
    assert sum(one.steps_run for one in (*compared, *confirming)) <= 4000
    assert len({one.burst.settings for one in compared}) > 1 and 0 < len(confirming) < advice.confirmation.runs == 5


def test_a_long_run_trains_on_no_more_rows_than_the_users_own_run():
    own = Settings(learning_rate=0.1, batch_size=32)
    profile = Profile(own=own, mode="graph", run_steps=1000)
    assert [profile.long_steps(replace(own, batch_size=size), 200) for size in (8, 32, 64, 512)] == [
        2000,
        1000,
        500,
        200,
    ]


def test_safe_settings_that_learn_nothing_in_their_long_runs_are_still_replaced(tmp_path):
    result = sweep_in_process(loop(rate=1e-6), tmp_path, space=ONE_SLICE)
    advice = result.recommend()
    assert result.check().too_slow and advice.confirmed and np.log10(advice.learning_rate) > -4
