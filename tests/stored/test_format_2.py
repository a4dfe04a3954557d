"""A sweep that release a62a183 made, with the model that it logged. Its files are never regenerated.

Today's rules would label some of its bursts otherwise, and would keep the user's rate of 0.002.
"""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sweeps
from stability import Outcome
from sweeps.workers.replay import replay
from tests.faults.project import records_in
from tests.report.samples import records_of
from tests.support import answer, command_environment, sweep_in_process

STORED = Path(__file__).parent / "format_2"
RECOMMENDED = {"learning_rate": 0.031, "batch_size": 32, "init_scale": 1.0, "clip": None, "confirmed": True}
# What the release answered at rate 0.1.
RISK, LIMIT = 0.0013926828911634938, 0.8307026495607622
PREDICT = """
import sys, mlflow.pyfunc, pandas
{first}
rates = pandas.DataFrame({{"learning_rate": [0.1, 3.0]}})
print(mlflow.pyfunc.load_model("model").predict(rates).to_json(orient="records", double_precision=15))
"""


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(STORED, tmp_path / "project")


def labels(folder):
    with (folder / "bursts.csv").open(newline="") as table:
        return [row["outcome"] for row in csv.DictReader(table)]


def test_it_keeps_its_labels_and_its_recommendation(project):
    result = sweeps.load(project / "sweep")
    assert [record.outcome for record in records_of(result)] == labels(STORED / "sweep")
    assert {name: getattr(result.recommend(), name) for name in RECOMMENDED} == RECOMMENDED
    assert result.check(learning_rate=0.1).risk == pytest.approx(RISK, rel=1e-9)
    assert result.drift.runs == 4 and "An earlier release made this sweep" in str(result)

    today = sweep_in_process(project / "sweep.yaml", project / "today")
    assert today.recommend().changed == ()
    assert today.check().edge_learning_rate < 0.6 < result.check().edge_learning_rate


def test_it_is_rebuilt_extended_and_replayed_under_its_own_rule(project):
    (project / "sweep" / "boundary.json").write_text("damaged")
    rebuilt = answer("resume", "sweep", cwd=project)
    assert {name: rebuilt[name] for name in RECOMMENDED} == RECOMMENDED
    assert labels(project / "sweep") == labels(STORED / "sweep")

    before = records_in(project / "sweep")
    answer("resume", "sweep", "--bursts", 56, cwd=project)
    after = records_in(project / "sweep")
    assert after[: len(before)] == before and len(after) >= len(before) + 8
    assert {record.burst.rule for record in after} == {1}


def test_its_bursts_replay(project, monkeypatch):
    monkeypatch.chdir(project)
    risen = max(
        (record for record in records_of(sweeps.load("sweep")) if record.outcome is Outcome.STABLE),
        key=lambda record: record.observation.final_loss,
    )
    again = replay(project / "sweep", risen.burst.number)
    assert (again.exact, again.replayed.outcome) == (True, Outcome.STABLE)
    assert risen.observation.final_loss > 2 * risen.observation.start_loss


@pytest.mark.parametrize("first", ["", "import stability"], ids=["with its own code", "with today's"])
def test_the_model_that_it_logged_still_answers(tmp_path, first):
    shutil.unpack_archive(STORED / "model.zip", tmp_path / "model")
    command = [sys.executable, "-c", PREDICT.format(first=first)]
    low, high = json.loads(subprocess.check_output(command, cwd=tmp_path, env=command_environment()))
    assert (low["safe"], high["safe"]) == (True, False)
    assert (low["risk"], low["max_safe_learning_rate"]) == pytest.approx((RISK, LIMIT), rel=1e-9)
