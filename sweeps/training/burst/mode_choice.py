"""Choose the compile mode in which a worker's share of a sweep costs least, compiling included."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import tensorflow as tf

from sweeps.config.ranges import batch_sizes
from sweeps.errors import InputError
from sweeps.system.memory import is_out_of_memory
from sweeps.tasks import Burst, Mode, Phase
from sweeps.training import internals
from sweeps.training.burst.fit_program import FitProgram
from sweeps.training.burst.record import ends_finite
from sweeps.training.burst.recorded_run import RecordedRun

# A mode is tried at a rate too small to diverge.
TRIED_RATE = 1e-20
# The steps of a trial's calls. The first ones warm it up, and a small model's burst has two graphs to warm. The others
# are timed. They are few, because the news of the sweep's first burst waits for them.
WARMING_CALLS, TIMED_CALLS = (1, 1), (2, 16, 44)
# Once a timed call has lasted this long, its own cost weighs little, and no longer one follows.
TIMED_SECONDS = 0.5
# XLA saves at most about this share of a step.
MAX_SAVING = 0.75
# Compiling a batch shape with XLA takes at least about this long, and this many times as long as readying graph mode.
# Shorter sweeps need not try it.
MIN_COMPILE_SECONDS, MIN_COMPILE_FACTOR = 1.0, 3.0


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What a mode costs each worker, in seconds."""

    once: float  # tracing, and in graph mode optimizing the graph
    per_shape: float  # compiling for one shape of batch
    per_step: float

    def total(self, *, shapes: int, steps: int) -> float:
        return self.once + shapes * self.per_shape + steps * self.per_step


def choose_mode(program: FitProgram, workers: int) -> tuple["ModeTrial", str]:
    """The trial of the pinned mode or the cheaper one, and a note for the user. It raises if the model cannot train."""
    model, config = program.built.model, program.config
    if model.run_eagerly:
        note = "The model is compiled with `run_eagerly=True`, so bursts run eagerly, which is slow."
        return ModeTrial(program, "eager"), note
    if config.jit != "auto":
        return _try_pinned(program, config.jit), ""
    if program.why_plain:  # The plain loop keeps the user's own mode.
        return (_try_xla(program) if model.jit_compile else None) or ModeTrial(program, "graph"), ""

    try:
        graph = ModeTrial(program, "graph")
    except tf.errors.OpError as error:
        # Some operations have a kernel only under XLA, which Keras turns on by itself wherever there is a GPU.
        if not (model.jit_compile and (xla := _try_xla(program))):
            raise
        return xla, f"Bursts ran under XLA, as your model does, since graph mode raises {type(error).__name__}."
    unfit = program.built.source.shapes_vary or program.loop.uses_global_randomness
    if unfit or not all(getattr(layer, "supports_jit", True) for layer in internals.all_layers(model)):
        return graph, ""
    steps, shapes = math.ceil(config.bursts_worth / workers) * config.steps, _shapes(program)
    compiling = max(MIN_COMPILE_SECONDS, MIN_COMPILE_FACTOR * graph.cost.once)
    may_pay = MAX_SAVING * steps * graph.cost.per_step > shapes * compiling
    trials = [graph, xla] if may_pay and (xla := _try_xla(program)) else [graph]
    return min(trials, key=lambda trial: trial.cost.total(shapes=shapes, steps=steps)), ""


def _try_pinned(program: FitProgram, mode: Mode) -> "ModeTrial":
    users_xla = program.built.model.jit_compile  # The plain loop overwrites it.
    try:
        return ModeTrial(program, mode)
    except tf.errors.OpError as error:
        if is_out_of_memory(error):
            raise
        if mode == "graph":
            if users_xla and _try_xla(program):
                raise InputError(
                    "This model trains under XLA, and raises in graph mode. Set `jit: xla` in a config file."
                ) from None
            raise
        ModeTrial(program, "graph")  # A model that cannot train at all raises here.
        cause = error.message.splitlines()[0][:200]
        raise InputError(f"XLA cannot compile this model ({cause}). Set `jit: graph` in a config file.") from None


def _try_xla(program: FitProgram) -> "ModeTrial | None":
    try:
        return ModeTrial(program, "xla")
    except tf.errors.OpError:
        return None


def _shapes(program: FitProgram) -> int:
    """How many shapes of batch a sweep has: one for each batch size, and one if a burst reaches a short batch."""
    source, config, own = program.built.source, program.config, program.own.batch_size
    sizes = [own] if source.fixed_batch_size else [int(size) for size in batch_sizes(config, own).points]
    return sum(_shapes_at(program, size) for size in sizes)


def _shapes_at(program: FitProgram, size: int) -> int:
    if (rows := program.built.source.rows) is None:
        return 2  # a stream's length is not known
    return 2 if size < rows < size * program.config.steps and rows % size else 1


class ModeTrial:
    """Traces a mode and times a few steps in it, on the start of a burst. Later bursts reuse what they compile.

    `step_seconds` is a step's time by the wall clock, its input included.
    """

    def __init__(self, program: FitProgram, mode: Mode) -> None:
        self.mode: Mode = mode
        config, source, own = program.config, program.built.source, program.own.batch_size
        size = own if source.fixed_batch_size else int(batch_sizes(config, own).nearest(own) or own)
        settings = replace(program.own, learning_rate=TRIED_RATE, batch_size=size, clip=None)
        burst = Burst(number=0, phase=Phase.BRACKET, settings=settings, seed=config.seed, steps=config.steps, mode=mode)
        tracing = 0.0 if program.why_plain else _seconds(lambda: program.compiled_loop.step(mode, clipped=False))
        with program.begin(burst) as run:
            calls = list(_timed_calls(run, config.steps))
        program.checked.extend([size] * len(run.losses))

        warming, timed = calls[: len(WARMING_CALLS)], calls[len(WARMING_CALLS) :] or calls
        per_step = min(call.seconds / call.steps for call in timed)
        compiling = sum(max(call.seconds - per_step, 0.0) for call in warming)
        self.step_seconds = min(call.wall_seconds / call.steps for call in timed)
        if mode == "xla":
            shapes = _shapes_at(program, size) if source.resident else 1
            self.cost = Cost(once=tracing, per_shape=compiling / shapes, per_step=per_step)
        else:
            self.cost = Cost(once=tracing + compiling, per_shape=0.0, per_step=per_step)


@dataclass(frozen=True, kw_only=True)
class _TimedCall:
    steps: int
    seconds: float  # on an idle machine
    wall_seconds: float


def _timed_calls(run: RecordedRun, most: int) -> Iterator[_TimedCall]:
    """Calls of more and more steps, until one has lasted long enough, or a step is not finite."""
    for index, steps in enumerate((*WARMING_CALLS, *TIMED_CALLS)):
        done, started = len(run.losses), time.perf_counter()
        seconds = _seconds(partial(run.train_to, min(done + steps, most)))
        wall = time.perf_counter() - started
        yield _TimedCall(steps=len(run.losses) - done, seconds=seconds, wall_seconds=wall)
        is_enough = index >= len(WARMING_CALLS) and wall >= TIMED_SECONDS
        if is_enough or len(run.losses) == most or not ends_finite(run.record):
            return


def _seconds(work: Callable[[], object]) -> float:
    """How long `work` would take on an idle machine.

    Other processes are starting meanwhile, which stretches the wall clock; several threads stretch the CPU time.
    So the lesser counts. A GPU's work shows only on the wall clock.
    """
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return wall if tf.config.get_visible_devices("GPU") else min(wall, cpu)
