"""The driver's end of the workers. Ray itself runs in a host process, so it leaves the user's process alone."""

import contextlib
import logging
import os
import secrets
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from sweeps.cluster import settings
from sweeps.cluster.messages import Capacity, Cluster, Fatal, Launch, Notice, Ready
from sweeps.errors import InputError, SweepError
from sweeps.folder import SweepFolder
from sweeps.project import bundle
from sweeps.project.job import Job
from sweeps.system.credentials import scrub
from sweeps.system.environment import child_environment
from sweeps.system.processes import kill_session
from sweeps.tasks import Reply, Task

LOG_TAIL_LINES = 15
# Ray itself tries for many minutes to reach a cluster that is not there.
CONNECT_SECONDS = 5.0
# A cluster of the user's frees our workers sooner if the host says goodbye.
GOODBYE_SECONDS = 2.0

_log = logging.getLogger(__name__)


class HostedPool(ABC):
    """Workers under a host process, which end with this pool or with the driver."""

    HOST: str  # the module that the host runs
    NAME: str  # of the host, for people

    def __init__(self, job: Job, folder: SweepFolder) -> None:
        self._job = job
        self._folder, self._log = folder, folder.log
        self._workers: int | None = None
        self._early: list[Reply] = []
        self.ready = False  # whether Ray has a worker that waits for tasks

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            temp = stack.enter_context(settings.short_temp())
            launch = self._launch(temp, stack)
            ours, theirs = socket.socketpair()
            self._channel = stack.enter_context(Connection(ours.detach()))
            with self._log.open("ab") as log, theirs:
                self._host = subprocess.Popen(
                    [sys.executable, "-m", self.HOST, str(theirs.fileno())],
                    env=self._environment(temp),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            stack.callback(self._end_host)
            self._send(launch)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def workers(self) -> int:
        while self._workers is None:
            self._early += self._read(1.0)
        return self._workers

    def submit(self, tasks: Sequence[Task]) -> None:
        if tasks:
            self._send(list(tasks))

    def receive(self, timeout_seconds: float) -> list[Reply]:
        replies, self._early = self._early or self._read(timeout_seconds), []
        while self._channel.poll():
            replies += self._read(0)
        return replies

    @abstractmethod
    def _launch(self, temp: Path, stack: contextlib.ExitStack) -> Launch: ...

    @abstractmethod
    def _environment(self, temp: Path) -> dict[str, str]: ...

    def _end_host(self) -> None:
        kill_session(self._host.pid)
        self._host.wait()

    def _send(self, message: object) -> None:
        try:
            self._channel.send(message)
        except OSError:
            while True:  # its last words may say why, and the end of them raises
                self._read(1.0)

    def _read(self, timeout_seconds: float) -> list[Reply]:
        try:
            message = self._channel.recv() if self._channel.poll(timeout_seconds) else []
        except (EOFError, OSError):
            raise SweepError(f"{self.NAME} stopped unexpectedly. {self._tail()}") from None
        if isinstance(message, Capacity):
            self._workers = message.workers
        elif isinstance(message, Ready):
            self.ready = True
        elif isinstance(message, Notice):
            _log.warning(message.text)
        elif isinstance(message, Fatal):
            if (failure := message.failure).bad_input:
                raise InputError(failure.message)
            raise SweepError(f"The workers cannot start. {failure.message}\n{failure.traceback or self._tail()}")
        else:
            return list(message)
        return []

    def _tail(self) -> str:
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:])
        return f"The end of {self._log}:\n{scrub(tail)}"


class RayPool(HostedPool):
    """Long-lived Ray Tune trials.

    They run on a private local Ray, unless `address` names a cluster to join or `cluster` says otherwise.
    """

    HOST, NAME = "sweeps.cluster.host", "Ray"

    def __init__(
        self, job: Job, folder: SweepFolder, *, address: str | None = None, cluster: Cluster | None = None
    ) -> None:
        super().__init__(job, folder)
        self._cluster = cluster or (Cluster.JOINED if address else Cluster.PRIVATE)
        self._address = address or ("auto" if self._cluster is Cluster.RAY_JOB else "local")

    def _launch(self, temp: Path, stack: contextlib.ExitStack) -> Launch:
        working_directory = sent_from = None
        if self._cluster is Cluster.JOINED:
            _refuse_unreachable(self._address)
            code = bundle.gather(self._job)
            working_directory = str(stack.enter_context(bundle.working_directory(code, temp)))
            sent_from = code and code.root
        elif self._cluster is Cluster.RAY_JOB:
            sent_from = bundle.unpacked(self._folder)
        installs = self._cluster in (Cluster.JOINED, Cluster.SLURM)
        return Launch(
            job=self._job,
            temp=str(temp),
            cluster=self._cluster,
            address=self._address,
            working_directory=working_directory,
            requirements=tuple(bundle.requirements(self._job)) if installs else (),
            sent_from=str(sent_from) if sent_from else None,
        )

    def _environment(self, temp: Path) -> dict[str, str]:
        variables = child_environment() | settings.EVERYWHERE
        if self._cluster in (Cluster.JOINED, Cluster.RAY_JOB):
            return variables | settings.users_token()
        for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH", "RAY_JOB_CONFIG_JSON_ENV_VAR"):
            variables.pop(name, None)
        variables |= settings.quiet_home(temp) | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        if self._cluster is Cluster.PRIVATE:
            return variables | settings.LOOPBACK_ONLY | {"TMPDIR": str(temp)}
        return variables | (settings.LOOPBACK_ONLY if os.environ.get("SLURM_JOB_NUM_NODES") == "1" else {})

    def _end_host(self) -> None:
        try:
            if self._cluster is not Cluster.PRIVATE:
                self._channel.close()
                deadline = time.monotonic() + GOODBYE_SECONDS
                # The host is not reaped yet, so that its number cannot pass to another session.
                while time.monotonic() < deadline and not os.waitid(
                    os.P_PID, self._host.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
                ):
                    time.sleep(0.05)
        finally:
            super()._end_host()


def _refuse_unreachable(address: str) -> None:
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal():
        raise InputError(
            f"Cannot join {scrub(address)!r}. On a node of the cluster give `auto` or the head's HOST:PORT, such as "
            "10.0.0.1:6379. From any other machine use `stability submit` with the dashboard's address."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"No Ray cluster answers at {address} ({error}). Check the head's address.") from None
