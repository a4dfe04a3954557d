"""Which MLflow store a sweep uses, and the environment of a process that talks to it. Imports no MLflow."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from sweeps import folders
from sweeps.credentials import login_of, public_uri
from sweeps.environment import ONE_THREAD, cache_folder, child_environment

VARIABLE = "MLFLOW_TRACKING_URI"
SQLITE = "sqlite:///"
# By default one call to a server that is down blocks for four minutes. We repeat calls ourselves, in a safe way.
IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def embedded_uri() -> str:
    return f"{SQLITE}{folders.RUNS.absolute() / 'mlflow.db'}"


def tracking_uri(folder: Path | None = None) -> str:
    """MLFLOW_TRACKING_URI where set, else the store that the sweep has used so far, else the embedded one."""
    if named := os.environ.get(VARIABLE):
        return f"{SQLITE}{Path(named.removeprefix(SQLITE)).absolute()}" if named.startswith(SQLITE) else named
    used = folders.mlflow_link(folder).get("tracking_uri", "") if folder else ""
    gone = used.startswith(SQLITE) and not Path(used.removeprefix(SQLITE)).is_file()
    return used if used and not gone else embedded_uri()


def is_on_this_disk(uri: str) -> bool:
    """Whether a store's or an artifact folder's URI names a file, which other machines cannot see."""
    return urlsplit(uri).scheme in ("", "file", "sqlite")


def environment(uri: str) -> dict[str, str]:
    """The variables for a child process. A server's login leaves the URI, which MLflow prints in its errors."""
    variables = IMPATIENT | child_environment() | ONE_THREAD | {VARIABLE: uri}
    if uri.startswith("http") and (login := login_of(uri)):
        names = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
        variables |= {VARIABLE: public_uri(uri), **dict(zip(names, login, strict=True))}
    cache = cache_folder()  # for Matplotlib and fontconfig
    return {"MPLCONFIGDIR": str(cache / "matplotlib"), "XDG_CACHE_HOME": str(cache)} | variables
