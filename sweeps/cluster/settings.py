"""The environment variables that Ray's processes need from us."""

import contextlib
import os
import shutil
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sweeps.system.credentials import ray_token_file
from sweeps.system.environment import NO_CALLS_HOME

# The user's real home folder, which workers get back.
REAL_HOME = "STABILITY_HOME"
# Ray's sockets lie 60 characters below its temporary folder, and a socket's path may have 107 at most.
MAX_TEMP_PATH = 20
# The smallest store that Ray accepts; tasks and replies are too small to use it.
OBJECT_STORE_BYTES = 80 * 2**20

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# These are not secret, so they may travel in a runtime environment.
EVERYWHERE = NO_CALLS_HOME | {
    "PYTHONSAFEPATH": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_worker_niceness": "0",  # at Ray's own 15, any other busy process starves the workers
    "RAY_SCHEDULER_EVENTS": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}


@contextlib.contextmanager
def short_temp() -> Iterator[Path]:
    """A private temporary folder whose path leaves room for Ray's sockets."""
    usual = tempfile.gettempdir()
    temp = Path(tempfile.mkdtemp(prefix="sw", dir=usual if len(usual) <= MAX_TEMP_PATH else "/tmp"))
    try:
        yield temp
    finally:
        shutil.rmtree(temp, ignore_errors=True)


def quiet_home(temp: Path) -> dict[str, str]:
    """A home folder for starting Ray. Without this file in it, Ray asks three cloud metadata services where it is."""
    (temp / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(temp),
        REAL_HOME: os.environ.get(REAL_HOME) or str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),  # packages installed with `--user` lie under the real home
    }


def users_token() -> dict[str, str]:
    """Turn token authentication on if the user has a token, wherever Ray would look for it."""
    mode = {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE") or "token"}
    if os.environ.get("RAY_AUTH_TOKEN"):
        return mode
    return mode | {"RAY_AUTH_TOKEN_PATH": str(ray_token_file())} if os.access(ray_token_file(), os.R_OK) else {}
