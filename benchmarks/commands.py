"""Whole commands by the wall clock. Nothing else should run on the machine meanwhile."""

import contextlib
import json
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks import release, store
from benchmarks.store import measured
from benchmarks.workloads import WORKLOADS
from sweeps.answer.brief import COLUMNS, size_of
from sweeps.folder import slug
from sweeps.system.environment import child_environment

ROOT = Path(__file__).parent.parent
STABILITY = [sys.executable, "-m", "sweeps"]
BURSTS = 1024
# Workers, the seconds that each burst sleeps, and bursts: as fast as the driver can go, and then like many GPUs.
SIMULATIONS = ((8, 0.002, 4096), (32, 0.5, 2048))


def sweep(name: str, config: dict[str, Any], **variables: str) -> dict[str, float]:
    """Seconds for the whole command and for its bursts after warm-up, and the largest worker's memory."""

    def measure() -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "sweep.json").write_text(json.dumps(config | {"confirm_seeds": 0}))
            out, started = Path(folder) / "out", time.perf_counter()
            env = {name: value for name, value in child_environment().items() if not name.startswith("TF_NUM_")}
            command = [*STABILITY, "sweep", "sweep.json", "--out", str(out)]
            driver = subprocess.Popen(
                command, cwd=folder, env=env | variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
            )
            marks, memory, said = [], 0, ""
            for line in driver.stderr or ():  # a line for each quarter of the search
                said += line
                if line.startswith(("Searching", "Fitting")):
                    done = int(line.split()[4].split("/")[0]) if line.startswith("Searching") else config["bursts"]
                    marks.append((done, time.perf_counter() - started))
                    memory = max(memory, _worker_memory(driver.pid))
            if driver.wait():
                raise RuntimeError(f"The sweep ended with status {driver.returncode}:\n{said[-3000:]}")
            seconds = time.perf_counter() - started
            (store.FOLDER / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(out / "boundary.json", store.FOLDER / name)
        (warm, warm_at), (last, last_at) = marks[1], marks[-1]
        return {
            "seconds": seconds,
            "before the search": marks[0][1],
            "after it": seconds - last_at,
            "bursts per second": (last - warm) / (last_at - warm_at),
            "worker MiB": memory / 2**20,
        }

    return measured(name, measure)


def default_sweep(name: str, target: str, version: str) -> dict[str, float]:
    """`stability sweep TARGET` in a new folder."""

    def measure() -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            seconds, printed = _sweep_command(target, version, folder)
            answer = json.loads(next(Path(folder).glob("stability-runs/*/boundary.json")).read_bytes())
        lines, words = size_of(printed.rstrip())
        trained = {unit: answer[f"{unit}_trained"] for unit in ("steps", "examples")}
        return {"seconds": seconds, "lines": lines, "words": words} | trained

    return measured(f"command-default-{slug(name)}-{version}", measure)


def estimate(name: str, target: str) -> dict[str, float]:
    def measure() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            return json.loads(_sweep_command(target, "ours", folder, "--estimate", "--json")[1])

    return measured(f"command-estimate-{slug(name)}", measure)


def _sweep_command(target: str, version: str, folder: str, *flags: str) -> tuple[float, str]:
    env = {name: value for name, value in child_environment().items() if not name.startswith(("TF_NUM_", "OMP_"))}
    env |= {"PYTHONPATH": release.python_path(version), "COLUMNS": str(COLUMNS)}
    command, started = [*STABILITY, "sweep", target, *flags], time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode > 1:  # 1 says that nothing can be recommended
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - started, done.stdout


def _worker_memory(driver: int) -> int:
    sizes = [0]
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(psutil.Error):
            line = " ".join(process.info["cmdline"] or "")
            is_worker = line.startswith("ray::Impl") or "The workers' host" in line
            if is_worker and driver in (parent.pid for parent in process.parents()):
                sizes.append(process.memory_info().rss)
    return max(sizes)


def _config(workload: str, /, **more: Any) -> dict[str, Any]:
    return WORKLOADS[workload].job().config.as_typed() | {"jit": "auto"} | more


def digits(bursts: int = BURSTS) -> dict[str, float]:
    return sweep(f"command-digits-{bursts}", _config("digits", bursts=bursts))


def cnn(workers: int, bursts: int) -> dict[str, float]:
    """One thread for each worker, as if each had a device of its own."""
    config = _config("cnn", bursts=bursts, workers=workers, jit=WORKLOADS["cnn"].mode)
    return sweep(f"command-cnn-{bursts}-{workers}", config, TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")


def sleepers(workers: int, burst_seconds: float, bursts: int) -> dict[str, float]:
    config = _config("digits", workload=f"{ROOT / 'benchmarks' / 'sleeper.py'}:train", bursts=bursts, workers=workers)
    name = f"command-sleepers-{workers}-{burst_seconds:g}"
    return sweep(name, config, BURST_SECONDS=str(burst_seconds), SLEEPERS=str(workers))


def ray_tune(way: str) -> float:
    def measure() -> float:
        with tempfile.TemporaryDirectory(prefix="tune", dir="/tmp") as home:
            (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata services
            env = child_environment() | {
                "HOME": home,
                "RAY_AUTH_TOKEN": secrets.token_hex(16),
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
                "TUNE_GLOBAL_CHECKPOINT_S": "100000",
                "TF_NUM_INTRAOP_THREADS": "1",
                "TF_NUM_INTEROP_THREADS": "1",
            }
            return _seconds([sys.executable, "-m", "benchmarks.tune_peer", way, str(BURSTS)], env)

    return measured(f"command-tune-{way}", measure)


def answers() -> dict[str, float]:
    """Median seconds of seven turns each, on the 1,024-burst sweep."""

    def measure() -> dict[str, float]:
        digits()
        folder = str((store.FOLDER / f"command-digits-{BURSTS}").absolute())
        commands = {name: [*STABILITY, name, folder] for name in ("recommend", "check")}
        commands["scipy.stats"] = [sys.executable, "-c", "import scipy.stats"]
        turns = [{name: _seconds(command, child_environment()) for name, command in commands.items()} for _ in range(7)]
        return {name: statistics.median(turn[name] for turn in turns) for name in commands}

    return measured("command-answers", measure)


def _seconds(command: list[str], env: dict[str, str]) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - started
