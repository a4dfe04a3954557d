"""The ledger: one SQLite file with a sweep's facts and every burst. All else can be rebuilt from it."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

import numpy as np

from stability import Observation, Outcome, Trace
from stability.observation import reconcile
from stability.outcome import Probe, failure_step
from sweeps.errors import InputError, SweepError
from sweeps.tasks import Burst, Failure, Phase, Reply

# Each format only adds facts and fields with defaults, so an older one is read as it is, until it is written to.
FORMAT, OLDEST_FORMAT = 3, 1
FILE_NAME = "ledger.sqlite"
# How long a reader or the writer waits for the other's transaction.
BUSY_SECONDS = 30.0

_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE bursts (burst INTEGER PRIMARY KEY, record TEXT NOT NULL, measures TEXT, losses BLOB, gradient_norms BLOB);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_CURVES = ("losses", "gradient_norms")


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    FINISHED = "finished"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class Record:
    """A finished burst, without its curves."""

    burst: Burst
    observation: Observation
    steps_run: int = 0
    failure_step: int | None = None
    failure_site: str | None = None  # the variable that was first found non-finite, or else the one that moved most
    clip_size: float | None = None
    clipped_share: float | None = None
    stream_position: int = 0
    seconds: float = 0.0
    worker: str = ""
    threads: int | None = None
    failure: Failure | None = None

    @property
    def outcome(self) -> Outcome:
        return self.observation.outcome

    @classmethod
    def of(cls, burst: Burst, reply: Reply) -> "Record":
        observation = Observation.of(burst.settings, reply.trace)
        record = cls(
            burst=burst,
            observation=observation if burst.rule > 1 else replace(observation, noise=None),
            stream_position=reply.stream_position,
            seconds=reply.seconds,
            worker=reply.worker,
            threads=reply.threads,
            failure=reply.failure,
        )
        if (trace := reply.trace) is None:
            return record
        # A slow burst may yet be found to have collapsed, when other bursts are known.
        ending = record.outcome if record.outcome.diverged else Outcome.COLLAPSED
        return replace(
            record,
            steps_run=len(trace.losses),
            failure_step=failure_step(trace, ending),
            failure_site=trace.non_finite_variable or trace.most_moved_variable,
            clip_size=trace.clip_size,
            clipped_share=trace.clipped_share,
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Record":
        burst, observation = Burst.from_dict(stored["burst"]), stored["observation"]
        typed: dict[str, Any] = {
            "burst": burst,
            "observation": Observation(
                **observation | {"settings": burst.settings, "outcome": Outcome(observation["outcome"])}
            ),
            "failure": Failure(**stored["failure"]) if stored["failure"] else None,
        }
        return cls(**stored | typed)


def settled(
    records: Sequence[Record], constant_loss: float | None, *, among: Sequence[Record] | None = None
) -> list[Record]:
    """Records with their final outcomes, which for some bursts depend on the sweep's other bursts."""
    peers = [record.observation for record in (among or records) if record.burst.phase is not Phase.CONFIRM]
    observations = reconcile([record.observation for record in records], among=peers, constant_loss=constant_loss)
    relabelled = (
        replace(record, observation=replace(o, error=record.failure.headline) if record.failure else o)
        for record, o in zip(records, observations, strict=True)
    )
    return [r if r.outcome.diverged else replace(r, failure_step=None, failure_site=None) for r in relabelled]


class Ledger:
    """An open ledger. Only a sweep's driver writes to it."""

    def __init__(self, folder: Path, *, create: bool = False) -> None:
        self.path = folder / FILE_NAME
        if not create and not self.path.is_file():
            raise InputError(f"{folder} is not a sweep's folder: it has no {FILE_NAME}. Check the path.")
        with self.explained():
            self._database = sqlite3.connect(self.path, timeout=BUSY_SECONDS)
            if create:
                self._database.executescript(_SCHEMA)
            (found,) = self._database.execute("PRAGMA user_version").fetchone()
        self._format = found
        if not OLDEST_FORMAT <= found <= FORMAT:
            self._database.close()
            way_out = "Upgrade stability-sweep to open it." if found > FORMAT else "It is damaged or not a ledger."
            raise InputError(f"{self.path} has format {found}, and this version reads format {FORMAT}. {way_out}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def fact(self, name: str) -> Any:
        """A stored JSON value, or None."""
        with self.explained():
            row = self._database.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
            return json.loads(row[0]) if row else None

    @property
    def rule(self) -> int:
        """The rule that labels this sweep's runs. Only the first one was not recorded."""
        return int(self.fact("rule") or 1)

    def note(self, **facts: Any) -> None:
        with self.explained(), self._database:
            if self._format < FORMAT:
                self._database.execute(f"PRAGMA user_version = {FORMAT}")
                self._format = FORMAT
            rows = [(name, json.dumps(value)) for name, value in facts.items()]
            self._database.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)

    def add(self, finished: Sequence[tuple[Record, Trace | None]]) -> None:
        """Record bursts, all or none."""
        with self.explained(), self._database:
            rows = [(record.burst.number, json.dumps(asdict(record)), *_stored(trace)) for record, trace in finished]
            self._database.executemany("INSERT INTO bursts VALUES (?, ?, ?, ?, ?)", rows)

    def records(self) -> list[Record]:
        """Every burst in order, each with the outcome that its own trace gave."""
        with self.explained():
            rows = self._database.execute("SELECT record FROM bursts ORDER BY burst").fetchall()
            return [Record.from_dict(json.loads(text)) for (text,) in rows]

    def bursts_done(self) -> int:
        """How many bursts of the budget have run; confirmations are not part of it."""
        with self.explained():
            query = "SELECT count(*) FROM bursts WHERE json_extract(record, '$.burst.phase') != ?"
            return int(self._database.execute(query, (Phase.CONFIRM.value,)).fetchone()[0])

    def verify(self) -> None:
        """Raise unless every page and every record can be read."""
        with self.explained():
            (verdict,) = self._database.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise ValueError(" ".join(verdict.split()))
        self.records()

    def version(self) -> tuple[int, str]:
        """A value that differs after any change."""
        with self.explained():
            query = "SELECT (SELECT count(*) FROM bursts), group_concat(name || value) FROM facts"
            count, facts = self._database.execute(query).fetchone()
            return count, facts

    def copy_to(self, folder: Path) -> Path:
        """Write a whole and consistent copy, also while the driver records bursts."""
        with self.explained(), contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as copy:
            self._database.backup(copy)
        return folder / FILE_NAME

    def settled_records(self) -> list[Record]:
        """Every burst in order, with its final outcome."""
        return settled(self.records(), (self.fact("config") or {}).get("constant_loss"))

    def trace(self, number: int) -> Trace | None:
        with self.explained():
            query = "SELECT measures, losses, gradient_norms FROM bursts WHERE burst = ? AND measures IS NOT NULL"
            if (row := self._database.execute(query, (number,)).fetchone()) is None:
                return None
            measures = json.loads(row[0])
            curves = {name: np.frombuffer(blob, dtype="<f8") for name, blob in zip(_CURVES, row[1:], strict=True)}
            return Trace(**measures | curves | {"probe": Probe(**measures["probe"]) if measures["probe"] else None})

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Tell a disk that fails from a ledger that is damaged."""
        try:
            yield
        except (sqlite3.DatabaseError, ValueError, KeyError, TypeError) as error:
            if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise SweepError(
                    f"Cannot use {self.path}: {error}. The disk may be full, or the folder read-only. "
                    "The bursts so far are kept: free some space, then run `stability resume`."
                ) from error
            raise InputError(f"{self.path} is damaged ({error}). Restore a copy of it, or sweep again.") from error


def _stored(trace: Trace | None) -> tuple[str | None, bytes | None, bytes | None]:
    if trace is None:
        return None, None, None
    measures = {field.name: getattr(trace, field.name) for field in fields(trace) if field.name not in _CURVES}
    measures["probe"] = asdict(trace.probe) if trace.probe else None
    return (
        json.dumps(measures),
        trace.losses.astype("<f8").tobytes(),
        trace.gradient_norms.astype("<f8").tobytes(),
    )
