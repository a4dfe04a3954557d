"""A sweep from start to end: preflight, bracket, search, fit, compare, confirm, publish."""

import contextlib
import errno
import logging
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from sweeps import driver, folders, horizon, long_runs, stages, stored
from sweeps.cluster import RayPool
from sweeps.config import Config, Job
from sweeps.config.schema import with_changes
from sweeps.errors import InputError, Interrupted, SweepError
from sweeps.ledger import Ledger, State
from sweeps.pool import LazyPool, Pool
from sweeps.reporting import Publisher
from sweeps.result import Result
from sweeps.session import OutOfTime, Session, Tick, Watcher
from sweeps.stored import record_job, stored_job
from sweeps.table import write_table

__all__ = ["conduct", "confirm", "record_job", "resume", "start", "stored_job"]

OpenPool = Callable[[Job, Path], contextlib.AbstractContextManager[Pool]]
# A job may start while `submit`, or its own run before a requeue, still holds the folder.
JOB_LOCK_SECONDS = 120.0

_log = logging.getLogger(__name__)


def conduct(session: Session, name: str, folder: Path) -> Result:
    """Run whatever the session's ledger still lacks, as far as its time allows, and write the answer."""
    from sweeps.search import search  # Optuna is imported while the workers start

    # The fits' matrices are small: more threads would only take cores from the workers.
    with threadpool_limits(1, user_api="blas"):
        with session.needing_time():
            profile, diagnosis = stages.preflight(session)
        try:
            space = stages.find_space(session, profile, diagnosis)
            search(session, space, profile)
        except OutOfTime:
            with session.cut_short():
                space = stages.find_space(session, profile, diagnosis)
        result = stages.fit(session, space, profile, diagnosis, name=name, folder=folder)
        with contextlib.suppress(OutOfTime):
            result = long_runs.try_out(session, result)
            horizon.run_longer(session, result)
        return _conclude(session, result)


def _conclude(session: Session, result: Result) -> Result:
    result = stages.annotate(session, result)
    result = horizon.with_drift(session, replace(result, notes=(*result.notes, *session.time_notes())))
    write_table(result.folder, session.ledger.settled_records())
    result.save()
    return result


def start(
    job: Job,
    *,
    out: folders.Location | None = None,
    watcher: Watcher | None = None,
    open_pool: OpenPool = RayPool,
) -> Result:
    """Run a new sweep in a new folder."""
    folder = folders.new_folder(job.name, out)
    with driver.locked(folder), folders.new_ledger(folder) as ledger:
        record_job(ledger, job)
        with _driving(ledger, job, open_pool(job, folder), watcher) as session:
            return conduct(session, job.name, folder)


def resume(
    folder: Path,
    *,
    changes: Mapping[str, Any] | None = None,
    watcher: Watcher | None = None,
    open_pool: OpenPool = RayPool,
    in_job: bool = False,
    must_publish: bool = False,
) -> Result:
    """Carry a sweep on from its ledger. A finished one is only published again, unless `changes` extend it."""
    wait_seconds = JOB_LOCK_SECONDS if in_job else driver.LOCK_SECONDS
    with reopened(folder, wait_seconds=wait_seconds) as ledger:
        job = changed_job(ledger, changes or {})
        if (changes or {}).get("drift_runs"):
            horizon.try_again(ledger)
        complete = is_complete(ledger, job.config)
        if not complete:
            stored.refuse_changes(ledger)
            stored.refuse_missing(ledger)
        ledger.note(config=job.config.as_typed())
        pool = LazyPool(lambda: _checked_pool(ledger, job, open_pool)) if complete else open_pool(job, folder)
        with _driving(ledger, job, pool, watcher, in_job=in_job, must_publish=must_publish) as session:
            result = (_saved(session, folder) if complete else None) or conduct(session, job.name, folder)
        stored.refuse_changes(ledger)  # MLflow has the sweep now, but its answer is not about the files that are here
        return result


def confirm(
    folder: Path,
    *,
    risk: float,
    pinned: Mapping[str, float | str | None],
    watcher: Watcher | None = None,
    open_pool: OpenPool = RayPool,
) -> Result:
    """Confirm another recommendation of a finished sweep."""
    with reopened(folder) as ledger:
        if ledger.fact("state") != State.FINISHED:
            raise InputError(f"The sweep in {folder} is not finished. Run `stability resume` first.")
        job = stored_job(ledger)
        seeds = long_runs.seeds_to_confirm(job.config)
        job = replace(job, config=job.config.model_copy(update={"confirm_seeds": seeds, "time_budget_seconds": None}))
        with _driving(ledger, job, _checked_pool(ledger, job, open_pool), watcher) as session:
            return _conclude(session, long_runs.try_out(session, Result.load(folder), risk=risk, **pinned))


@contextlib.contextmanager
def reopened(folder: Path, *, wait_seconds: float = driver.LOCK_SECONDS) -> Iterator[Ledger]:
    """A sweep's ledger, to write to. Nothing is touched unless this version can read all of the sweep."""
    with Ledger(folder) as ledger:
        ledger.verify()
        folders.refuse_newer_answer(folder)
        with driver.locked(folder, wait_seconds=wait_seconds):
            yield ledger


def changed_job(ledger: Ledger, changes: Mapping[str, Any]) -> Job:
    """The stored job with the keys that a resumption may change."""
    job = stored_job(ledger)
    config = with_changes(job.config, changes)
    if config.bursts < (done := ledger.bursts_done()):
        raise InputError(f"--bursts is the sweep's new total, and {done} have run already. Give a larger number.")
    return replace(job, config=config)


def is_complete(ledger: Ledger, config: Config) -> bool:
    finished = ledger.fact("state") == State.FINISHED and not ledger.fact("out_of_time")
    return finished and ledger.bursts_done() >= config.bursts and horizon.is_done(ledger, config)


def _saved(session: Session, folder: Path) -> Result | None:
    """The folder's answer, unless it is damaged or the ledger has long runs that it lacks."""
    try:
        result = Result.load(folder)
    except InputError:
        return None
    return result if long_runs.are_all_in(session, result) and (folder / folders.TABLE).is_file() else None


def _checked_pool(ledger: Ledger, job: Job, open_pool: OpenPool) -> contextlib.AbstractContextManager[Pool]:
    stored.refuse_changes(ledger)
    stored.refuse_missing(ledger)
    return open_pool(job, ledger.path.parent)


@contextlib.contextmanager
def _driving(
    ledger: Ledger,
    job: Job,
    opening: contextlib.AbstractContextManager[Pool],
    watcher: Watcher | None,
    *,
    in_job: bool = False,
    must_publish: bool = False,
) -> Iterator[Session]:
    """A session with its workers. However it ends, the ledger and MLflow are told, and no process is left."""
    folder = ledger.path.parent
    was_complete = is_complete(ledger, job.config)
    publisher = Publisher(folder, must_succeed=must_publish)
    with driver.stopping_on_signals(), contextlib.closing(publisher):
        try:
            driver.sign_in(ledger, in_job=in_job)
            (folder / folders.COPY_MARK).unlink(missing_ok=True)
            ledger.note(state=State.FINISHED if was_complete else State.RUNNING, error=None, publishing=True)
            with opening as pool:
                publisher.start()
                session = Session(job.config, ledger, pool, watcher)
                yield session
            ledger.note(state=State.FINISHED, ended=time.time(), out_of_time=session.out_of_time)
            session.watch(Tick(stage="publish"))
            for problem in publisher.finish():
                _log.warning(problem)
            ledger.note(publishing=False)
        except KeyboardInterrupt:
            _note_end(ledger, State.INTERRUPTED)
            name = folders.mlflow_link(folder).get("run_id") if must_publish else None
            raise Interrupted(
                f"Stopped after {ledger.bursts_done()} of {job.config.bursts} bursts, which are kept. "
                f"Go on with:\n  stability resume {name or shlex.quote(str(folder))}"
            ) from None
        except Exception as error:
            _note_end(ledger, State.FAILED, error)
            if not ledger.bursts_done():
                publisher.abandon()
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise SweepError(
                    f"The disk is full ({error}). Free some space, then run `stability resume`."
                ) from error
            raise


def _note_end(ledger: Ledger, state: State, error: Exception | None = None) -> None:
    with contextlib.suppress(SweepError):  # a full disk must not hide the error that it caused
        if ledger.fact("state") != State.FINISHED:
            ledger.note(state=state, error=error and str(error), publishing=False)
