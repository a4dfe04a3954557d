"""The README's example runs as printed, and the manual covers the commands."""

import re
import shlex

import keras
import numpy as np
import typer

from sweeps import cli
from tests.support import ROOT, stability

README = (ROOT / "README.md").read_text()


def block(language, containing):
    return next(text for text in re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL) if containing in text)


def test_the_example_diverges_as_written_and_trains_with_the_lines_that_the_sweep_prints(tmp_path):
    (project := tmp_path / "why NaN? 100%25").mkdir()  # the path goes into the MLflow store's URI
    (project / "train.py").write_text(source := block("python", "def build"))
    command, _, shown = block("console", "stability sweep train.py").partition("\n")
    done = stability(*shlex.split(command)[2:], cwd=project)
    assert done.returncode == 0, done.stderr
    for title in re.findall(r"^([A-Z][a-z]+(?: sure)?) ", shown, re.MULTILINE):
        assert re.search(rf"^{title} ", done.stdout, re.MULTILINE)
    assert "Yours     Not safe: learning_rate 0.3," in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert len(list(project.glob("stability-runs/*/report.html"))) == 1
    assert len(list(project.glob("stability-runs/mlflow-artifacts/*/artifacts/report.html"))) == 1
    assert (list(tmp_path.iterdir()), "Warning" in done.stderr) == ([project], False)

    def final_loss(lines):
        keras.utils.set_random_seed(0)
        exec(source, names := {})
        model, (x, y) = names["build"]()
        exec(re.sub(r"(model\.fit\(.*)\)", r"\1, epochs=30, verbose=0)", lines), {"model": model, "x": x, "y": y})
        return np.nan_to_num(model.evaluate(x, y, verbose=0), nan=np.inf)

    # The targets have variance 1, which is what a constant output scores.
    assert final_loss(done.stdout.partition("Paste")[2].split("\n\n")[1]) < 0.9 < final_loss("model.fit(x, y)")


def test_the_test_command_is_the_one_that_ci_runs():
    assert block("bash", "pytest").strip() in (ROOT / ".ci" / "run").read_text().splitlines()


def test_the_manual_has_every_command():
    manual = (ROOT / "docs" / "commands.md").read_text()
    assert [name for name in typer.main.get_command(cli.app).commands if f"stability {name} " not in manual] == []
