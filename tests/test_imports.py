"""Each heavy library is imported by one package, the numerical core by none of them, and released names stay."""

import ast
import dataclasses
import pkgutil
import sys

import pytest

from tests.support import ROOT

SOURCES = sorted(
    path.relative_to(ROOT) for package in ("stability", "sweeps") for path in (ROOT / package).rglob("*.py")
)
HOMES = {
    "tensorflow": ("sweeps/training", "sweeps/examples"),
    "keras": ("sweeps/training", "sweeps/examples"),
    "ray": ("sweeps/cluster",),
    "mlflow": ("sweeps/tracking",),
    "matplotlib": ("sweeps/report",),
}


def imported(path):
    nodes = list(ast.walk(ast.parse((ROOT / path).read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def test_the_core_imports_only_numpy_and_scipy():
    found = set().union(*(imported(path) for path in SOURCES if path.parts[0] == "stability"))
    assert found - sys.stdlib_module_names == {"numpy", "scipy", "stability"}


@pytest.mark.parametrize("library", HOMES)
def test_a_heavy_library_is_imported_only_in_its_own_package(library):
    users = [path for path in SOURCES if library in imported(path)]
    assert users
    assert [path for path in users if not any(path.is_relative_to(home) for home in HOMES[library])] == []


# Programs, queued jobs and logged MLflow models of release a62a183 import these.
RELEASED = {
    "sweeps": "IncurableError InputError Result SweepError apply load resume run",
    "stability": "Axis Boundary Observation Outcome Recommendation Settings Space Trace Verdict label",
    "sweeps.sampler": "EdgeSampler SobolSampler attributes finished_trial suggest_settings trial_value",
    "sweeps.cli": "main",
    "sweeps.job_driver": "main",
    "sweeps.cluster.node": "main",
    "stability.boundary": "DEFAULT_RISK Boundary Verdict",
    "stability.drift": "Drift",
    "stability.longer_runs": "with_longer_runs",
    "stability.recommendation": "Confirmation Recommendation recommend",
    "stability.space": "SETTING_NAMES Axis ClipMode Settings Space round_down show",
    **{
        f"sweeps.examples.{name}": "build"
        for name in ("deeplab", "diabetes", "digits", "mobilenet", "saliency", "ssd", "yolo")
    },
}
RELEASED_FIELDS = {
    "stability:Axis": "points continuous off",
    "stability:Boundary": "posterior bursts diverged highest_survivor progress calibration exclusions measured",
    "stability:Observation": "settings outcome final_loss start_loss constant_loss moved steps",
    "stability:Recommendation": "settings risk risk_upper_bound max_safe_learning_rate confirmation",
    "stability:Settings": "learning_rate batch_size init_scale clip",
    "stability:Space": "learning_rate batch_size init_scale clip",
    "stability:Trace": "losses gradient_norms probe moved non_finite_variable most_moved_variable "
    "skipped_steps loss_scale clip_size clipped_share",
    "stability:Verdict": "settings safe reason risk risk_upper_bound edge max_safe_learning_rate too_slow",
    "sweeps:Result": "folder name steps profile boundary outcomes confirmations diagnosis failure_pattern notes drift",
}


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_are_still_there(module):
    found = pkgutil.resolve_name(module)
    assert [name for name in RELEASED[module].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize("name", RELEASED_FIELDS)
def test_public_dataclasses_keep_their_fields(name):
    assert {field.name for field in dataclasses.fields(pkgutil.resolve_name(name))} >= set(
        RELEASED_FIELDS[name].split()
    )


def test_keras_knows_the_scaled_schedule_by_its_released_name():
    import keras

    from sweeps.training.schedule import ScaledSchedule

    assert keras.saving.get_registered_object("stability_sweep>ScaledSchedule") is ScaledSchedule


def test_the_source_keeps_its_shape():
    loose = [path for path in SOURCES if path.parent.as_posix() == "sweeps"]
    assert len(loose) <= 8
    assert sum("init_scale" in (ROOT / path).read_text() for path in SOURCES) <= 12
