"""Where sweeps are kept, and finding the one that the user means."""

import json
import os
import re
import time
from pathlib import Path

from sweeps import ledger
from sweeps.errors import InputError

RUNS = Path("stability-runs")
LOG = "sweep.log"
# Written by the process that talks to MLflow, which must not write to the ledger.
MLFLOW_LINK = "mlflow.json"

Location = str | os.PathLike[str]


def new_folder(name: str, out: Location | None) -> Path:
    """Create the folder of a new sweep: `out`, or a dated one under ./stability-runs."""
    try:
        if out is not None:
            folder = Path(out).expanduser().absolute()
            if (folder / ledger.FILE_NAME).exists():
                raise InputError(
                    f"{out} already holds a sweep. Choose another folder, or go on with `stability resume`."
                )
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        RUNS.mkdir(exist_ok=True)
        stem = f"{re.sub(r'[^0-9A-Za-z_]+', '-', name).strip('-')[:40] or 'sweep'}-{time.strftime('%Y%m%d-%H%M%S')}"
        for suffix in ("", *(f"-{number}" for number in range(2, 1000))):
            try:
                (RUNS / f"{stem}{suffix}").mkdir()
                return (RUNS / f"{stem}{suffix}").absolute()
            except FileExistsError:
                continue
        raise FileExistsError(0, "too many sweeps started in one second")
    except OSError as error:
        raise InputError(f"Cannot create a folder at {out or RUNS}: {error.strerror}. Choose one with --out.") from None


def find_folder(sweep: Location | None) -> Path:
    """The folder that SWEEP names: a folder or an MLflow run id, or by default the latest sweep here."""
    local = [path.parent for path in RUNS.glob(f"*/{ledger.FILE_NAME}")]
    if sweep is None:
        if not local:
            raise InputError(f"There is no sweep in ./{RUNS}. Name a sweep's folder, or run `stability sweep` first.")
        return max(local, key=_started).absolute()
    for path in (Path(sweep).expanduser(), RUNS / sweep):
        if os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it takes any text
            return (path if path.is_dir() else path.parent).absolute()
    for folder in local:
        if mlflow_link(folder).get("run_id") == str(sweep):
            return folder.absolute()
    raise InputError(f"There is no sweep {os.fspath(sweep)!r}. Give a sweep's folder, its MLflow run id or its job id.")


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
    finally:
        partial.unlink(missing_ok=True)


def _started(folder: Path) -> float:
    try:
        with ledger.Ledger(folder) as opened:
            return float(opened.fact("started") or 0)
    except InputError:
        return (folder / ledger.FILE_NAME).stat().st_mtime
