"""Where sweeps are kept, and finding the one that the user means."""

import contextlib
import json
import logging
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from sweeps import ledger
from sweeps.errors import InputError, SweepError

RUNS = Path("stability-runs")
LOG = "sweep.log"
JOB_LOG = "job.log"
LOCK = ".driver.lock"
ANSWER = "boundary.json"
TABLE = "bursts.csv"
REPORT = "report.html"
PICTURES = ("stability_map.png", "loss_curves.png", "effects.png", "calibration.png", "diagnosis.png")
# A submitted job's copy of the user's files, packed and unpacked.
CODE_ARCHIVE = "code.zip"
CODE = "code"
# Present while the folder only mirrors an MLflow run that is driven elsewhere.
COPY_MARK = ".copy"
# Written by the process that talks to MLflow, which must not write to the ledger.
MLFLOW_LINK = "mlflow.json"

Location = str | os.PathLike[str]

_log = logging.getLogger(__name__)


def slug(name: str) -> str:
    """A sweep's name as it may stand in a path, a job id or a script."""
    return re.sub(r"[^0-9A-Za-z_]+", "-", name).strip("-")[:40] or "sweep"


def new_folder(name: str, out: Location | None) -> Path:
    """Create the folder of a new sweep: `out`, or a dated one under ./stability-runs."""
    try:
        if out is not None:
            folder = Path(out).expanduser().absolute()
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        RUNS.mkdir(exist_ok=True)
        stem = f"{slug(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
        for suffix in ("", *(f"-{number}" for number in range(2, 1000))):
            try:
                (RUNS / f"{stem}{suffix}").mkdir()
                return (RUNS / f"{stem}{suffix}").absolute()
            except FileExistsError:
                continue
        raise FileExistsError(0, "too many sweeps started in one second")
    except OSError as error:
        raise InputError(f"Cannot create a folder at {out or RUNS}: {error.strerror}. Choose one with --out.") from None


def new_ledger(folder: Path) -> ledger.Ledger:
    """Create the ledger in a folder whose lock we hold. Only one that never recorded a burst is replaced."""
    path = folder / ledger.FILE_NAME
    taken = InputError(f"{folder} already holds a sweep. Choose another folder, or go on with `stability resume`.")
    if (folder / ANSWER).exists():
        raise taken
    if path.exists() and path.stat().st_size:
        with ledger.Ledger(folder) as old:
            if old.bursts_done() or (old.fact("job") and old.fact("state") != ledger.State.FAILED):
                raise taken
        if (folder / CODE_ARCHIVE).exists():
            shutil.rmtree(folder / CODE, ignore_errors=True)
        for name in (ledger.FILE_NAME, MLFLOW_LINK, CODE_ARCHIVE, COPY_MARK):
            (folder / name).unlink(missing_ok=True)
    refuse_users_files(folder, CODE_ARCHIVE, TABLE, REPORT, *PICTURES)
    return ledger.Ledger(folder, create=True)


def refuse_users_files(folder: Path, *names: str) -> None:
    """Raise if the folder has any of these names, which the sweep is about to take for itself."""
    if found := [name for name in names if (folder / name).exists()]:
        raise InputError(
            f"{folder} holds {', '.join(found)}, which the sweep would replace. Move that, or choose another folder."
        )


def refuse_newer_answer(folder: Path) -> None:
    """A damaged answer can be rebuilt from the ledger, but one that a later version wrote must stay."""
    from sweeps import result

    with contextlib.suppress(OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        if json.loads((folder / ANSWER).read_text(encoding="utf-8"))["format"] > result.FORMAT:
            result.Result.load(folder)


def find_folder(sweep: Location | None, *, failed_too: bool = False, refresh: bool = True) -> Path:
    """The folder that SWEEP names: a folder, an MLflow run id or a job id, or by default the latest sweep here.

    A sweep that is driven elsewhere is fetched from MLflow first.
    """
    from sweeps.reporting import remote

    folder = _latest(failed_too) if sweep is None else _named(os.fspath(sweep))
    if folder is None:
        return remote.fetch(str(sweep))
    if refresh and (folder / COPY_MARK).exists():
        by_id = sweep is not None and not Path(sweep).expanduser().exists()
        if by_id or not (folder / ANSWER).exists() or fact(folder, "state") != ledger.State.FINISHED:
            remote.refresh(folder)
    return folder


def local_sweeps() -> list[Path]:
    """The sweeps in ./stability-runs, latest first."""
    ledgers = RUNS.absolute().glob(f"*/{ledger.FILE_NAME}")
    started = {path.parent: fact(path.parent, "started") or path.stat().st_mtime for path in ledgers}
    return sorted(started, key=lambda folder: -started[folder])


def _latest(failed_too: bool) -> Path:
    if not (local := local_sweeps()):
        raise InputError(f"There is no sweep in ./{RUNS}. Name a sweep's folder, or run `stability sweep` first.")
    good = (f for f in local if failed_too or (f / ANSWER).exists() or fact(f, "state") != ledger.State.FAILED)
    if (folder := next(good, local[0])) != local[0]:
        _log.warning("The latest sweep, %s, failed. This is about %s.", local[0].name, folder.name)
    return folder


def _named(name: str) -> Path | None:
    for path in (Path(name).expanduser(), RUNS / name):
        if name and os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it takes any text
            return (path if path.is_dir() else path.parent).absolute()
    for folder in local_sweeps():
        if mlflow_link(folder).get("run_id") == name or name in (fact(folder, "job_ids") or []):
            return folder
    return None


def mlflow_link(folder: Path) -> dict[str, str]:
    """The sweep's `run_id`, `experiment_id` and `tracking_uri`; empty if it has no MLflow run."""
    try:
        return dict(json.loads((folder / MLFLOW_LINK).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {}


def write_whole(path: Path, text: str) -> None:
    """Replace a file so that a reader, or a crash, sees the old text or the new and never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", newline="")
        partial.replace(path)
    except OSError as error:
        raise SweepError(
            f"Cannot write {path}: {error.strerror}. The bursts are kept: free some space on the disk or check the "
            "folder's permissions, then run `stability resume`."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def fact(folder: Path, name: str) -> Any:
    """A fact from the sweep's ledger; None also if the ledger is missing or damaged."""
    try:
        with ledger.Ledger(folder) as opened:
            return opened.fact(name)
    except SweepError:
        return None
