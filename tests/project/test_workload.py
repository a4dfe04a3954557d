"""The user's code is loaded as it lies."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from sweeps.errors import InputError
from sweeps.project import workload
from sweeps.project.job import load_job
from tests.support import WORKLOADS, command_environment, profile_of, run_burst, runner_for

# As a notebook's cells would: a function in `__main__`, with no file behind it, that uses globals.
NOTEBOOK = """
import json, numpy as np
from tensorflow import keras
import sweeps
from parts import network

WIDTH = 8

def build():
    data = np.load("data/table.npz")
    model = network(WIDTH)
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model, (data["x"], data["y"])

space = {"batch_size": 32, "clip": None, "init_scale": 1}
result = sweeps.run(build, bursts=32, steps=30, confirm_seeds=1, workers=1, space=space)
print(json.dumps([result.recommend().confirmed, result.check().safe, result.check(learning_rate=30).safe]))
"""
PARTS = """
import keras

def network(width):
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(width), keras.layers.Dense(1)])
"""


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_notebooks_build_with_a_sibling_import_and_a_relative_path_works_on_ray_workers(tmp_path):
    (tmp_path / "data").mkdir()
    x = np.random.default_rng(0).normal(size=(128, 3))
    np.savez(tmp_path / "data" / "table.npz", x=x, y=x.sum(axis=1))
    (tmp_path / "parts.py").write_text(PARTS)
    env = command_environment(PYTHONSAFEPATH="")
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [True, True, False]


@pytest.mark.parametrize("data_in", ["project/my_code", "elsewhere"])
def test_a_file_finds_its_siblings_its_package_and_data_beside_it_or_in_the_working_folder(
    tmp_path, monkeypatch, data_in
):
    code = tmp_path / "project" / "my_code"
    code.mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / data_in / "scale.txt").write_text("3")
    (code / "__init__.py").touch()
    (code / "loop_parts.py").write_text((WORKLOADS / "quadratic.py").read_text())
    (code / "fit.py").write_text(
        textwrap.dedent("""
        import loop_parts
        from . import loop_parts as again

        SCALE = float(open("scale.txt").read())

        def train(settings, seed, steps):
            assert SCALE == float(open("scale.txt").read())
            yield from again.train(settings, seed, steps)
        """)
    )
    monkeypatch.chdir(tmp_path / "elsewhere")
    for name in ("my_code", "my_code.loop_parts", "my_code.fit", "loop_parts"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert profile_of(runner_for("../project/my_code/fit.py:train")).inert == {}


def test_a_loop_that_opens_a_file_beside_it_finds_it_from_another_folder(tmp_path):
    (tmp_path / "scale.txt").write_text("3")
    loop = "def train(learning_rate, seed, steps):\n"
    loop += "    yield from [learning_rate * float(open('scale.txt').read())] * steps\n"
    (tmp_path / "opens.py").write_text(loop)
    assert run_burst(runner_for(f"{tmp_path}/opens.py:train"), learning_rate=2).losses[0] == 6


def test_a_module_in_the_working_folder_is_found(tmp_path, monkeypatch):
    (tmp_path / "my_experiment.py").write_text("def build():\n    return 7\n")
    monkeypatch.chdir(tmp_path)
    assert load_job("my_experiment:build").workload.load()() == 7


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "from tests.workloads import forms\nmodel, data = forms.sequential()\n"
            "try:\n    model.fit(*data, epochs=10**9)\nexcept Exception:\n    pass\n",
            r"trains when it is imported: it calls `fit` .* `if __name__",
        ),
        ("import sweeps\nsweeps.run('digits')\n", "calls `sweeps.run` at its top level"),
        (
            "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('x')\nparser.parse_args()\n",
            "reads the command line",
        ),
        ("import not_installed\n", "ModuleNotFoundError.*\n.*script.py, line 1"),
        ("def make():\n    pass\n", "no function `build`.*: make"),
        ("def build(:\n", "SyntaxError.*line 1"),
    ],
    ids=["fit", "sweep", "argparse", "import", "name", "syntax"],
)
def test_a_script_that_cannot_be_imported_gets_a_message(tmp_path, script, message):
    (tmp_path / "script.py").write_text(script)
    with pytest.raises(InputError, match=message):
        load_job(f"{tmp_path}/script.py:build").workload.load()


def test_a_hand_written_loop_at_the_top_level_is_no_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "IMPORT_LIMIT_SECONDS", 0.2)
    (tmp_path / "script.py").write_text("while True:\n    pass\n")
    with pytest.raises(InputError, match="trains when it is imported: it was still running"):
        load_job(f"{tmp_path}/script.py:build").workload.load()
