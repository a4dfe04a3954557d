"""The driver's bookkeeping: number bursts, send them to workers, and record each answer once."""

import contextlib
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stability import Outcome, Settings
from sweeps.config import Config
from sweeps.errors import InputError, SweepError
from sweeps.ledger import Ledger, Record, settled
from sweeps.plan import CONFIRM_FACTOR
from sweeps.pool import Pool
from sweeps.tasks import Burst, Mode, Phase, Reply, Task

POLL_SECONDS = 0.25
# The stage whose runs have no phase of their own.
DRIFT = "drift"
# When so many bursts have all ended in an error, some of them in other slices than bracketing's, the rest would too.
HOPELESS_ERRORS, HOPELESS_SLICES = 6, 3
# Under a time budget, confirmation gets what it should need with this margin, but at most this share of the whole.
CONFIRM_MARGIN = 1.5
MAX_CONFIRM_SHARE = 0.4
# The opening checks get at most this share, so that most is left for bursts.
MAX_DIAGNOSE_SHARE = 0.2
# This share is kept for the last fit, and for what the bursts' own times do not show.
FIT_SHARE = 0.1
# A burst's cost is the median of this many, which passes over those that traced the model.
RECENT_BURSTS = 15


class OutOfTime(Exception):
    """The time budget ended while bursts were awaited."""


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
        if budget := config.time_budget_seconds:
            checking = min(config.diagnose_seconds, MAX_DIAGNOSE_SHARE * budget)
            config = config.model_copy(update={"diagnose_seconds": checking})
        self.config, self.ledger, self.pool = config, ledger, pool
        self.rule = ledger.rule
        self.records = {record.burst.number: record for record in ledger.records()}
        self.out_of_time = False
        self._stage: str | None = None  # in which the time ran out
        self._watcher = watcher
        self._deadline = time.monotonic() + (config.time_budget_seconds or math.inf)
        self._recent_seconds: deque[float] = deque(maxlen=RECENT_BURSTS)
        self._free = (number for number in itertools.count() if number not in self.records)
        self.swept = len(self.of(Phase.BRACKET, Phase.SEARCH))
        self._diverged = sum(record.outcome.diverged for record in self.of(Phase.BRACKET, Phase.SEARCH))

    @property
    def compare_seeds(self) -> int:
        """A sweep without long runs compares nothing, and neither did those of the first rule."""
        return self.config.compare_seeds if self.config.confirm_seeds and self.rule > 1 else 0

    def watch(self, tick: Tick) -> None:
        """Show progress. A stage that waits for workers ends here when the time budget does."""
        if self._watcher:
            self._watcher(tick)
        if tick.stage in ("preflight", *Phase, DRIFT) and time.monotonic() > self._deadline:
            self.out_of_time, self._stage = True, tick.stage
            raise OutOfTime

    def time_to_search(self, running: int) -> bool:
        """Whether one more burst leaves time for the running ones, and for confirming the answer."""
        if (budget := self.config.time_budget_seconds) is None or not self._recent_seconds:
            return True
        workers, seconds = self.pool.workers, statistics.median(self._recent_seconds)
        long_runs = self.config.confirm_seeds + 2 * self.compare_seeds + self.config.drift_runs
        confirming = CONFIRM_MARGIN * CONFIRM_FACTOR * math.ceil(long_runs / workers)
        reserve = min(confirming * seconds + FIT_SHARE * budget, MAX_CONFIRM_SHARE * budget)
        reserve += seconds * math.ceil((running + 1) / workers)
        self.out_of_time = time.monotonic() + reserve > self._deadline
        return not self.out_of_time

    @contextlib.contextmanager
    def needing_time(self) -> Iterator[None]:
        """A step without which there is no answer at all."""
        try:
            yield
        except OutOfTime:
            raise self._no_time() from None

    @contextlib.contextmanager
    def cut_short(self) -> Iterator[None]:
        """Let bracketing settle for the bursts that it has, and leave the ranges open for a resumption."""
        if all(record.outcome is Outcome.ERROR for record in self.records.values()):
            raise self._no_time()
        config, space = self.config, self.ledger.fact("space")
        self.config = config.model_copy(update={"bursts": 1})
        try:
            yield
        finally:
            self.config = config
            self.ledger.note(space=space)

    def time_notes(self) -> list[str]:
        if not self.out_of_time:
            return []
        done, total = self.swept, self.config.bursts
        stages = {DRIFT: "the runs that measure the drift", Phase.COMPARE: "the comparison of settings"}
        stage = stages.get(self._stage or "", "confirmation")
        when = f"during {stage}" if done >= total else f"after {done} of {total} bursts"
        return [f"The time budget ended the sweep {when}. `stability resume` runs the rest."]

    def _no_time(self) -> SweepError:
        return SweepError(
            f"The time budget of {self.config.time_budget_seconds:g} seconds ended before the first burst did. "
            "Go on with `stability resume --time-budget SECONDS`."
        )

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
                rule=self.rule,
            )
            for one, number in zip(settings, self._free, strict=False)
        ]
        self.pool.submit(bursts)
        return [burst.number for burst in bursts]

    def wait_for(self, numbers: Sequence[int], *, stage: str, earlier: int = 0) -> None:
        """Record replies until these bursts are in. A confirmation's progress also counts its `earlier` runs."""
        missing = list(numbers)
        while missing := [number for number in missing if number not in self.records]:
            if stage == Phase.CONFIRM:
                self.watch(
                    Tick(stage=stage, done=earlier + len(numbers) - len(missing), total=self.config.confirm_seeds)
                )
            else:
                self.watch(Tick(stage=stage, done=self.swept, total=self.config.bursts, diverged=self._diverged))
            self._record(self.pool.receive(POLL_SECONDS))

    def run_aside(self, runs: Sequence[Burst], tick: Callable[[], Tick]) -> Iterator[tuple[Record, Reply]]:
        """Run long runs that get no row among the bursts, and give each one with its final outcome as it ends."""
        peers, waiting = self.of(Phase.BRACKET, Phase.SEARCH), set(runs)
        self.pool.submit(runs)
        while waiting:
            self.watch(tick())
            for reply in self.pool.receive(POLL_SECONDS):
                if isinstance(run := reply.task, Burst) and run in waiting:
                    waiting.remove(run)
                    yield settled([Record.of(run, reply)], self.config.constant_loss, among=peers)[0], reply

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
            if record.steps_run == self.config.steps:
                self._recent_seconds.append(record.seconds)
        if all(record.outcome is Outcome.ERROR for record in self.records.values()):
            self._stop_if_hopeless()

    def _stop_if_hopeless(self) -> None:
        searched = len(self.of(Phase.SEARCH))
        if self.swept >= self.config.bursts or (self.swept >= HOPELESS_ERRORS and searched >= HOPELESS_SLICES):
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
