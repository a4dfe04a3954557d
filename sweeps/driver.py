"""The one process that writes to a sweep's folder: its lock, its name in the ledger, and the signals that stop it."""

import contextlib
import os
import signal
import socket
import threading
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from sweeps import folders
from sweeps.errors import InputError, SweepError
from sweeps.ledger import Ledger

# `status` holds the lock for an instant, so a driver waits this long before it calls the folder taken.
LOCK_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Driver:
    """One start or resumption of a sweep."""

    id: str
    host: str
    pid: int
    in_job: bool = False

    @classmethod
    def last(cls, ledger: Ledger) -> "Driver | None":
        drivers = ledger.fact("drivers")
        return cls(**drivers[-1]) if drivers else None

    def process(self, folder: Path) -> psutil.Process | None:
        """The driver's process, if it runs on this machine. One that only has its number does not hold the lock."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            held = {Path(file.path) for file in process.open_files()}
            if self.host == socket.gethostname() and (folder / folders.LOCK).resolve() in held:
                return process
        return None


def sign_in(ledger: Ledger, *, in_job: bool = False) -> None:
    """Add this process to the ledger's drivers."""
    this = Driver(id=uuid.uuid4().hex, host=socket.gethostname(), pid=os.getpid(), in_job=in_job)
    ledger.note(drivers=[*(ledger.fact("drivers") or []), asdict(this)])


@contextlib.contextmanager
def locked(folder: Path, *, wait_seconds: float = LOCK_SECONDS) -> Iterator[None]:
    """Hold a sweep's folder. The system releases the lock when its holder dies, so none is ever stale."""
    lock = FileLock(folder / folders.LOCK)
    try:
        lock.acquire(timeout=wait_seconds)
    except Timeout:
        raise InputError(
            f"The sweep in {folder} is already running{_holder(folder)}. Wait for it, or end it with `stability stop`."
        ) from None
    except OSError as error:
        raise SweepError(
            f"Cannot write to {folder}: {error.strerror}. Check the disk's space and the folder's permissions."
        ) from None
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool | None:
    """Whether a driver holds the folder; None if we may not look."""
    try:
        with FileLock(folder / folders.LOCK, timeout=0.1):
            return False
    except Timeout:
        return True
    except OSError:
        return None


def _holder(folder: Path) -> str:
    with contextlib.suppress(SweepError), Ledger(folder) as ledger:
        if driver := Driver.last(ledger):
            return f", in process {driver.pid} on {driver.host}"
    return ""


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Let SIGTERM, and a closed terminal, stop the sweep as Ctrl-C does. A handler of the user's own stays."""
    replaced = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # A shell starts a background command deaf to SIGINT, but only `nohup` makes it deaf to SIGHUP.
            usual = (signal.SIG_DFL,) if number is signal.SIGHUP else (signal.SIG_DFL, signal.SIG_IGN)
            if signal.getsignal(number) in usual:
                replaced[number] = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
