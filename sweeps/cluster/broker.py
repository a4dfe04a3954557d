"""The queue that workers lease tasks from. It runs as a Ray actor."""

import asyncio
import contextlib
import math
from collections import Counter, deque

from sweeps.tasks import Failure, Reply, Task

# A task that has taken this many workers down with it ends as an error.
MAX_ATTEMPTS = 3
# A waiting call returns empty after this long, so that none outlives its caller by much.
WAIT_SECONDS = 2.0


class Broker:
    def __init__(self) -> None:
        self._waiting: deque[Task] = deque()
        self._leases: dict[str, list[Task]] = {}
        self._losses: Counter[Task] = Counter()
        self._replies: list[Reply] = []
        self._changed = asyncio.Condition()

    async def put(self, tasks: list[Task]) -> None:
        async with self._changed:
            self._waiting.extend(tasks)
            self._changed.notify_all()

    async def replies(self) -> list[Reply]:
        async with self._changed:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait_for(lambda: self._replies), WAIT_SECONDS)
            ready, self._replies = self._replies, []
            return ready

    async def exchange(self, worker: str, replies: list[Reply], most: int) -> list[Task]:
        """Take a worker's replies, and lease it up to `most` tasks. What it held and did not answer is lost."""
        async with self._changed:
            answered = {reply.task for reply in replies}
            self._requeue([task for task in self._leases.get(worker, []) if task not in answered])
            lease: list[Task] = []
            self._leases[worker] = lease
            self._replies += replies
            self._changed.notify_all()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait_for(lambda: self._waiting), WAIT_SECONDS)
            if self._leases.get(worker) is not lease:
                return []  # the worker died while it waited
            fair = math.ceil(len(self._waiting) / (2 * len(self._leases)))
            # A task that was lost runs alone, so that it cannot take others down again.
            while len(lease) < min(most, fair) and not (lease and self._losses[lease[0]]):
                lease.append(self._waiting.popleft())
            return lease

    async def lose(self, worker: str) -> None:
        """A worker died: its tasks go to the others."""
        async with self._changed:
            self._requeue(self._leases.pop(worker, []))
            self._changed.notify_all()

    def _requeue(self, tasks: list[Task]) -> None:
        for task in reversed(tasks):
            self._losses[task] += 1
            if self._losses[task] < MAX_ATTEMPTS:
                self._waiting.appendleft(task)
            else:
                message = f"Its worker died or timed out {MAX_ATTEMPTS} times. See sweep.log."
                self._replies.append(Reply(task=task, failure=Failure(message=message)))
