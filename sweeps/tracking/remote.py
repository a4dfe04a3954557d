"""Fetch sweeps from MLflow and register jobs in it, through a child process, so that this one stays light."""

import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

from sweeps.errors import InputError, SweepError
from sweeps.folder import SweepFolder
from sweeps.system.credentials import public_uri, scrub
from sweeps.tracking import store

RUN_ID = re.compile(r"[0-9a-f]{32}")
# Ours on Ray, and Slurm's.
JOB_ID = re.compile(r"stability-[\w-]+|\d+", re.ASCII)

# A sweep waits no longer than this for the check of its store.
CHECK_SECONDS = 45.0

_log = logging.getLogger(__name__)


def fetch(name: str, *, uri: str | None = None) -> SweepFolder:
    """Copy the sweep with this run id or job id into ./stability-runs."""
    uri = uri or store.tracking_uri()
    unknown = f"There is no sweep {name!r}. Give a sweep's folder, its MLflow run id or its job id"
    if not (RUN_ID.fullmatch(name) or JOB_ID.fullmatch(name)):
        raise InputError(f"{unknown}.")
    if store.is_missing(uri):
        raise InputError(f"{unknown}; for one on an MLflow server, set {store.VARIABLE}.")
    return SweepFolder(Path(_ask_store(uri, "fetch", name)))


def refresh(folder: SweepFolder) -> None:
    """Bring the copy of a sweep that is driven elsewhere up to date, or say that it may not be."""
    try:
        _ask_store(store.tracking_uri(folder), "refresh", str(folder))
    except SweepError as error:
        _log.warning("%s This is the copy that was fetched last.", error)


def take_over(folder: SweepFolder) -> None:
    """Bring a copy up to date in order to drive it. Raises if its driver elsewhere is still alive."""
    if folder.copy_mark.exists():
        _ask_store(store.tracking_uri(folder), "take_over", str(folder))


def check_store(folder: SweepFolder) -> None:
    """Before a sweep, raise if its store can never take it, and warn if it cannot now. The embedded one always can."""
    if not os.environ.get(store.VARIABLE):
        return
    try:
        _ask_store(store.tracking_uri(folder), "check", str(folder), timeout=CHECK_SECONDS)
    except InputError:
        raise
    except (SweepError, subprocess.TimeoutExpired) as error:
        why = error if isinstance(error, SweepError) else f"MLflow did not answer within {CHECK_SECONDS:g} seconds."
        _log.warning("%s The sweep goes on, and its folder will have all of it.", why)


def register(folder: SweepFolder) -> None:
    """Give a job that is about to be submitted its run, with the ledger and the code."""
    _ask_store(store.tracking_uri(folder), "register", str(folder))


def close_run(folder: SweepFolder) -> None:
    """Give the run of a job that is over the ledger's state."""
    _ask_store(store.tracking_uri(folder), "close_run", str(folder))


def _ask_store(uri: str, name: str, argument: str, *, timeout: float | None = None) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "sweeps.tracking.remote_process", name, argument],
        env=store.environment(uri),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    try:
        answer = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        last = scrub(done.stderr.strip().rpartition(os.linesep)[2])
        raise SweepError(f"MLflow at {public_uri(uri)} failed: {last}") from None
    if "error" in answer:
        raise (InputError if answer["bad_input"] else SweepError)(answer["error"])
    return str(answer["result"])
