"""What a sweep needs from its workers, and the simplest workers: this process."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol, runtime_checkable

from stability.diagnosis import counted
from sweeps.tasks import Burst, Phase, Reply, Task
from sweeps.workers.runner import Runner


class Pool(Protocol):
    """Workers that answer each submitted task exactly once, in any order."""

    @property
    def workers(self) -> int: ...

    def submit(self, tasks: Sequence[Task]) -> None: ...

    def receive(self, timeout_seconds: float) -> list[Reply]:
        """The replies that are ready, waiting at most about this long for the first."""


@runtime_checkable
class Growing(Protocol):
    """A pool that starts with fewer than its `workers`, and starts the others only if that pays."""

    def working_for(self, seconds: float) -> int:
        """How many workers it would use for work that takes one of them so long."""

    def expect(self, seconds: float) -> None:
        """So much work is left."""


def run_name(task: Task) -> str:
    """A task as the user knows it. Only some runs get a row in bursts.csv."""
    numbered = (Phase.BRACKET, Phase.SEARCH, Phase.CONFIRM)
    return f"burst {task.number}" if isinstance(task, Burst) and task.phase in numbered else "a long run"


class InProcessPool:
    """Runs tasks one by one in this process, under a debugger or a profiler if need be."""

    workers = 1

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._waiting: deque[Task] = deque()

    def submit(self, tasks: Sequence[Task]) -> None:
        self._waiting.extend(tasks)

    def receive(self, timeout_seconds: float) -> list[Reply]:
        return [self._runner.run(self._waiting.popleft())] if self._waiting else []


class TrackedPool:
    """Knows which runs have not returned, and lets any pool be asked as one that grows."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._growing = pool if isinstance(pool, Growing) else None
        self._sent: dict[Burst, float] = {}

    @property
    def workers(self) -> int:
        return self._pool.workers

    @property
    def working(self) -> int:
        return self.working_for(0.0)

    def working_for(self, seconds: float) -> int:
        return self._growing.working_for(seconds) if self._growing else self.workers

    def expect(self, seconds: float) -> None:
        if self._growing:
            self._growing.expect(seconds)

    def submit(self, tasks: Sequence[Task]) -> None:
        self._sent |= {task: time.monotonic() for task in tasks if isinstance(task, Burst)}
        self._pool.submit(tasks)

    def receive(self, timeout_seconds: float) -> list[Reply]:
        replies = self._pool.receive(timeout_seconds)
        for reply in replies:
            if isinstance(reply.task, Burst):
                self._sent.pop(reply.task, None)
        return replies

    def unreturned(self) -> str:
        """A sentence on the runs that are still out; empty if there is none."""
        if not self._sent:
            return ""
        first, sent = next(iter(self._sent.items()))
        later = len(self._sent) - 1
        others = f", nor had {counted(later, 'later run')}" * bool(later)
        waited = counted(round(time.monotonic() - sent), "second")
        return f"{run_name(first).capitalize()} ({first.settings}) had not returned after {waited}{others}."


class LazyPool(contextlib.ExitStack):
    """Starts its workers only if a task needs them."""

    def __init__(self, open_pool: Callable[[], contextlib.AbstractContextManager[Pool]]) -> None:
        super().__init__()
        self._open_pool = open_pool

    @cached_property
    def _pool(self) -> Pool:
        return self.enter_context(self._open_pool())

    @property
    def workers(self) -> int:
        return self._pool.workers

    def submit(self, tasks: Sequence[Task]) -> None:
        self._pool.submit(tasks)

    def receive(self, timeout_seconds: float) -> list[Reply]:
        return self._pool.receive(timeout_seconds)
