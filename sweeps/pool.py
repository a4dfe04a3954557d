"""What a sweep needs from its workers, and the simplest workers: this process."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

from sweeps.runner import Runner
from sweeps.tasks import Reply, Task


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
