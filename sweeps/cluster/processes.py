"""End the processes that we started, and only those."""

import contextlib
import os
import signal

import psutil


def kill_session(session: int) -> None:
    """Kill every other process in a session of ours. Ray's agents outlive their parents, but stay in it."""
    for _ in range(3):  # one may start another while we look
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if pid != os.getpid() and os.getsid(pid) == session:
                    os.kill(pid, signal.SIGKILL)
