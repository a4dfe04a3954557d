"""Look at and end the processes that we started, and only those."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

# A worker prints its stacks on this signal. Programs ignore it by default, so no handler of the user's saves on it.
TRACEBACK_SIGNAL = signal.SIGURG
TRACEBACK_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Identity:
    """A process. Its start tells it from a later one with the same number."""

    pid: int
    started: float

    @classmethod
    def own(cls) -> "Identity":
        return cls.of(os.getpid())

    @classmethod
    def of(cls, pid: int) -> "Identity":
        return cls(pid=pid, started=psutil.Process(pid).create_time())

    def find(self) -> psutil.Process:
        if (process := psutil.Process(self.pid)).create_time() != self.started:
            raise psutil.NoSuchProcess(self.pid)
        return process


@dataclass(frozen=True, kw_only=True)
class Activity:
    frozen: bool  # as by SIGSTOP
    cpu_seconds: float  # so far, with those of its children


def activity_of(identity: Identity) -> Activity | None:
    """None if the process, or one of its children, has just ended."""
    with contextlib.suppress(psutil.Error):
        process = identity.find()
        times = [one.cpu_times() for one in (process, *process.children(recursive=True))]
        seconds = sum(one.user + one.system + one.children_user + one.children_system for one in times)
        return Activity(frozen=process.status() == psutil.STATUS_STOPPED, cpu_seconds=seconds)
    return None


def end_with_traceback(identity: Identity) -> None:
    with contextlib.suppress(psutil.Error):
        (process := identity.find()).send_signal(TRACEBACK_SIGNAL)
        time.sleep(TRACEBACK_SECONDS)
        process.kill()


def kill_session(session: int) -> None:
    """Kill every other process in a session of ours. Ray's agents outlive their parents, but stay in it."""
    for _ in range(3):  # one may start another while we look
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if pid != os.getpid() and os.getsid(pid) == session:
                    os.kill(pid, signal.SIGKILL)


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
