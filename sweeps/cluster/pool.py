"""The driver's end of the workers. Ray itself runs in a host process, so it leaves the user's process alone."""

import math
import secrets
import shutil
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from sweeps import folders
from sweeps.cluster.messages import Capacity, Launch
from sweeps.cluster.processes import kill_session
from sweeps.config import Job
from sweeps.environment import child_environment
from sweeps.errors import SweepError
from sweeps.tasks import Reply, Task

# Ray's sockets lie 60 characters below its temporary folder, and a socket's path may have 107 at most.
MAX_TEMP_PATH = 20
LOG_TAIL_LINES = 15


class RayPool:
    """Long-lived Ray Tune trials on a private local Ray, which ends with this pool or with the driver."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job = job
        self._log = folder / folders.LOG
        self._workers: int | None = None
        self._early: list[Reply] = []

    def __enter__(self) -> Self:
        temp = tempfile.gettempdir()
        self._temp = Path(tempfile.mkdtemp(prefix="sw", dir=temp if len(temp) <= MAX_TEMP_PATH else "/tmp"))
        # Without this file in its home, Ray asks three cloud metadata services where it is running.
        (self._temp / "ray_bootstrap_config.yaml").write_text("{}")
        ours, theirs = socket.socketpair()
        with self._log.open("ab") as log, theirs:
            self._host = subprocess.Popen(
                [sys.executable, "-m", "sweeps.cluster.host", str(theirs.fileno())],
                env=child_environment() | _local_ray(self._temp),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Connection(ours.detach())
        self._send(Launch(job=self._job, home=str(Path.home()), temp=str(self._temp)))
        return self

    def __exit__(self, *_: object) -> None:
        kill_session(self._host.pid)
        self._host.wait()
        self._channel.close()
        shutil.rmtree(self._temp, ignore_errors=True)

    @property
    def workers(self) -> int:
        while self._workers is None:
            self._early += self._read(math.inf)
        return self._workers

    def submit(self, tasks: Sequence[Task]) -> None:
        if tasks:
            self._send(list(tasks))

    def receive(self, timeout_seconds: float) -> list[Reply]:
        replies, self._early = self._early or self._read(timeout_seconds), []
        while self._channel.poll():
            replies += self._read(0)
        return replies

    def _send(self, message: object) -> None:
        try:
            self._channel.send(message)
        except OSError:
            raise self._died() from None

    def _read(self, timeout_seconds: float) -> list[Reply]:
        try:
            message = self._channel.recv() if self._channel.poll(min(timeout_seconds, 60)) else []
        except (EOFError, OSError):
            raise self._died() from None
        if isinstance(message, Capacity):
            self._workers = message.workers
            return []
        return list(message)

    def _died(self) -> SweepError:
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:])
        return SweepError(f"Ray stopped unexpectedly. The end of {self._log}:\n{tail}")


def _local_ray(temp: Path) -> dict[str, str]:
    return {
        "HOME": str(temp),
        "PYTHONUSERBASE": site.getuserbase(),  # packages installed with `--user` lie under the real home
        "TMPDIR": str(temp),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every service on loopback
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
    }
