"""A sweep that commit 5a5f3ab made, with ledger 4 and `boundary.json` 3. Its files are never regenerated."""

import shutil
from pathlib import Path

import pytest

import sweeps
from sweeps.engine import driver
from sweeps.workers.replay import replay
from tests.faults.project import records_in
from tests.support import pool_in_process

STORED = Path(__file__).parent / "format_4"
# What that commit answered at rate 0.3.
RISK, LIMIT = 0.002068371556576433, 0.7176622517195221


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    return Path("sweep").resolve()


def test_it_keeps_its_answers_and_claims_no_count_of_steps(sweep):
    result = sweeps.load(sweep)
    verdict, chosen = result.check(learning_rate=0.3), result.recommend()
    assert (verdict.risk, verdict.max_safe_learning_rate) == pytest.approx((RISK, LIMIT), rel=1e-9)
    assert (chosen.learning_rate, chosen.confirmed, result.drift.runs, result.steps_trained) == (0.2, True, 4, None)


def test_its_bursts_do_not_end_early_in_a_replay_or_an_extension(sweep):
    before = records_in(sweep)
    assert before[0].outcome == "exploded" and replay(sweep, 0).exact
    result = driver.resume(sweep, changes={"bursts": 48}, open_pool=pool_in_process)
    after = records_in(sweep)
    assert after[: len(before)] == before and result.drift.runs == 4
    assert {(r.steps_run, r.burst.rule) for r in after[len(before) :] if r.burst.phase == "search"} == {(60, 3)}
