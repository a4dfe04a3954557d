"""A sweep that format 1 wrote. Every later version must open it, so its files are never regenerated."""

import contextlib
import csv
import shutil
import sqlite3
from pathlib import Path

import pytest

import sweeps
from sweeps.folder import Ledger
from sweeps.folder.ledger import FORMAT
from sweeps.tasks import Phase
from tests.faults.project import assert_budget_ran_once, records_in
from tests.support import answer

STORED = Path(__file__).parent / "format_1"
BURSTS = 48


@pytest.fixture
def project(tmp_path):
    """A copy of the project that was swept, with the sweep in `sweep/`, far from where it ran."""
    return shutil.copytree(STORED, tmp_path / "project")


def test_its_answers_hold(project):
    result = sweeps.load(project / "sweep")
    assert sum(result.outcomes.values()) == BURSTS
    # Gradient descent on this loss diverges near rate 1.
    assert result.check(learning_rate=0.02).safe
    assert not result.check(learning_rate=3).safe
    assert 0.5 < result.check().edge_learning_rate < 1.5
    assert result.recommend().learning_rate < 0.5


def test_its_ledger_holds_the_bursts_of_its_table_with_their_curves(project):
    with (project / "sweep" / "bursts.csv").open(newline="") as table:
        rows = [(int(row["burst"]), row["phase"], int(row["seed"]), int(row["steps"])) for row in csv.DictReader(table)]
    with Ledger(project / "sweep") as ledger:
        ledger.verify()
        bursts = [record.burst for record in ledger.records()]
        assert [(b.number, b.phase, b.seed, len(ledger.trace(b.number).losses)) for b in bursts] == rows
    assert sum(burst.phase is not Phase.CONFIRM for burst in bursts) == BURSTS
    state = answer("status", "sweep", cwd=project)
    assert (state["state"], state["bursts_done"]) == ("finished", BURSTS)


def test_it_can_be_extended_and_published(project):
    before = records_in(project / "sweep")
    resumed = answer("resume", "sweep", "--bursts", BURSTS + 4, "--workers", 1, cwd=project)
    assert resumed["mlflow_run_id"]
    assert records_in(project / "sweep")[: len(before)] == before
    assert_budget_ran_once(project / "sweep", BURSTS + 4)
    assert (project / "sweep" / "report.html").is_file()
    with contextlib.closing(sqlite3.connect(project / "sweep" / "ledger.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (FORMAT,)
