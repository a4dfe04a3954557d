"""End the processes that we started, and only those."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

import psutil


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
