"""Longer runs at the edge show how far it drifts."""

import contextlib
import math
from dataclasses import replace

import pytest

from stability.drift import Drift, LongRun
from sweeps.answer.summary import describe_recommendation
from sweeps.engine import driver
from sweeps.errors import InputError
from sweeps.folder import SweepFolder
from sweeps.jobs.submitting import Order
from sweeps.report.page import write_report
from sweeps.report.result import Result
from sweeps.workers.pool import InProcessPool
from sweeps.workers.runner import Runner
from tests.support import sweep_in_process

LOOP = """
import math, os, random

def train(settings, seed, steps):
    if steps > 20 and os.environ.get("MELT"):
        raise RuntimeError("the disk melted")
    edge = 0.1 * (steps / 20) ** {power} * random.Random(seed).lognormvariate(0, 0.05)
    for step in range(steps):
        yield math.inf if settings.learning_rate > edge else 1 / (1 + step * settings.learning_rate * 100)
"""
ONLY_THE_RATE = {"batch_size": 32, "init_scale": 1, "clip": "off"}


def swept(tmp_path, factor, *, top=1, **config):
    (tmp_path / "loop.py").write_text(LOOP.format(power=math.log10(factor)))
    space = ONLY_THE_RATE | {"learning_rate": {"low": 1e-3, "high": top}}
    config = {"space": space, "bursts": 32, "steps": 20, "confirm_seeds": 0} | config
    return sweep_in_process(f"{tmp_path / 'loop.py'}:train", tmp_path / "out", **config)


@pytest.mark.parametrize("factor", [0.03, 0.3, 1.0])
def test_the_drift_is_measured_kept_and_told(tmp_path, factor):
    swept(tmp_path, factor, drift_runs=12)
    result = Result.load(tmp_path / "out")
    drift = result.drift
    assert (drift.runs, drift.steps) == (12, 200)
    assert drift.low < factor < drift.high < (1.6 if factor > 0.1 else 4) * drift.low
    assert f"Over 200 steps the edge lies at {drift.factor:.2g} times" in str(result)
    assert sum(result.outcomes.values()) == result.boundary.bursts == 32
    between = result.check(learning_rate=0.05)
    assert between.safe == (factor == 1)
    assert ("Runs of 200 steps failed" in between.reason) == (factor < 1)
    assert result.check(learning_rate=0.04 * factor).safe
    assert result.recommend().learning_rate < 0.1 * factor
    assert (result.recommend(learning_rate=0.05) is None) == (factor < 1)
    if factor == 0.3:
        (why,) = describe_recommendation(result, None, pinned={"learning_rate": 0.05})
        assert "safe for a burst, but longer runs failed" in why.text
        write_report(SweepFolder(result.folder))
        assert "Over 200 steps the edge lies at" in (result.folder / "report.html").read_text()


def test_nothing_is_recommended_from_the_rate_of_one_stray_long_failure_up(tmp_path):
    result = swept(tmp_path, 1.0)
    stray = replace(result.reference, learning_rate=0.8 * result.recommend().learning_rate)
    runs = [LongRun(learning_rate=rate, failed=rate > 0.1) for rate in (0.06, 0.07, 0.08, 0.09, 0.11, 0.12) * 2]
    runs.append(LongRun(learning_rate=stray.learning_rate, failed=True))
    result = replace(result, drift=Drift.fit(result.boundary, result.reference, runs, steps=200))
    assert result.drift.factor > 0.6
    assert result.recommend().learning_rate < stray.learning_rate
    assert "A run of 200 steps failed" in result.check(learning_rate=stray.learning_rate).reason


def test_if_every_long_run_fails_no_factor_is_claimed_and_nothing_is_recommended(tmp_path):
    result = swept(tmp_path, 1e-9, drift_runs=8)
    assert (result.drift.failures, result.drift.factor, result.recommend()) == (8, None, None)
    assert "All 8 runs of 200 steps failed" in result.check(learning_rate=1e-3).reason
    assert "Every run of 200 steps failed" in " ".join(str(result).split())


def test_without_an_edge_no_drift_is_invented(tmp_path):
    result = swept(tmp_path, 1.0, top=0.01, drift_runs=4)
    assert result.drift is None
    assert "The drift with longer runs was not measured: no edge was found at your settings." in result.notes


def test_a_finished_sweep_gets_its_drift_later_and_runs_nothing_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(driver.Publisher, "start", lambda self: None)
    monkeypatch.setattr(driver.Publisher, "finish", lambda self: [])
    assert swept(tmp_path, 0.5).drift is None
    ran = []

    class Counting(InProcessPool):
        def submit(self, tasks):
            ran.extend(tasks)
            super().submit(tasks)

    def resumed(runs):
        return driver.resume(
            tmp_path / "out",
            changes={"drift_runs": runs},
            open_pool=lambda job, _: contextlib.nullcontext(Counting(Runner(job))),
        )

    with monkeypatch.context() as broken:
        broken.setenv("MELT", "1")
        for runs in (6, None):
            result = resumed(runs)
            assert result.drift is None
            assert any(note.startswith("4 of the runs") and "the disk melted" in note for note in result.notes)
    assert Order.resuming(SweepFolder(tmp_path / "out"), {"drift_runs": 6}).job.config.drift_runs == 6
    assert [resumed(runs).drift.runs for runs in (6, 10, None)] == [6, 10, 10]
    with pytest.raises(InputError, match="is finished"):
        Order.resuming(SweepFolder(tmp_path / "out"), {"drift_runs": 10})
    assert len({task.seed for task in ran}) == len(ran) == 4 + 10
