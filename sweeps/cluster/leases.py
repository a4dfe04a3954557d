"""Who holds which task, and what becomes of it when that worker dies. Plain bookkeeping, without Ray."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from sweeps.cluster.messages import Capacity, Fatal, Notice
from sweeps.tasks import Failure, Reply, Task

# A task that has taken this many workers down with it ends as an error.
MAX_ATTEMPTS = 3
# If this many workers in a row die before they have loaded the workload, the next would too.
MAX_FAILED_STARTS = 4

Message = Reply | Capacity | Notice | Fatal


@dataclass(kw_only=True)
class _Worker:
    node: str
    gpu: bool
    loaded: bool = False
    lease: list[Task] = field(default_factory=list)


class Leases:
    """Every task is answered exactly once: by a worker, or with an error after MAX_ATTEMPTS."""

    def __init__(self) -> None:
        self.outbox: list[Message] = []
        self._waiting: deque[Task] = deque()
        self._workers: dict[str, _Worker] = {}
        self._lost_on: dict[Task, list[str]] = {}
        self._expected = 1
        self._retired = 0
        self._failed_starts = 0
        self._load_failure: tuple[str, Failure] | None = None
        self._said: set[str] = set()

    def put(self, tasks: Sequence[Task]) -> None:
        self._waiting.extend(tasks)

    def expect(self, workers: int) -> None:
        """The cluster now has room for this many workers."""
        self._expected = workers
        self.outbox.append(Capacity(workers=workers))
        self.judge_load_failure()

    def join(self, worker: str, node: str, gpu: bool) -> None:
        """A worker begins to load the workload."""
        if worker in self._workers:
            self.lose(worker, "")
        self._workers[worker] = _Worker(node=node, gpu=gpu)

    def ready(self, worker: str, warning: str | None) -> None:
        self._workers[worker].loaded = True
        self._failed_starts = 0
        if warning:
            self.say(warning)
        self.judge_load_failure()

    def retire(self, worker: str, host: str, failure: Failure) -> None:
        """A worker cannot load the workload. Others may, on nodes that have what it lacks."""
        self._workers.pop(worker, None)
        self._retired += 1
        self._load_failure = host, failure
        self.judge_load_failure()

    def take(self, worker: str, replies: Sequence[Reply]) -> None:
        """Take replies to part of a worker's lease. A worker that was given up for dead holds none."""
        if state := self._workers.get(worker):
            self.outbox += [reply for reply in replies if reply.task in state.lease]
            answered = {reply.task for reply in replies}
            state.lease = [task for task in state.lease if task not in answered]

    def answer(self, worker: str, replies: Sequence[Reply]) -> None:
        """End a worker's lease with these replies. Its other tasks wait again."""
        self.take(worker, replies)
        if state := self._workers.get(worker):
            self._waiting.extendleft(reversed(state.lease))
            state.lease = []

    def lease(self, worker: str, most: int) -> list[Task]:
        """Up to `most` tasks, and no more than a fair share of those that wait."""
        state, working = self._workers.get(worker), self._working()
        if state is None or not any(state is other for other in working):
            return []
        nodes = {other.node for other in working}
        most = min(most, math.ceil(len(self._waiting) / (2 * len(working))))
        for task in self._waiting:
            lost_on = self._lost_on.get(task, [])
            if state.node in lost_on and nodes - set(lost_on):
                continue  # another node has not tried it yet
            if len(state.lease) >= most or (lost_on and state.lease):
                break
            state.lease.append(task)
            if lost_on:
                break  # it runs alone, so that it cannot take others down again
        for task in state.lease:
            self._waiting.remove(task)
        return list(state.lease)

    def lose(self, worker: str, cause: str) -> None:
        """A worker died: its tasks go to the others. `cause` is Ray's account."""
        state = self._workers.pop(worker, None)
        if state is None or not state.loaded:
            self._failed_starts += 1
            if self._failed_starts >= MAX_FAILED_STARTS and not self._working():
                message = f"{self._failed_starts} in a row died while loading the workload."
                self.outbox.append(Fatal(Failure(message=message, traceback=cause)))
            self.judge_load_failure()
            return
        for task in reversed(state.lease):
            lost_on = self._lost_on.setdefault(task, [])
            lost_on.append(state.node)
            if len(lost_on) < MAX_ATTEMPTS:
                self._waiting.appendleft(task)
            else:
                self.outbox.append(Reply(task=task, failure=_given_up(cause)))

    def _working(self) -> list[_Worker]:
        """The workers that get tasks. Once a GPU has joined, a CPU would only hold the search up."""
        loaded = [state for state in self._workers.values() if state.loaded]
        return [state for state in loaded if state.gpu] or loaded

    def judge_load_failure(self, overdue: bool = False) -> None:
        """Warn if other workers could load the workload, and give up if none did and no more are to come."""
        if self._load_failure is None:
            return
        host, failure = self._load_failure
        if self._working():
            first_line = failure.message.partition("\n")[0]
            self.say(f"A worker on {host} cannot load the workload, and is left out: {first_line}")
            self._load_failure = None
        elif not self._workers and (overdue or self._retired >= self._expected):
            self.outbox.append(Fatal(failure))

    def say(self, text: str) -> None:
        """Tell the user, once."""
        if text not in self._said:
            self._said.add(text)
            self.outbox.append(Notice(text))


def _given_up(cause: str) -> Failure:
    # Ray's own monitor ends a worker before the kernel would, and says so in these words.
    if "running low on memory" in cause:
        return Failure(
            message=f"Its worker ran out of memory {MAX_ATTEMPTS} times.", traceback=cause, out_of_memory=True
        )
    message = f"Its worker died, or hung past `burst_timeout_seconds`, {MAX_ATTEMPTS} times. See sweep.log."
    return Failure(message=message, traceback=f"{message}\n{cause}".strip())
