"""What a sweep needs from its workers, and the simplest workers: this process."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

from sweeps.tasks import Reply, Task
from sweeps.workers.runner import Runner


class Pool(Protocol):
    """Workers that answer each submitted task exactly once, in any order."""

    @property
    def workers(self) -> int: ...

    def submit(self, tasks: Sequence[Task]) -> None: ...

    def receive(self, timeout_seconds: float) -> list[Reply]:
        """The replies that are ready, waiting at most about this long for the first."""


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
