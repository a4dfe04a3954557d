"""Follow a sweep from outside, wherever it runs: its state, its log, and stopping it."""

import contextlib
import logging
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from sweeps import driver, folders
from sweeps.credentials import scrub
from sweeps.errors import InputError, SweepError
from sweeps.ledger import Ledger, State
from sweeps.reporting import remote

if TYPE_CHECKING:
    from sweeps.cluster.ray_jobs import RayJobs

ACTIVE = (State.QUEUED, State.RUNNING)
STOP_SECONDS = 90.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Submission:
    """A sweep's latest job."""

    id: str
    backend: Literal["ray", "slurm"]
    address: str | None = None

    @classmethod
    def in_charge(cls, ledger: Ledger) -> "Submission | None":
        """The job, unless the sweep was resumed outside it since."""
        job, last = ledger.fact("job"), driver.Driver.last(ledger)
        return cls(**job) if job and (ledger.fact("state") == State.QUEUED or not last or last.in_job) else None

    @cached_property
    def ray(self) -> "RayJobs":
        from sweeps.cluster.ray_jobs import RayJobs

        return RayJobs(self.address or "")

    def state(self) -> State | None:
        """What the cluster says; None if it has forgotten the job."""
        from sweeps.cluster import slurm

        return self.ray.state(self.id) if self.backend == "ray" else slurm.state(self.id)

    def stop(self) -> None:
        from sweeps.cluster import slurm

        (self.ray.stop if self.backend == "ray" else slurm.stop)(self.id)


@dataclass(frozen=True, kw_only=True)
class Status:
    state: State
    bursts_done: int  # without confirmations
    bursts: int
    folder: Path
    job: Submission | None = None
    error: str | None = None


def status_of(folder: Path) -> Status:
    with Ledger(folder) as ledger:
        job, said = Submission.in_charge(ledger), _own_state(ledger)
    state = said
    if job and said is not State.FINISHED:
        try:
            theirs = job.state()
        except SweepError as error:
            _log.warning("%s This is what the sweep last recorded.", error)
        else:
            state = theirs if theirs in ACTIVE else _after_job(folder, theirs)
    with Ledger(folder) as ledger, ledger.explained():
        return Status(
            state=state,
            bursts_done=ledger.bursts_done(),
            bursts=(ledger.fact("config") or {}).get("bursts", 0),
            folder=folder,
            job=job,
            error=ledger.fact("error") if state is State.FAILED else None,
        )


def _own_state(ledger: Ledger) -> State:
    """The ledger's state, corrected for a driver that died or has not quite ended."""
    folder = ledger.path.parent
    mirrored = (folder / folders.COPY_MARK).exists()
    idle = ledger.fact("state") in (State.QUEUED, State.FINISHED) and not ledger.fact("publishing")
    locked = None if mirrored or idle else driver.is_locked(folder)
    if locked:
        return State.RUNNING
    with ledger.explained():
        state = State(ledger.fact("state") or State.INTERRUPTED)
    unfinished = state is State.RUNNING or (state is State.FINISHED and ledger.fact("publishing"))
    return State.INTERRUPTED if locked is False and unfinished else state


def _after_job(folder: Path, theirs: State | None) -> State:
    """The state of a sweep whose job is over, which may have happened since we last looked."""
    with Ledger(folder) as ledger:
        state = _own_state(ledger)
    if state in ACTIVE and (folder / folders.COPY_MARK).exists():
        remote.refresh(folder)
        with Ledger(folder) as ledger:
            state = _own_state(ledger)
    if state is State.QUEUED:  # the job never got as far as the sweep
        return State.FAILED if theirs is State.FAILED else State.INTERRUPTED
    return State.INTERRUPTED if state is State.RUNNING else state


def make_ready_to_drive(folder: Path) -> None:
    """Raise if a job or a driver elsewhere still has the sweep, and fetch what one has left in MLflow."""
    with Ledger(folder) as ledger:
        job, finished = Submission.in_charge(ledger), _own_state(ledger) is State.FINISHED
    theirs = None
    if job and not finished:
        with contextlib.suppress(SweepError):  # the cluster may be gone, which is why the user resumes
            theirs = job.state()
    if job and theirs in ACTIVE:
        raise InputError(f"The sweep's job {job.id} is still {theirs}. Wait for it, or end it with `stability stop`.")
    remote.take_over(folder)


def job_of(folder: Path) -> Submission | None:
    with Ledger(folder) as ledger:
        return Submission.in_charge(ledger)


def is_active(folder: Path, job: Submission | None) -> bool:
    return job.state() in ACTIVE if job else bool(driver.is_locked(folder))


def log_of(folder: Path, job: Submission | None) -> str:
    """What the sweep's job has printed, or what a local sweep's workers have."""
    if job and job.backend == "ray":
        try:
            return job.ray.logs(job.id)
        except SweepError:
            if not (folder / folders.LOG).is_file():
                raise
    logs = [folder / name for name in ([folders.JOB_LOG] if job else []) + [folders.LOG]]
    return next((scrub(log.read_text(errors="replace")) for log in logs if log.is_file()), "")


def stop(folder: Path) -> Status:
    """Stop a sweep's job or its driver, and wait until it has saved what it has."""
    before = status_of(folder)
    if before.state not in ACTIVE:
        return before
    with Ledger(folder) as ledger:
        last = driver.Driver.last(ledger)
    if job := before.job:
        job.stop()
    elif process := last and last.process(folder):
        process.terminate()
    else:
        where = f" in process {last.pid} on {last.host}" if last else " elsewhere"
        raise InputError(f"The sweep runs{where}, beyond this command's reach. Stop it there.")
    deadline = time.monotonic() + STOP_SECONDS
    while is_active(folder, job):
        if time.monotonic() > deadline:
            raise SweepError(f"The sweep was told to stop, and still runs after {STOP_SECONDS:g} seconds.")
        time.sleep(0.5)
    if (folder / folders.COPY_MARK).exists():
        remote.refresh(folder)
    _close_if_never_started(folder)
    return status_of(folder)


def _close_if_never_started(folder: Path) -> None:
    with driver.locked(folder), Ledger(folder) as ledger:
        if ledger.fact("state") == State.QUEUED:
            ledger.note(state=State.INTERRUPTED)
            if folders.mlflow_link(folder):
                remote.close_run(folder)
