"""A sweep from start to end: preflight, bracket, search, fit, confirm, publish."""

import contextlib
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from sweeps import folders, stages
from sweeps.cluster import RayPool
from sweeps.config import Config, Job
from sweeps.ledger import Ledger
from sweeps.pool import Pool
from sweeps.reporting import Publisher
from sweeps.result import Result
from sweeps.session import Session, Tick, Watcher
from sweeps.table import write_table
from sweeps.workload import Workload

OpenPool = Callable[[Job, Path], contextlib.AbstractContextManager[Pool]]


def start(
    job: Job,
    *,
    out: folders.Location | None = None,
    watcher: Watcher | None = None,
    open_pool: OpenPool = RayPool,
) -> Result:
    """Run a new sweep in a new folder."""
    folder = folders.new_folder(job.name, out)
    with Ledger(folder, create=True) as ledger:
        record_job(ledger, job)
        with open_pool(job, folder) as pool, Publisher(folder) as publisher:
            try:
                result = conduct(Session(job.config, ledger, pool, watcher), job.name, folder)
            except BaseException as error:
                ledger.note(state="failed" if isinstance(error, Exception) else "interrupted")
                raise
            ledger.note(state="finished", ended=time.time())
            if watcher:
                watcher(Tick(stage="publish"))
            publisher.finish()
    return result


def confirm(
    folder: Path, *, risk: float, pinned: Mapping[str, float | str | None], watcher: Watcher | None = None
) -> Result:
    """Confirm another recommendation of a finished sweep."""
    with Ledger(folder) as ledger:
        job = stored_job(ledger)
        config = job.config.model_copy(update={"confirm_seeds": job.config.confirm_seeds or 8})
        with RayPool(job, folder) as pool, Publisher(folder) as publisher:
            session = Session(config, ledger, pool, watcher)
            result = stages.annotate(session, stages.confirm(session, Result.load(folder), risk=risk, **pinned))
            result.save()
            write_table(folder, ledger.settled_records())
            publisher.finish()
    return result


def conduct(session: Session, name: str, folder: Path) -> Result:
    """Run whatever the session's ledger still lacks, and write the answer."""
    from sweeps.search import search  # Optuna is imported while the workers start

    profile, diagnosis = stages.preflight(session)
    space = stages.find_space(session, profile, diagnosis)
    search(session, space, profile.mode)
    result = stages.fit(session, space, profile, diagnosis, name=name, folder=folder)
    result = stages.annotate(session, stages.confirm(session, result))
    result.save()
    write_table(folder, session.ledger.settled_records())
    return result


def record_job(ledger: Ledger, job: Job) -> None:
    workload = asdict(replace(job.workload, pickled=None))
    ledger.note(
        id=uuid.uuid4().hex,
        name=job.name,
        state="running",
        started=time.time(),
        config=job.config.as_typed(),
        config_file=job.config_file,
        workload=workload,
    )


def stored_job(ledger: Ledger) -> Job:
    stored = ledger.fact("workload")
    workload = Workload(**stored | {"folders": tuple(stored["folders"]), "search_path": tuple(stored["search_path"])})
    return Job(
        config=Config.model_validate(ledger.fact("config")),
        workload=workload,
        config_file=ledger.fact("config_file"),
    )
