"""The queue that workers lease tasks from. It runs as a Ray actor, on the driver's node."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from sweeps.cluster.leases import Leases, Message
from sweeps.cluster.messages import Ready
from sweeps.tasks import Reply, Task

# A waiting call returns empty after this long, so that none outlives its caller by much.
WAIT_SECONDS = 2.0
# Output waits while so many messages do, which keeps them far smaller than Ray's object store.
MAX_BACKLOG = 16

T = TypeVar("T")


class Broker:
    """Leases, for callers that wait."""

    def __init__(self, timeout_seconds: float) -> None:
        self._leases = Leases(timeout_seconds)
        self._changed = asyncio.Condition()
        self._has_worker = False

    async def tell(self, event: Callable[..., T], *arguments: Any) -> T:
        """Call a method of Leases."""
        async with self._changed:
            self._changed.notify_all()
            return event(self._leases, *arguments)

    async def print(self, worker: str, lines: bytes) -> None:
        """Take a worker's output, no faster than the log does."""
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._leases.outbox) < MAX_BACKLOG)
            self._leases.hear(worker, lines)
            self._changed.notify_all()

    async def exchange(self, worker: str, replies: list[Reply], most: int) -> list[Task]:
        """Take a worker's replies, and lease it up to `most` tasks."""
        await self.tell(Leases.answer, worker, replies)
        if not self._has_worker:
            self._has_worker = True
            await self.tell(lambda leases: leases.outbox.append(Ready()))
        return await self._wait_for(lambda: self._leases.lease(worker, most))

    async def messages(self) -> list[Message]:
        """What has come for the driver."""

        def take() -> list[Message]:
            ready, self._leases.outbox = self._leases.outbox, []
            if ready:
                self._changed.notify_all()
            return ready

        return await self._wait_for(take)

    async def _wait_for(self, take: Callable[[], list[T]]) -> list[T]:
        async with self._changed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    return await self._changed.wait_for(take)
            return []
