"""What is left of a sweep, in steps and in seconds."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace

from stability import Outcome
from sweeps.answer.long_runs import seeds_to_confirm
from sweeps.config import Config, ranges
from sweeps.engine.spending import FULL_EVERY, search_steps
from sweeps.folder import Record
from sweeps.tasks import CONFIRM_FACTOR, SWEPT, Phase, Profile, Tick

# Bursts that diverge end early, so on average a burst makes about this share of its steps.
BURST_SHARE = 0.85
# A comparison usually has this many runs, those of its finalists included.
USUAL_COMPARED_RUNS = 6
# Unsafe settings usually get this many remedies besides the lower rate, and a warm-up this many bursts' steps.
USUAL_REMEDIES, USUAL_WARMUP_BURSTS = 1.5, 30
# Until bursts have been timed, a step's time is taken to grow with this power of the batch size: between the 0 of an
# idle card and the 1 of a full one.
BATCH_POWER = 0.5
# The prices are the medians of this many of the latest runs.
RECENT_RUNS = 32
# A worker's first bursts trace and compile. The median of this many passes over such a one, which could start Ray.
MIN_TIMED_RUNS = 3


@dataclass(frozen=True, kw_only=True)
class Prices:
    """A worker's seconds for one run of each kind."""

    burst: float
    short_burst: float
    long_run: float  # in the bursts' own loop
    confirmation: float


@dataclass(frozen=True, kw_only=True)
class Work:
    """Numbers of runs."""

    bursts: float = 0
    short_bursts: float = 0  # on average, one makes about the steps of its patience
    long_runs: float = 0
    confirmations: float = 0

    @classmethod
    def of(
        cls, config: Config, profile: Profile | None = None, *, own_is_safe: bool = True, checked: int = 0
    ) -> "Work":
        """That of a whole sweep, after the `checked` steps of its opening checks."""
        compares = bool(config.confirm_seeds and config.compare_seeds)
        remedies = USUAL_REMEDIES * (config.remedies and not own_is_safe)
        round_steps = BURST_SHARE * config.steps + (FULL_EVERY - 1) * config.short_steps
        full = search_steps(config, checked) / round_steps if config.short_steps else config.bursts
        confirmations, compared = config.confirm_seeds, USUAL_COMPARED_RUNS
        if config.long_run_steps and confirmations:
            steps = long_steps(config, profile)
            confirmations = seeds_to_confirm(config, steps)
            compared = min(max(config.long_run_steps // steps - confirmations, 0), compared)
        return cls(
            bursts=full + (min(USUAL_WARMUP_BURSTS, config.bursts) if remedies else 0),
            short_bursts=(FULL_EVERY - 1) * full if config.short_steps else 0,
            long_runs=(compared + remedies if compares else 0) + config.drift_runs,
            confirmations=(1 + remedies) * confirmations,
        )

    @classmethod
    def left(cls, config: Config, tick: Tick, profile: Profile | None = None) -> "Work":
        """What follows this point. A remedy counts only once it is being tried."""
        whole, runs = cls.of(config, profile), max((tick.total or 0) - tick.done, 0)
        stages: dict[str, Work] = {
            Phase.COMPARE: replace(whole, bursts=0, short_bursts=0, long_runs=runs + config.drift_runs),
            Phase.WARMUP: replace(whole, bursts=2 * runs, short_bursts=0, long_runs=config.drift_runs),
            Phase.CONFIRM: cls(confirmations=runs, long_runs=config.drift_runs),
            Phase.DRIFT: cls(long_runs=runs),
        }
        share = max(1 - tick.done / (whole.bursts + whole.short_bursts), 0.0)
        return stages.get(
            tick.stage, replace(whole, bursts=share * whole.bursts, short_bursts=share * whole.short_bursts)
        )

    def steps(self, config: Config, profile: Profile) -> int:
        warmup = statistics.mean(config.space.warmup_steps.points) if config.space.warmup_steps else 0
        long_runs = self.long_runs + self.confirmations - config.drift_runs
        return round(
            self.bursts * (BURST_SHARE * config.steps + warmup)
            + self.short_bursts * (config.short_steps + warmup)
            + long_runs * long_steps(config, profile)
            + config.drift_runs * CONFIRM_FACTOR * config.steps
        )

    def seconds(self, prices: Prices) -> float:
        """For one worker."""
        bursts = self.bursts * prices.burst + self.short_bursts * prices.short_burst
        return bursts + self.long_runs * prices.long_run + self.confirmations * prices.confirmation


def long_steps(config: Config, profile: Profile | None) -> int:
    """Those of a long run at the user's own settings; without a profile, the most that it can have."""
    return profile.long_steps(profile.own, config.steps) if profile else CONFIRM_FACTOR * config.steps


def swept_sizes(config: Config, profile: Profile) -> list[int]:
    own = profile.own.batch_size
    return [own] if "batch_size" in profile.inert else [int(size) for size in ranges.batch_sizes(config, own).points]


class Timings:
    """The prices that a running sweep's own runs show, and before there are any, those that its profile suggests."""

    def __init__(self, config: Config, records: Iterable[Record]) -> None:
        self._config = config
        self._bursts: list[Record] = []
        self._confirmations: list[float] = []
        self._warmed: set[tuple[str, int]] = set()
        for record in records:
            self.learn(record)

    def learn(self, record: Record) -> None:
        burst = record.burst
        if burst.phase is Phase.CONFIRM and record.steps_run == burst.steps:
            self._confirmations.append(record.seconds)
        elif burst.phase in SWEPT and not record.failure:
            # A worker's first burst of each size compiles.
            if (key := (record.worker, burst.settings.batch_size)) in self._warmed or burst.mode != "xla":
                self._bursts = [*self._bursts[1 - RECENT_RUNS :], record]
            self._warmed.add(key)

    def prices(self, profile: Profile) -> Prices | None:
        """None while nothing has been timed."""
        own, steps = profile.own.batch_size, self._config.steps
        sizes = swept_sizes(self._config, profile)
        step = {size: profile.step_seconds * (size / own) ** BATCH_POWER for size in (own, *sizes)}
        timed: dict[int, list[float]] = {}
        for record in self._bursts:
            if record.steps_run == record.burst.steps or (record.burst.patience and record.outcome is Outcome.STABLE):
                timed.setdefault(record.burst.settings.batch_size, []).append(record.seconds / record.steps_run)
        if profile.step_seconds:
            timed = {size: seconds for size, seconds in timed.items() if len(seconds) >= MIN_TIMED_RUNS}
        for size in step if timed else ():
            nearest = min(timed, key=lambda other, size=size: abs(math.log(other / size)))  # type: ignore[misc]
            step[size] = statistics.median_low(timed[nearest]) * (size / nearest) ** BATCH_POWER
        if not step[own]:
            return None
        long_run = step[own] * long_steps(self._config, profile)
        return Prices(
            burst=BURST_SHARE * steps * statistics.mean(step[size] for size in sizes),
            short_burst=self._config.short_steps * statistics.mean(step[size] for size in sizes),
            long_run=long_run,
            confirmation=statistics.median(self._confirmations[-RECENT_RUNS:] or [long_run]),
        )
