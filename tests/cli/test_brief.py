"""The default text of a sweep is short and plain, and still says all that limits its answer."""

import csv
import math
import re
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from stability.diagnosis import Diagnosis, Finding
from sweeps import api, cli
from sweeps.answer.building import QUICK_NOTE
from sweeps.answer.paste import keras_lines
from sweeps.cli.output import print_summary
from sweeps.config import Config
from sweeps.engine.clock import Clock
from sweeps.errors import IncurableError
from sweeps.folder import Ledger, SweepFolder, new_ledger
from sweeps.report.fault_page import write_fault_report
from sweeps.tasks import Place, ScriptPlaces
from sweeps.workers.replay import replay
from tests.cli.test_messages import FLAG, FLAGS
from tests.report.samples import NAME, TOKEN, UNCLIPPED, records_of, sample
from tests.support import QUADRATIC, stored_result, sweep_in_process

STORED = ("format_5", "format_5_remedies")
ON_CPU = "node7 has a GPU that TensorFlow cannot use, or that your code hides, so its bursts run on the CPU. Mend it."
PLACE = Place(where="train.py, line 4", before="RATE = ", after="")
SCRIPT = ScriptPlaces(model_name="model", data_name="x", fit=PLACE, optimizer=PLACE, rate=PLACE, batch=PLACE)
KINDS = {
    "function": {"own_loop": False, "script": None},
    "script": {"own_loop": False, "script": SCRIPT},
    "callback": {"own_loop": False, "script": SCRIPT, "rate_callbacks": "LearningRateScheduler", "rates_read": 1200},
    "gan": {"own_loop": True, "script": SCRIPT, "loss_may_rise": True, "optimizers": 2, "rates_read": 1200},
}


def finding(code, *, curable):
    return Finding(
        code=code, message=f"{NAME} {TOKEN} {'is wrong and ' * 30}so on.", remedy="Mend it.", curable=curable
    )


@pytest.fixture
def printed(capsys, monkeypatch):
    """Gives the text on one line, after checking its size, its words and its next command."""
    monkeypatch.setenv("COLUMNS", "100")

    def printed(result, problems=()):
        monkeypatch.chdir(result.folder.parent)
        print_summary(result, problems=problems)
        text = capsys.readouterr().out
        assert sum(-(-len(line) // 100) or 1 for line in text.splitlines()) <= 20, text
        assert len(text.split()) <= 170, text
        assert not re.search(r"(?<!-)\b(bursts?|edge|slice|init_scale)\b(?!=)", text), text
        command, rest = re.search(r"\nNext +stability (\w+) (.*)\n$", text).groups()
        assert set(re.findall(FLAG, rest)) <= FLAGS[command]
        if (found := result.recommend()) and found.changed and result.profile.has_paste:
            whole = "\n".join(keras_lines(result, found)) in text
            assert whole != ("prints the code" in " ".join(text.split())), text
        return " ".join(text.split())

    return printed


def with_own(result, **settings):
    return replace(result, profile=replace(result.profile, own=result.profile.own.changed(settings), assumed=()))


def test_failures_at_low_rates_are_placed_in_plain_words(printed, monkeypatch):
    result = stored_result("format_5")
    monkeypatch.setattr(type(result.boundary), "rate_free_failures", lambda _: "with init_scale 2.3 to 4")
    assert "Even low rates may fail with initial weights times 2.3 to 4." in printed(result)


@pytest.mark.parametrize("name", STORED)
def test_the_verdict_is_that_of_check(printed, name):
    result = stored_result(name)
    rates = result.boundary.space.learning_rate
    for rate in (result.recommend().learning_rate, rates.high, 10 * rates.high):
        verdict = (own := with_own(result, learning_rate=rate)).check()
        said = "Safe" if verdict.safe else "Not safe" if verdict.measured else "Not measured"
        assert printed(own).startswith(f"Yours {said}")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("safe", [True, False])
def test_every_limit_of_the_answer_is_said_even_when_all_come_together(printed, kind, safe):
    result = stored_result("format_5")
    rate = result.recommend().learning_rate if safe else result.boundary.space.learning_rate.high
    result = with_own(result, learning_rate=rate)
    result = replace(result, profile=replace(result.profile, **KINDS[kind]))
    assert "prints the code" not in printed(result)

    (clock := Clock(Config.model_validate({"workload": "any"}))).out_of_time = True
    warnings = tuple(finding(code, curable=True) for code in ("unscaled_input", "extreme_value", "checks_incomplete"))
    result = replace(result, notes=(QUICK_NOTE, *clock.notes(3, 9)), diagnosis=Diagnosis(findings=warnings))
    text = printed(result, problems=["MLflow is down. " * 20, ON_CPU])
    assert text.startswith("Yours Safe") == safe
    for words in ("quick sweep", "cut the sweep short", "unscaled input", "GPU could not be used", "1 more above"):
        assert words in text
    assert ("after step 1,200 are not judged" in text) == ("rates_read" in KINDS[kind])
    assert ("GAN or agent learns is not judged" in text) == (kind == "gan")


def test_without_a_recommendation_it_says_why(printed, shared):
    text = printed(sample(shared, "all_diverged"), problems=["word " * 99])
    assert "Nothing can be recommended. Every trial diverged" in text
    faulty = replace(stored_result("format_5"), diagnosis=Diagnosis(findings=(finding("log_of_zero", curable=False),)))
    assert printed(faulty).startswith("Yours Not safe: the checks found a fault. Use Nothing can be recommended.")


def test_short_bursts_are_told_from_full_ones_and_replay(printed, tmp_path):
    space = UNCLIPPED | {"batch_size": 32}
    result = sweep_in_process(QUADRATIC, tmp_path, bursts=24, steps=60, short_steps=20, confirm_seeds=2, space=space)
    with SweepFolder(tmp_path).table.open() as table:
        lengths = [row["length"] for row in csv.DictReader(table) if row["phase"] != "confirm"]
    full, short = lengths.count("full"), lengths.count("short")
    assert full > 1 and short and full + short == result.bursts
    assert f"{result.bursts} trials of up to 60 steps ran" in printed(result)
    assert f"{result.bursts} bursts of 60 steps, {short} of them cut short, on" in str(result)
    record = next(one for one in records_of(result) if one.steps_run < 60 and not one.outcome.diverged)
    again = replay(tmp_path, record.burst.number)
    assert again.exact and again.replayed.outcome is record.outcome


def never_finite(settings, seed, steps):
    for _ in range(steps):
        yield 1.0, math.nan


def test_a_fault_leaves_a_report_without_secrets_which_does_not_block_its_folder(tmp_path, monkeypatch):
    with pytest.raises(IncurableError) as stopped:
        sweep_in_process(never_finite, folder := tmp_path)
    report = SweepFolder(folder).report
    assert str(stopped.value).endswith(str(report)) and "non_finite_gradient" in report.read_text()

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Ledger(folder) as ledger:
        write_fault_report(ledger, Diagnosis(findings=(finding("log_of_zero", curable=False),)))
        ledger.note(state="failed", error=str(stopped.value))
    assert "Mend it." in (page := report.read_text()) and TOKEN not in page and "<img" not in page
    with new_ledger(SweepFolder(folder)):
        assert not report.exists()


@pytest.mark.parametrize(("command", "call"), [("sweep", "run"), ("resume", "resume")])
@pytest.mark.parametrize("flags", [(), ("--remedies",)])
def test_remedies_are_asked_for_only_with_their_flag(monkeypatch, command, call, flags):
    def stop(*_, remedies, **__):
        raise typer.Exit({True: 7, None: 8}[remedies])

    monkeypatch.setattr(api, call, stop)
    assert CliRunner().invoke(cli.app, [command, "any", *flags]).exit_code == (7 if flags else 8)
