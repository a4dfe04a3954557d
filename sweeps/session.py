"""The driver's bookkeeping: number bursts, send them to workers, and record each answer once."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stability import Outcome, Settings
from sweeps.config import Config
from sweeps.errors import InputError, SweepError
from sweeps.ledger import Ledger, Record, settled
from sweeps.pool import Pool
from sweeps.tasks import Burst, Mode, Phase, Reply, Task

POLL_SECONDS = 0.25
# When this many bursts have run and all ended in an error, the rest would too.
HOPELESS_ERRORS = 6


@dataclass(frozen=True, kw_only=True)
class Tick:
    """Where a running sweep is, for a progress display."""

    stage: str
    done: int = 0
    total: int | None = None
    diverged: int = 0


Watcher = Callable[[Tick], None]


class Session:
    """A sweep under way. The ledger's bursts count as done, so resuming is starting again."""

    def __init__(self, config: Config, ledger: Ledger, pool: Pool, watcher: Watcher | None = None) -> None:
        self.config, self.ledger, self.pool = config, ledger, pool
        self.records = {record.burst.number: record for record in ledger.records()}
        self.watch: Watcher = watcher or (lambda tick: None)
        self._free = (number for number in itertools.count() if number not in self.records)
        self.swept = len(self.of(Phase.BRACKET, Phase.SEARCH))
        self._diverged = sum(record.outcome.diverged for record in self.of(Phase.BRACKET, Phase.SEARCH))

    def of(self, *phases: Phase) -> list[Record]:
        """The recorded bursts of these phases, in order, each with the outcome that its own trace gave."""
        return [record for _, record in sorted(self.records.items()) if record.burst.phase in phases]

    def settled(self, *phases: Phase) -> list[Record]:
        """The same, with their final outcomes."""
        return settled(self.of(*phases), self.config.constant_loss, among=self.of(Phase.BRACKET, Phase.SEARCH))

    def launch(self, phase: Phase, settings: Iterable[Settings], *, steps: int, mode: Mode) -> list[int]:
        """Start bursts, each with a seed of its own, and return their numbers."""
        bursts = [
            Burst(
                number=number,
                phase=phase,
                settings=one,
                seed=burst_seed(self.config.seed, number),
                steps=steps,
                mode=mode,
            )
            for one, number in zip(settings, self._free, strict=False)
        ]
        self.pool.submit(bursts)
        return [burst.number for burst in bursts]

    def wait_for(self, numbers: Sequence[int], *, stage: str) -> None:
        """Record replies until these bursts are in."""
        while missing := sum(number not in self.records for number in numbers):
            if stage == Phase.CONFIRM:
                self.watch(Tick(stage=stage, done=len(numbers) - missing, total=len(numbers)))
            else:
                self.watch(Tick(stage=stage, done=self.swept, total=self.config.bursts, diverged=self._diverged))
            self._record(self.pool.receive(POLL_SECONDS))

    def _record(self, replies: Sequence[Reply]) -> None:
        fresh = {r.task.number: (Record.of(r.task, r), r.trace) for r in replies if isinstance(r.task, Burst)}
        finished = [pair for number, pair in fresh.items() if number not in self.records]
        if not finished:
            return
        self.ledger.add(finished)
        for record, _ in finished:
            self.records[record.burst.number] = record
            self.swept += record.burst.phase is not Phase.CONFIRM
            self._diverged += record.burst.phase is not Phase.CONFIRM and record.outcome.diverged
        if len(self.records) >= min(HOPELESS_ERRORS, self.config.bursts):
            self._stop_if_only_errors()

    def _stop_if_only_errors(self) -> None:
        if all(record.outcome is Outcome.ERROR for record in self.records.values()):
            failure = next(record.failure for record in self.records.values() if record.failure)
            if failure.bad_input:
                raise InputError(failure.message)
            raise SweepError(
                f"All {len(self.records)} bursts ended in an error. The first:\n{failure.traceback or failure.message}"
            )


def burst_seed(sweep_seed: int, number: int) -> int:
    return int(np.random.SeedSequence([sweep_seed, number]).generate_state(1)[0] % 2**31)


def ask(pool: Pool, tasks: Sequence[Task], watch: Watcher, *, stage: str) -> list[Reply]:
    """Run tasks that are not bursts, and return their replies in order."""
    pool.submit(tasks)
    replies: dict[Task, Reply] = {}
    while len(replies) < len(tasks):
        watch(Tick(stage=stage))
        replies |= {reply.task: reply for reply in pool.receive(POLL_SECONDS)}
    return [replies[task] for task in tasks]


def raise_failure(reply: Reply) -> None:
    """Raise the failure of a task that the sweep cannot do without."""
    if failure := reply.failure:
        if failure.bad_input:
            raise InputError(failure.message)
        raise SweepError(f"Loading and checking the workload failed.\n{failure.traceback or failure.message}")
