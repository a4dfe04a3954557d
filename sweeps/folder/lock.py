"""The one process that writes to a sweep's folder: its lock, and its name in the ledger."""

import contextlib
import os
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from sweeps.errors import InputError, SweepError
from sweeps.folder.facts import Driver
from sweeps.folder.ledger import Ledger, facts_in
from sweeps.folder.paths import SweepFolder

# `status` holds the lock for an instant, so a driver waits this long before it calls the folder taken.
LOCK_SECONDS = 1.0


def sign_in(ledger: Ledger, *, in_job: bool = False) -> None:
    """Add this process to the ledger's drivers."""
    this = Driver(id=uuid.uuid4().hex, host=socket.gethostname(), pid=os.getpid(), in_job=in_job)
    ledger.note(drivers=[*ledger.facts.drivers, this])


def process_of(driver: Driver, folder: SweepFolder) -> psutil.Process | None:
    """The driver's process, if it runs on this machine. One that only has its number does not hold the lock."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(driver.pid)
        held = {Path(file.path) for file in process.open_files()}
        if driver.host == socket.gethostname() and folder.lock.resolve() in held:
            return process
    return None


@contextlib.contextmanager
def locked(folder: SweepFolder, *, wait_seconds: float = LOCK_SECONDS) -> Iterator[None]:
    """Hold a sweep's folder. The system releases the lock when its holder dies, so none is ever stale."""
    lock = FileLock(folder.lock)
    try:
        lock.acquire(timeout=wait_seconds)
    except Timeout:
        holder = "".join(f", in process {one.pid} on {one.host}" for one in facts_in(folder).drivers[-1:])
        raise InputError(
            f"The sweep in {folder} is already running{holder}. Wait for it, or end it with `stability stop`."
        ) from None
    except OSError as error:
        raise SweepError(
            f"Cannot write to {folder}: {error.strerror}. Check the disk's space and the folder's permissions."
        ) from None
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: SweepFolder) -> bool | None:
    """Whether a driver holds the folder; None if we may not look."""
    try:
        with FileLock(folder.lock, timeout=0.1):
            return False
    except Timeout:
        return True
    except OSError:
        return None
