"""Price a sweep without running it: time a few short runs of each kind on its own workers, if they are quick."""

import itertools
import math
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from stability import Settings
from stability.judge import label
from sweeps.answer.cost import Estimate
from sweeps.config import Config, ranges
from sweeps.config.schema import MIN_STEPS, QUICK_CHECK_STEPS
from sweeps.engine.driver import OpenPool
from sweeps.engine.forecast import BURST_SHARE, Prices, Work, long_steps, swept_sizes
from sweeps.engine.runs import POLL_SECONDS
from sweeps.folder import SweepFolder
from sweeps.project.job import Job
from sweeps.system.processes import stopping_on_signals
from sweeps.tasks import Burst, Inspect, Phase, Profile, Reply, Task, Tick, Watcher, raise_failure
from sweeps.workers.pool import Pool

# A timed run takes about this long, unless that is under so many steps. Its rate is too small to diverge.
TIMED_SECONDS, MIN_TIMED_STEPS, TIMED_RATE = 1.0, 10, 1e-20
# From this time for a step, timed runs would take minutes. The few steps that inspecting has timed must then do.
SLOW_STEP_SECONDS = 0.1
# Such a step nearly fills its device, so its time is taken to grow with this power of the batch size.
SLOW_BATCH_POWER = 0.75
# The probes of a Keras model's run cost about as much as training on this many rows.
PROBES_WORTH = 400
# `fit` takes up to this many steps in one call, if they divide the run's length.
ROUND_STEPS = 50
# On two cores, the opening checks' tracing, the fits and publishing take about this long, whatever the model.
FIXED_SECONDS = 7.0
# The opening checks train for an epoch, or for about this share of their time. A stream is taken to be this long.
CHECK_SHARE, STREAM_STEPS = 0.6, 500


@dataclass(frozen=True, kw_only=True)
class _Timing:
    """Of one kind of run, in seconds."""

    warming: float  # what a worker's first one takes more
    start: float
    step: float

    def of(self, steps: float) -> float:
        return self.start + steps * self.step


def estimate(job: Job, *, watcher: Watcher, open_pool: OpenPool) -> Estimate:
    started = time.monotonic()
    with (
        stopping_on_signals(),
        tempfile.TemporaryDirectory(prefix="stability-estimate-") as folder,
        open_pool(job, SweepFolder(Path(folder))) as opened,
    ):
        timer = _Timer(job.config, opened, watcher)
        return _priced(job.config, timer, opening=time.monotonic() - started)


def _priced(config: Config, timer: "_Timer", *, opening: float) -> Estimate:
    profile, pool = timer.profile, timer.pool
    own, sizes, long = ranges.own_slice(config, profile), swept_sizes(config, profile), long_steps(config, profile)
    others = [replace(own, batch_size=size) for size in sizes if size != own.batch_size]
    has_trial = config.remedies and config.confirm_seeds and "learning_rate" not in profile.assumed
    timer.expect(1 + len(others) + bool(config.confirm_seeds))
    usual = timer.time(Phase.SEARCH, own, config.steps)
    bursts = [timer.time(Phase.SEARCH, one, config.steps, like=usual) for one in others]
    bursts += [usual] if own.batch_size in sizes else []
    confirming = timer.time(Phase.CONFIRM, own, long) if config.confirm_seeds else usual
    tries = has_trial and not timer.is_slow
    trial = timer.run(Phase.SEARCH, own, own.warmup_steps + config.steps).trace if tries else None
    unsafe = bool(trial and label(trial).diverged)

    prices = Prices(
        burst=statistics.mean(one.of(BURST_SHARE * config.steps) for one in bursts),
        short_burst=statistics.mean(one.of(config.short_steps) for one in bursts),
        long_run=usual.of(long),
        confirmation=confirming.of(long),
    )
    epoch = math.ceil(profile.rows / own.batch_size) if profile.rows else STREAM_STEPS
    in_time = CHECK_SHARE * config.diagnose_seconds / confirming.step
    checks = 0 if profile.own_loop else round(min(epoch, in_time, QUICK_CHECK_STEPS if config.quick else epoch))
    work = Work.of(config, profile, own_is_safe=not unsafe, checked=timer.inspected + checks)
    workers = pool.workers_worth_using(work.seconds(prices))
    warming = sum(one.warming for one in (*bursts, *([confirming] if config.confirm_seeds else [])))
    joining = opening if workers > pool.working else 0.0
    seconds = opening + joining + warming + checks * confirming.step + work.seconds(prices) / workers + FIXED_SECONDS
    share = min((config.time_budget_seconds or math.inf) / seconds, 1.0)
    return Estimate(
        steps=round(share * (work.steps(config, profile) + timer.inspected + checks)),
        seconds=round(share * seconds, 1),
        workers=workers,
        counts_remedies=unsafe,
        steps_trained=timer.steps,
        config=config,
    )


class _Timer:
    def __init__(self, config: Config, pool: Pool, watcher: Watcher) -> None:
        self.pool, self._numbers = pool, itertools.count()
        self._show, self._tick = watcher, Tick(stage="preflight")
        raise_failure(reply := self._ask(Inspect(workers=pool.working)))
        assert reply.profile
        ranges.refuse_inert(config, reply.profile)
        self.profile: Profile = reply.profile
        self.steps = self.inspected = reply.checked.steps
        self._step_seconds = reply.profile.step_seconds or reply.seconds / max(reply.checked.steps, 1)
        self.is_slow = self._step_seconds >= SLOW_STEP_SECONDS

    def expect(self, timings: int) -> None:
        self._tick = Tick(stage="estimate", total=timings)

    def time(self, phase: Phase, settings: Settings, most: int, *, like: _Timing | None = None) -> _Timing:
        timing = self._scaled(settings) if self.is_slow else self._measured(phase, settings, most, like)
        self._tick = replace(self._tick, done=self._tick.done + 1)
        return timing

    def _scaled(self, settings: Settings) -> _Timing:
        rows, own_rows = map(self.profile.rows_per_step, (settings, self.profile.own))
        start = 0.0 if self.profile.own_loop else self._step_seconds * PROBES_WORTH / own_rows
        return _Timing(warming=0.0, start=start, step=self._step_seconds * (rows / own_rows) ** SLOW_BATCH_POWER)

    def _measured(self, phase: Phase, settings: Settings, most: int, like: _Timing | None) -> _Timing:
        """Two lengths tell a run's start from its steps. One will do if it starts `like` another."""
        settings = replace(settings, learning_rate=TIMED_RATE, warmup_steps=0)
        steps = max(math.ceil(TIMED_SECONDS / self._step_seconds), MIN_TIMED_STEPS)
        steps = min(steps - steps % ROUND_STEPS or steps, most)
        warming, seconds = self._cold_and_warm(phase, settings, steps)
        start = like.start if like else 0.0
        if not like and MIN_STEPS < steps < most:
            _, short = self._cold_and_warm(phase, settings, MIN_STEPS)
            start = short - MIN_STEPS * max(seconds - short, 0.0) / (steps - MIN_STEPS)
        start = min(max(start, 0.0), seconds * (1 - 1 / steps))
        return _Timing(warming=warming, start=start, step=(seconds - start) / steps)

    def _cold_and_warm(self, phase: Phase, settings: Settings, steps: int) -> tuple[float, float]:
        """What a worker's first such run takes more than its second, and what that takes."""
        cold: dict[str, float] = {}
        while (reply := self.run(phase, settings, steps)).worker not in cold:
            cold[reply.worker] = reply.seconds
        if reply.failure and not reply.failure.out_of_memory:
            raise_failure(reply)
        return max(cold[reply.worker] - reply.seconds, 0.0), reply.seconds

    def run(self, phase: Phase, settings: Settings, steps: int) -> Reply:
        number, mode = next(self._numbers), self.profile.mode
        reply = self._ask(Burst(number=number, phase=phase, settings=settings, seed=number, steps=steps, mode=mode))
        self.steps += len(reply.trace.losses) if reply.trace else 0
        return reply

    def _ask(self, task: Task) -> Reply:
        self.pool.submit([task])
        while True:
            self._show(self._tick)
            if replies := self.pool.receive(POLL_SECONDS):
                return replies[0]
