"""Which MLflow store a sweep uses, and the environment of a process that talks to it. Imports no MLflow."""

import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sweeps.folder import RUNS, SweepFolder
from sweeps.system.credentials import login_of, public_uri
from sweeps.system.environment import ONE_THREAD, cache_folder, child_environment

VARIABLE = "MLFLOW_TRACKING_URI"
SQLITE = "sqlite:///"
# The same with its driver named. Under the short name, MLflow would create folders with an escaped path's spelling.
ESCAPED_SQLITE = "sqlite+pysqlite:///"
# By default one call to a server that is down blocks for four minutes. We repeat calls ourselves, in a safe way.
IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def sqlite_uri(path: Path) -> str:
    """The URI of a SQLite file. SQLAlchemy ends a path at `?`, and reads `%20` as a space."""
    text = str(path.absolute())
    if "?" in text or unquote(text) != text:
        return ESCAPED_SQLITE + text.replace("%", "%25").replace("?", "%3F")
    return SQLITE + text


def sqlite_file(uri: str) -> Path | None:
    """The file that a SQLite store's URI names; None for any other store."""
    if not uri.startswith((SQLITE, ESCAPED_SQLITE)):
        return None
    return Path(unquote(uri.partition(":///")[2].partition("?")[0]))


def is_missing(uri: str) -> bool:
    """Whether this is a SQLite store whose file is not there."""
    return (file := sqlite_file(uri)) is not None and not file.is_file()


def embedded_uri() -> str:
    return sqlite_uri(RUNS / "mlflow.db")


def tracking_uri(folder: SweepFolder | None = None) -> str:
    """MLFLOW_TRACKING_URI where set, else the store that the sweep has used so far, else the embedded one."""
    if named := os.environ.get(VARIABLE):
        file = sqlite_file(named)
        return sqlite_uri(file) + "".join(named.partition("?")[1:]) if file else named
    used = link.tracking_uri if folder and (link := folder.link) else ""
    return used if used and not is_missing(used) else embedded_uri()


def is_on_this_disk(uri: str) -> bool:
    """Whether a store's or an artifact folder's URI names a file, which other machines cannot see."""
    return urlsplit(uri).scheme.partition("+")[0] in ("", "file", "sqlite")


def environment(uri: str) -> dict[str, str]:
    """The variables for a child process. A server's login leaves the URI, which MLflow prints in its errors."""
    variables = IMPATIENT | child_environment() | ONE_THREAD | {VARIABLE: uri}
    if uri.startswith("http") and (login := login_of(uri)):
        names = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
        variables |= {VARIABLE: public_uri(uri), **dict(zip(names, login, strict=True))}
    cache = cache_folder()  # for Matplotlib and fontconfig
    return {"MPLCONFIGDIR": str(cache / "matplotlib"), "XDG_CACHE_HOME": str(cache)} | variables
