"""Workers on this machine: one without Ray, unless there is work for more."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from sweeps.cluster import settings
from sweeps.cluster.cards import visible_cards
from sweeps.cluster.messages import Launch
from sweeps.cluster.pool import HostedPool, RayPool
from sweeps.folder import SweepFolder
from sweeps.project.job import Job
from sweeps.system.environment import child_environment
from sweeps.tasks import Reply, Task
from sweeps.workers.pool import Pool

# About what Ray's start and its workers' first bursts cost, besides loading the workload.
RAY_SECONDS = 12.0
# While both pools are open, each is listened to this often.
TURN_SECONDS = 0.02


def pool_here(job: Job, folder: SweepFolder) -> contextlib.AbstractContextManager[Pool]:
    """One worker needs no Ray. Several get it at once, except on the cores for an own loop, which may cost nothing."""
    config = job.config
    cards = visible_cards() if config.workers_per_gpu else []
    if cards is None or len(cards) > 1:
        return RayPool(job, folder)
    if (config.workers or len(cards) * config.workers_per_gpu) == 1:
        return LocalPool(job, folder, gpus=cards)
    if not (cards or config.workers) and job.workload.yields:
        return GrowingPool(LocalPool(job, folder), RayPool(job, folder))
    return RayPool(job, folder)


class LocalPool(HostedPool):
    """One worker. Its `workers` are those that the machine has room for."""

    HOST, NAME = "sweeps.cluster.local_host", "The workers' host"

    def __init__(self, job: Job, folder: SweepFolder, *, gpus: Sequence[str] = ()) -> None:
        super().__init__(job, folder)
        self._gpus = tuple(gpus)

    def _launch(self, temp: Path, stack: contextlib.ExitStack) -> Launch:
        return Launch(job=self._job, temp=str(temp), gpus=self._gpus)

    def _environment(self, temp: Path) -> dict[str, str]:
        return child_environment() | settings.EVERYWHERE | {"TMPDIR": str(temp)}


class GrowingPool:
    """Starts with the `first` pool. If much work is left, it opens the `second`, which takes over once it is ready."""

    def __init__(self, first: HostedPool, second: HostedPool) -> None:
        self._first, self._second = first, second
        self._closing_first, self._closing_second = contextlib.ExitStack(), contextlib.ExitStack()
        self._open: list[HostedPool] = []
        self._taking = first
        self._unanswered: dict[Task, None] = {}
        self._last: Task | None = None  # what the first pool was running when the second took over
        self._started, self._opening_seconds = time.monotonic(), 0.0

    def __enter__(self) -> Self:
        self._open.append(self._closing_first.enter_context(self._first))
        return self

    def __exit__(self, *_: object) -> None:
        with self._closing_first:
            self._closing_second.close()

    @property
    def workers(self) -> int:
        """Those that it may grow to, since proposals depend on this number and must not depend on timing."""
        return self._first.workers

    @property
    def working(self) -> int:
        return self.workers if self._second in self._open else 1

    def working_for(self, seconds: float) -> int:
        """How many workers it would use for work that takes one of them so long."""
        pays = seconds * (1 - 1 / self.workers) > RAY_SECONDS + self._opening_seconds
        return self.workers if pays else self.working

    def expect(self, seconds: float) -> None:
        if self.working_for(seconds) > self.working:
            self._open.append(self._closing_second.enter_context(self._second))

    def submit(self, tasks: Sequence[Task]) -> None:
        self._unanswered |= dict.fromkeys(tasks)
        self._taking.submit(tasks)

    def receive(self, timeout_seconds: float) -> list[Reply]:
        wait = timeout_seconds if len(self._open) == 1 else min(timeout_seconds, TURN_SECONDS)
        replies = {reply.task: reply for pool in self._open for reply in pool.receive(wait)}
        fresh = [reply for task, reply in replies.items() if task in self._unanswered]
        for reply in fresh:
            del self._unanswered[reply.task]
            self._opening_seconds = self._opening_seconds or time.monotonic() - self._started - reply.seconds
        if self._taking is self._first and self._second.ready:
            self._taking, self._last = self._second, next(iter(self._unanswered), None)
            self._second.submit(list(self._unanswered)[1:])
        if self._taking is self._second and self._first in self._open and self._last not in self._unanswered:
            self._open.remove(self._first)
            self._closing_first.close()
        return fresh
