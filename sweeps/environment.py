"""The environment variables that keep libraries from calling out, or writing to the user's home folder."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

NO_CALLS_HOME = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
}
# The driver's and the helpers' matrices are small: more threads would only take cores from the workers.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def child_environment() -> dict[str, str]:
    """The environment for a process of ours, which imports this very copy of the package."""
    root = str(Path(__file__).parent.parent)
    installed = Path(root).name in ("site-packages", "dist-packages")
    path = [entry for entry in ("" if installed else root, os.environ.get("PYTHONPATH")) if entry]
    # PYTHONSAFEPATH keeps a user's `random.py` or `stability.py` in the working directory from hiding ours.
    ours = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}
    return {**os.environ, **NO_CALLS_HOME, **ours}


def use_threads(threads: int | None) -> None:
    """Set the threads of a TensorFlow that has not started yet, unless the user has."""
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(threads))
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", str(min(threads, 2)))


@contextlib.contextmanager
def keras_home() -> Iterator[None]:
    """While Keras is first imported, give it a temporary home unless the user has one; it would create it."""
    if "keras" in sys.modules or "KERAS_HOME" in os.environ or (Path.home() / ".keras").is_dir():
        yield
        return
    os.environ["KERAS_HOME"] = folder = tempfile.mkdtemp(prefix="stability-keras-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        yield
    finally:
        del os.environ["KERAS_HOME"]
