"""Whole sweeps: known edges, the bundled examples, and the command on real Ray and MLflow."""

import csv
import ipaddress
import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from threadpoolctl import threadpool_info, threadpool_limits

import sweeps
from stability import Outcome
from stability.inference import EdgeFitter
from sweeps.answer.summary import summary
from sweeps.examples import diabetes, digits
from tests.support import QUADRATIC, ROOT, answer, stability, sweep_in_process

pytestmark = pytest.mark.slow


# In one process, so that no other stands idle while the sweep runs.
ON_DIGITS = pytest.mark.xdist_group("digits")
ONLY_THE_RATE = {"init_scale": 1, "clip": "off"}


def least_squares(optimizer, *, input_scale=1.0):
    """A workload, and the top eigenvalue of its loss's Hessian."""
    random = np.random.default_rng(0)
    x = random.normal(size=(64, 5)) * [1, 1, 1, 1.5, 2] * input_scale
    y = x @ random.normal(size=(5, 1)) + 0.1 * random.normal(size=(64, 1))

    def build():
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, use_bias=False)])
        model.compile(keras.optimizers.SGD(0.01, **optimizer), "mse")
        return model, (x, y)

    return build, np.linalg.eigvalsh(2 * x.T @ x / len(x))[-1]


@pytest.mark.parametrize(
    ("optimizer", "rate_times_curvature", "input_scale"),
    [
        ({}, 2, 1),
        ({"momentum": 0.9}, 2 + 2 * 0.9, 1),
        ({"momentum": 0.9, "nesterov": True}, (2 + 2 * 0.9) / (1 + 2 * 0.9), 1),
        ({}, 2, 1000),
    ],
    ids=["plain", "momentum", "Nesterov", "unscaled inputs"],
)
def test_the_edge_of_least_squares_is_within_5_percent_of_the_exact_one(
    tmp_path, optimizer, rate_times_curvature, input_scale
):
    build, curvature = least_squares(optimizer, input_scale=input_scale)
    exact = rate_times_curvature / curvature
    assert (exact < 1e-5) == (input_scale > 1)
    result = sweep_in_process(build, tmp_path, space={"batch_size": 64, **ONLY_THE_RATE}, bursts=48, confirm_seeds=0)
    verdict = result.check(learning_rate=exact / 4)
    print(f"fitted over exact: {verdict.edge_learning_rate / exact:.4f}")
    assert verdict.edge_learning_rate == pytest.approx(exact, rel=0.05)
    assert verdict.safe
    assert verdict.max_safe_learning_rate < exact


@pytest.mark.parametrize(("rates", "diverges"), [((10, 1000), True), ((1e-3, 0.05), False)])
def test_when_all_bursts_diverge_or_none_does_it_says_so_and_invents_no_edge(tmp_path, rates, diverges):
    space = {"learning_rate": dict(zip(("low", "high"), rates, strict=True)), "batch_size": 64, **ONLY_THE_RATE}
    result = sweep_in_process(least_squares({})[0], tmp_path, space=space, bursts=24, steps=50, confirm_seeds=0)
    checked = answer("check", tmp_path, "--learning-rate", rates[0] * 2, cwd=tmp_path, status=int(diverges))
    assert (checked["edge_learning_rate"], checked["safe"]) == (None, not diverges)
    assert (result.recommend() is None) == diverges
    words = " ".join(section.text for section in summary(result))
    assert f"{'Every' if diverges else 'No'} burst diverged, so no edge was found" in words


def failures_in_plain_keras(build, settings, seeds):
    """Runs of 2,000 steps that do not end below 0.9 of a constant output's loss. Nothing of ours takes part."""
    model, (x, y) = build()
    constant = np.var(y) if y.dtype.kind == "f" else np.log(10)
    config = model.optimizer.get_config() | {"learning_rate": settings.learning_rate, "global_clipnorm": settings.clip}
    model.compile(type(model.optimizer).from_config(config), model.loss, steps_per_execution=500, jit_compile=True)
    model.optimizer.build(model.trainable_variables)
    unused = [variable.numpy() for variable in model.optimizer.variables]
    failures = 0
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        model.set_weights([weight * settings.init_scale for weight in build()[0].get_weights()])
        model.optimizer.set_weights(unused)
        epochs = -(-2000 * settings.batch_size // len(x))
        rows = np.concatenate([np.random.permutation(len(x)) for _ in range(epochs)])[: 2000 * settings.batch_size]
        batches = tuple(one[rows.reshape(2000, -1)] for one in (x, y))
        model.fit(tf.data.Dataset.from_tensor_slices(batches), verbose=0, shuffle=False)
        assert model.optimizer.iterations.numpy() == 2000
        failures += not float(model.compute_loss(x, y, model(x))) < 0.9 * constant
    return failures


@ON_DIGITS
def test_the_recommendation_for_digits_holds_in_plain_keras(digits_sweep):
    recommendation = sweeps.load(digits_sweep.folder).recommend()
    failures = failures_in_plain_keras(digits.build, recommendation, range(9000, 9020))
    print(f"{recommendation.settings}: {failures} of 20 failed")
    assert failures <= 1


def test_the_recommendation_for_diabetes_holds_in_plain_keras(tmp_path):
    recommendation = sweep_in_process(ROOT / "configs" / "diabetes.yaml", tmp_path, confirm_seeds=2).recommend()
    failures = failures_in_plain_keras(diabetes.build, recommendation, range(9000, 9020))
    print(f"{recommendation.settings}: {failures} of 20 failed")
    assert failures <= 1


@ON_DIGITS
def test_the_command_sweeps_all_four_settings_on_two_workers_and_confirms(digits_sweep):
    with (digits_sweep.folder / "bursts.csv").open() as file:
        rows = list(csv.DictReader(file))
    swept = [row for row in rows if row["phase"] != "confirm"]
    assert {(row["length"], row["planned_steps"]) for row in swept} == {("short", "200"), ("full", "200")}
    assert digits_sweep.printed["steps_trained"] <= 15_000
    assert {row["phase"] for row in rows} == {"bracket", "search", "confirm"}
    assert {row["batch_size"] for row in swept} == {"8", "32", "128"}
    assert all(len({row[name] for row in swept}) > 30 for name in ("learning_rate", "init_scale", "clip"))
    assert "off" in {row["clip"] for row in swept}
    assert len({row["worker"] for row in rows}) == 2
    assert len({row["seed"] for row in rows}) == len(rows)

    printed = digits_sweep.printed
    assert (printed["confirmed"], printed["confirmed_runs"], printed["confirmed_steps"]) == (True, 2, 2000)
    assert printed["risk"] < 0.05
    assert 0.1 < printed["edge_learning_rate"] < 0.4  # brute force puts it near 0.22
    assert printed["outcomes"][Outcome.ERROR] == 0
    assert json.loads((digits_sweep.folder / "boundary.json").read_text())["format"] == 5
    assert answer("status", printed["mlflow_run_id"], cwd=digits_sweep.cwd)["bursts_done"] == len(swept)


@ON_DIGITS
def test_the_command_keeps_to_loopback_and_leaves_no_trace(digits_sweep):
    def is_local(host):
        if host in ("localhost", "None", ""):
            return True
        address = ipaddress.ip_address(host)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    hosts, listeners = ((digits_sweep.watch / name).read_text().split() for name in ("hosts.txt", "listeners.txt"))
    assert listeners
    assert [host for host in {*hosts, *listeners} if not is_local(host)] == []
    assert list((digits_sweep.watch / "home").iterdir()) == []
    assert (digits_sweep.watch / "pids.txt").read_text() == ""


@ON_DIGITS
def test_progress_goes_to_standard_error_and_the_libraries_noise_to_a_file(digits_sweep):
    shown = (digits_sweep.watch / "stderr.txt").read_text()
    assert "Searching along the edge" in shown
    assert set(re.findall(r"Confirming with long runs \d+/(\d+)", shown)) == {"2"}
    assert shown.index("Your settings got through a first trial") < shown.index("Bracketing")
    assert "Ray instance" not in shown
    assert "Ray instance" in (digits_sweep.folder / "sweep.log").read_text()


@pytest.mark.parametrize(
    ("files", "target", "message"),
    [
        ({"sweep.yaml": "workload: digits\nburst: 3\n"}, "sweep.yaml", "line 2: burst: unknown key"),
        ({}, "sweep.yaml", "Cannot read the config sweep.yaml"),
        ({}, "train.py:build", "There is no file train.py"),
        (
            {"train.py": "def build():\n    return {}['size']\n"},
            "train.py:build",
            "train.py, line 2: return {}['size']",
        ),
    ],
    ids=["wrong config", "missing config", "missing file", "exception in build"],
)
def test_bad_input_gives_one_message_and_status_2(tmp_path, files, target, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    done = stability("sweep", target, "--workers", 1, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("Error: ") - done.stderr.count("KeyError: ")) == (2, "", 1)
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_the_drivers_fits_leave_the_other_cores_to_the_workers(tmp_path, monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen, fit = set(), EdgeFitter.fit
    monkeypatch.setattr(EdgeFitter, "fit", lambda *arguments: seen.update(threads()) or fit(*arguments))
    with threadpool_limits(2, user_api="blas"):
        sweep_in_process(QUADRATIC, tmp_path, bursts=20, steps=20, confirm_seeds=0)
        assert (seen, threads()) == ({1}, {2})
