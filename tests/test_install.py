"""The built package works away from the checkout. Dependencies come from the tests' own environment."""

import re
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from sweeps.tasks import Inspect
from tests.support import ROOT, command_environment, runner_for, strict_json

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(source, environment):
    """Install into a new environment that sees our dependencies, but not the checkout."""
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    packages = next(environment.glob("lib/python*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    env = {name: value for name, value in command_environment().items() if name != "PYTHONPATH"}
    pip = [environment / "bin" / "python", "-m", "pip", "install", "--ignore-installed", "--no-deps", "--no-index"]
    run(*pip, "--no-build-isolation", source, env=env, cwd=environment)
    return packages, env


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_installed_command_sweeps_digits(tmp_path, wheel):
    packages, env = install(wheel, tmp_path / "environment")
    where = run(
        tmp_path / "environment/bin/python", "-c", "import sweeps; print(sweeps.__file__)", env=env, cwd=tmp_path
    )
    assert where.startswith(str(packages))

    (tmp_path / "short.yaml").write_text("workload: digits\nbursts: 40\nsteps: 40\nconfirm_seeds: 1\nworkers: 1\n")
    printed = strict_json(
        run(tmp_path / "environment/bin/stability", "sweep", "short.yaml", "--json", env=env, cwd=tmp_path)
    )
    assert printed["confirmed"]
    assert printed["mlflow_run_id"]
    assert list(tmp_path.glob("stability-runs/*/report.html"))


def test_the_wheel_holds_every_file_of_both_packages(wheel):
    files = [path for package in ("stability", "sweeps") for path in (ROOT / package).rglob("*") if path.is_file()]
    wanted = {str(path.relative_to(ROOT)) for path in files if "__pycache__" not in path.parts}
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this copy is not a git clone")
def test_an_install_from_git_holds_every_committed_file_and_the_command(tmp_path):
    packages, env = install(f"git+{ROOT.as_uri()}", tmp_path)
    committed = run("git", "ls-tree", "-r", "--name-only", "HEAD", "stability", "sweeps", cwd=ROOT).splitlines()
    assert committed and [name for name in committed if not (packages / name).is_file()] == []
    assert "sweep" in run(tmp_path / "bin" / "stability", "--help", env=env, cwd=tmp_path)


def test_nothing_that_we_depend_on_is_a_tensorflow_and_each_has_an_upper_bound():
    wanted = list(map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
    assert not {"tensorflow", "keras"} & {one.name for one in wanted}
    assert all("<" in {part.operator for part in one.specifier} for one in wanted)


def installed(packages, name, version, *, module, requires=()):
    (info := packages / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    (info / "METADATA").write_text("\n".join(lines))
    (info / "RECORD").write_text(f"{module}/__init__.py,,\n")
    (packages / module).mkdir()
    (packages / module / "__init__.py").touch()


@pytest.mark.parametrize(
    ("theirs", "kind", "added"),
    [
        ("tensorflow-rocm", "wheel", {"numpy<2", "protobuf<5"}),
        ("tf-nightly", "editable", {"numpy<2", "protobuf<5"}),
        (None, "editable", {"tensorflow<3,>=2.15"}),
        (None, "wheel", set()),
    ],
)
def test_pip_is_told_what_the_installed_tensorflow_needs_and_never_to_install_a_second(tmp_path, theirs, kind, added):
    """The build runs as pip runs it: with the environment's Python, and its own tools on PYTHONPATH."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    if theirs:
        packages = next(tmp_path.glob("lib/python*/site-packages"))
        installed(packages, theirs, "2.16.2", module="tensorflow", requires=["protobuf<5", "keras-nightly"])
        installed(packages, "numpy", "1.26.4", module="numpy")
    env = command_environment(PYTHONPATH=sysconfig.get_path("purelib"), PIP_BUILD_TRACKER=tmp_path)
    build = f"import hatchling.build as backend; backend.build_{kind}({str(tmp_path)!r})"
    run(tmp_path / "bin" / "python", "-c", build, env=env, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        text = wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA"))).decode()
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needed = {Requirement(line) for line in re.findall(r"^Requires-Dist: ([^;\n]*)$", text, re.MULTILINE)}
    assert needed - set(map(Requirement, declared)) == set(map(Requirement, added))


@pytest.mark.parametrize(
    ("setup", "said"),
    [
        ("sys.platform = 'win32'", "runs only on Linux. Use it in WSL 2."),
        ("sys.platform = 'darwin'", "runs only on Linux. Use it in a container"),
        ("sys.path.insert(0, '.')", "Weights & Biases"),
    ],
)
def test_where_the_command_cannot_run_it_says_so_in_one_line(tmp_path, setup, said):
    installed(tmp_path, "sweeps", "0.2.0", module="sweeps")
    code = f"import sys, stability_command\n{setup}\nstability_command.main()"
    env = command_environment(PYTHONPATH=ROOT)
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and said in done.stderr


def test_without_tensorflow_a_workload_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("raise ModuleNotFoundError(\"No module named 'keras'\")")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert "pip install tensorflow" in runner_for(f"{tmp_path}/train.py:build").run(Inspect()).failure.message
