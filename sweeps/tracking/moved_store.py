"""Follow a store that was moved or copied with its project. MLflow finds artifacts by their absolute paths."""

import contextlib
import sqlite3
from pathlib import Path

from sweeps.tracking.sqlite_insert import BUSY_SECONDS
from sweeps.tracking.store import ARTIFACTS, is_embedded, plain_path

PLACES = {
    "experiments": ("artifact_location",),
    "runs": ("artifact_uri",),
    "logged_models": ("artifact_location",),
    "model_versions": ("source", "storage_location"),
}


def follow_move(file: Path) -> None:
    """Point a SQLite store at the artifacts beside it, where it still names the folder that they came from."""
    beside = file.with_name(ARTIFACTS)
    with contextlib.closing(sqlite3.connect(file, timeout=BUSY_SECONDS)) as database, database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if "experiments" not in tables:
            return
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for (old,) in database.execute(query, (f"file:%/{ARTIFACTS}",)).fetchall():
            gone = is_embedded(file) and not (plain_path(old) or beside).exists()
            if old == beside.as_uri() or not (gone or _came_along(database, old, beside)):
                continue
            for table in tables & PLACES.keys():
                for column in PLACES[table]:
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)"
                        f" WHERE instr({column} || '/', :old || '/') = 1",
                        {"old": old, "new": beside.as_uri()},
                    )


def _came_along(database: sqlite3.Connection, old: str, beside: Path) -> bool:
    """Artifacts may lie elsewhere on purpose. Their presence here proves a move."""
    runs = database.execute("SELECT run_uuid FROM runs WHERE instr(artifact_uri, ?) = 1", (f"{old}/",)).fetchall()
    return any((beside / run_id).is_dir() for (run_id,) in runs)
