"""Number a sweep's runs, send them to workers, and record each answer once."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from stability import Outcome, Settings
from stability.comparison import training_losses
from sweeps.config import Config
from sweeps.engine.clock import Clock
from sweeps.engine.forecast import Timings, Work
from sweeps.errors import InputError, SweepError
from sweeps.folder import Ledger, Record, settled
from sweeps.tasks import CONFIRM_FACTOR, SWEPT, WARMUP_SHARE, Burst, Mode, Phase, Reply, Task, Tick
from sweeps.workers.pool import Pool

POLL_SECONDS = 0.25
# When so many bursts have all ended in an error, some of them in other slices than bracketing's, the rest would too.
HOPELESS_ERRORS, HOPELESS_SLICES = 6, 3
# A burst's cost is the median of this many, which passes over those that traced the model.
RECENT_BURSTS = 15
# A run's seed follows from its number. These phases count apart, so that they do not change the bursts' seeds.
FIRST_NUMBERS = {Phase.DRIFT: 10**7, Phase.COMPARE: 2 * 10**7, Phase.WARMUP: 3 * 10**7}


class Runs:
    """The runs of a sweep under way. Those in the ledger count as done, so resuming is starting again."""

    def __init__(self, config: Config, ledger: Ledger, pool: Pool, clock: Clock) -> None:
        self._config, self._ledger, self._clock = config, ledger, clock
        self._pool = pool
        self.records = {record.burst.number: record for record in ledger.records(*Phase)}
        self.swept = len(self.of(*SWEPT))
        self._diverged = sum(record.outcome.diverged for record in self.of(*SWEPT))
        self._recent_seconds: deque[float] = deque(maxlen=RECENT_BURSTS)
        self._timings, self._profile = Timings(config, self.records.values()), ledger.facts.profile
        self._numbers = {first: itertools.count(first) for first in (0, *FIRST_NUMBERS.values())}

    @property
    def workers(self) -> int:
        return self._pool.workers

    @property
    def all_crashed(self) -> bool:
        return all(record.outcome is Outcome.ERROR for record in self.records.values())

    @property
    def compare_seeds(self) -> int:
        """A sweep without long runs compares nothing. Nor can losses that need not fall be compared."""
        has_measure = not (self._profile and self._profile.loss_may_rise)
        return self._config.compare_seeds if self._config.confirm_seeds and has_measure else 0

    def has_time_for(self, bursts: int) -> bool:
        """Whether so many more bursts leave time for confirming the answer."""
        if self._config.time_budget_seconds is None or not self._recent_seconds:
            return True
        long_runs = self._long_runs(0) + self._config.drift_runs
        seconds = statistics.median(self._recent_seconds)
        return self._clock.allows(bursts=bursts, long_runs=long_runs, workers=self._pool.working, burst_seconds=seconds)

    def has_time_to_compare(self, rivals: int) -> bool:
        """Whether comparing so many settings leaves time for the confirmation, which matters more."""
        rounds = math.ceil(self._long_runs(rivals) / self._pool.working)
        return self._clock.has(rounds * CONFIRM_FACTOR * statistics.median(self._recent_seconds or [0]))

    def _long_runs(self, rivals: int) -> int:
        """Those that are to be expected, each counted as one of full length."""
        config = self._config
        most = math.ceil(config.long_run_steps / (CONFIRM_FACTOR * config.steps)) or math.inf
        return int(min(rivals + 2 * self.compare_seeds + config.confirm_seeds, most))

    def of(self, *phases: Phase) -> list[Record]:
        """The recorded runs of these phases, in order, each with the outcome that its own trace gave."""
        return [record for _, record in sorted(self.records.items()) if record.burst.phase in phases]

    def settled(self, *phases: Phase) -> list[Record]:
        """The same, with their final outcomes."""
        return settled(self.of(*phases), self._config.constant_loss, among=self.of(*SWEPT))

    def next_number(self, phase: Phase) -> int:
        return next(number for number in self._numbers[FIRST_NUMBERS.get(phase, 0)] if number not in self.records)

    def launch(
        self, phase: Phase, settings: Iterable[Settings], *, steps: int, mode: Mode, patience: int = 0
    ) -> list[int]:
        return self.submit([self.numbered(phase, one, steps=steps, mode=mode, patience=patience) for one in settings])

    def numbered(self, phase: Phase, settings: Settings, *, steps: int, mode: Mode, patience: int = 0) -> Burst:
        """A new run with a seed of its own, whose `steps` count from the end of the warm-up."""
        number, profile = self.next_number(phase), self._profile or self._ledger.facts.profile
        own_climb = min(profile.own_warmup, math.ceil(WARMUP_SHARE * steps)) if profile else 0
        return Burst(
            number=number,
            phase=phase,
            settings=settings,
            seed=burst_seed(self._config.seed, number),
            steps=settings.warmup_steps + steps,
            mode=mode,
            patience=patience,
            climb=settings.warmup_steps + own_climb if patience else 0,
        )

    def submit(self, runs: Sequence[Burst]) -> list[int]:
        """Start runs, and return their numbers."""
        self._pool.submit(runs)
        return [run.number for run in runs]

    def wait_for(self, numbers: Sequence[int], *, stage: Phase, earlier: int = 0, total: int | None = None) -> None:
        """Record replies until these runs are in. After the search, progress is these and `earlier` ones of `total`."""
        missing = list(numbers)
        while missing := [number for number in missing if number not in self.records]:
            if stage in SWEPT:
                tick = Tick(stage=stage, done=self.swept, total=self._expected_bursts(), diverged=self._diverged)
            else:
                done = earlier + len(numbers) - len(missing)
                tick = Tick(stage=stage, done=done, total=max(total or 0, earlier + len(numbers)))
            self._waiting(tick)
            self.record(self._pool.receive(POLL_SECONDS))

    def _expected_bursts(self) -> int:
        """A search with short bursts ends before it has run all of `bursts`."""
        whole = Work.of(self._config)
        return min(self._config.bursts, max(round(whole.bursts + whole.short_bursts), self.swept + 1))

    def ask(self, task: Task, *, stage: str) -> Reply:
        self._pool.submit([task])
        while True:
            self._clock.waiting(Tick(stage=stage))
            for reply in self._pool.receive(POLL_SECONDS):
                if reply.task == task:
                    return reply

    def _waiting(self, tick: Tick) -> None:
        """Show the progress with the time that is left, which the pool hears of too."""
        self._profile = self._profile or self._ledger.facts.profile
        if self._profile and (prices := self._timings.prices(self._profile)):
            self._pool.expect(seconds := Work.left(self._config, tick, self._profile).seconds(prices))
            tick = replace(tick, seconds_left=seconds / self._pool.working)
        self._clock.waiting(tick)

    def record(self, replies: Sequence[Reply]) -> None:
        fresh = {r.task.number: (self._record_of(r.task, r), r.trace) for r in replies if isinstance(r.task, Burst)}
        finished = [pair for number, pair in fresh.items() if number not in self.records]
        if not finished:
            return
        self._ledger.add(finished)
        for record, _ in finished:
            self.records[record.burst.number] = record
            self._timings.learn(record)
            if record.burst.phase in SWEPT:
                self.swept += 1
                self._diverged += record.outcome.diverged
                if record.steps_run == record.burst.steps:
                    self._recent_seconds.append(record.seconds)
        if self.all_crashed:
            self._stop_if_hopeless()

    def _record_of(self, run: Burst, reply: Reply) -> Record:
        record = Record.of(run, reply)
        if run.phase is not Phase.COMPARE or not reply.trace or record.outcome is Outcome.NON_FINITE:
            return record
        held_out = self._profile and self._profile.held_out
        losses = reply.held_out_losses if held_out else training_losses(reply.trace.losses)
        return replace(record, checkpoint_losses=losses if all(map(math.isfinite, losses)) else ())

    def _stop_if_hopeless(self) -> None:
        searched = len(self.of(Phase.SEARCH))
        if self.swept >= self._config.bursts or (self.swept >= HOPELESS_ERRORS and searched >= HOPELESS_SLICES):
            failure = next(record.failure for record in self.records.values() if record.failure)
            if failure.bad_input:
                raise InputError(failure.message)
            raise SweepError(
                f"All {len(self.records)} bursts ended in an error. The first:\n{failure.traceback or failure.message}"
            )


def burst_seed(sweep_seed: int, number: int) -> int:
    return int(np.random.SeedSequence([sweep_seed, number]).generate_state(1)[0] % 2**31)
