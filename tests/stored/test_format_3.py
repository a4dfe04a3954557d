"""A sweep that commit af661bb made, with ledger 3 and `boundary.json` 2. Its files are never regenerated."""

import shutil
from pathlib import Path

import pytest

import sweeps
from sweeps.engine import driver
from sweeps.workers.replay import replay
from tests.faults.project import records_in
from tests.support import pool_in_process

STORED = Path(__file__).parent / "format_3"
# What that commit answered at rate 0.3.
RISK, LIMIT = 0.001490538372119871, 0.8368793633288891


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    return Path("sweep").resolve()


def test_it_keeps_its_answers(sweep):
    result = sweeps.load(sweep)
    verdict, chosen = result.check(learning_rate=0.3), result.recommend()
    assert (verdict.risk, verdict.max_safe_learning_rate) == pytest.approx((RISK, LIMIT), rel=1e-9)
    assert (chosen.learning_rate, chosen.confirmed) == (0.23, True)
    assert [(one.setting, one.value, one.confirmed) for one in result.remedies()] == [("learning_rate", 0.23, True)]
    assert not result.check(learning_rate=0.3, warmup_steps=50).measured


def test_its_loop_keeps_its_own_warm_up_in_a_replay_and_an_extension(sweep):
    before = records_in(sweep)
    assert all(replay(sweep, record.burst.number).exact for record in before[:3])
    driver.resume(sweep, changes={"bursts": 44}, open_pool=pool_in_process)
    after = records_in(sweep)
    assert after[: len(before)] == before
    assert {(r.burst.steps, r.burst.rule) for r in after[len(before) :] if r.burst.phase == "search"} == {(60, 2)}
