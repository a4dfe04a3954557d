"""Profile a Keras workload: its own settings, which settings can take effect, and the cheaper compile mode."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import tensorflow as tf

from sweeps.config.schema import MIN_STEPS
from sweeps.errors import InputError
from sweeps.plan import CONFIRM_FACTOR, batch_sizes
from sweeps.tasks import Mode, Profile
from sweeps.training import internals
from sweeps.training.batches import Run
from sweeps.training.built import OWN_LOOP_HINT, build_workload, is_stateful
from sweeps.training.streams import FUNCTION_HINT
from sweeps.workload import users_code

if TYPE_CHECKING:
    from sweeps.training.trainer import KerasTrainer

# A mode is timed on this many steps, at a rate too small to diverge.
TIMED_STEPS = 24
TIMED_RATE = 1e-20
# Compiling a batch size with XLA takes at least about this long, so shorter sweeps need not try it.
MIN_COMPILE_SECONDS = 1.0


def inspect_trainer(trainer: "KerasTrainer", workers: int) -> Profile:
    model, source, config = trainer.built.model, trainer.built.source, trainer.config
    build_workload(trainer.build, seed=config.seed + 1, like=trainer.built, with_optimizer=False)
    updates = config.steps // (internals.inner_optimizer(model).gradient_accumulation_steps or 1)
    if updates < MIN_STEPS:
        raise InputError(
            f"With this gradient accumulation, a burst of {config.steps} steps makes {updates} updates, "
            "which shows nothing. Multiply `steps` by the optimizer's `gradient_accumulation_steps`."
        )
    measurable = trainer.yardstick is not None
    with users_code("Training the model"):
        mode, mode_note = _choose_mode(trainer, workers)
    if not trainer.clipper.gradients:
        raise InputError(
            f"`train_step` never applies gradients with `self.optimizer`, so no setting would reach it. {OWN_LOOP_HINT}"
        )

    inert = {}
    if not trainer.scaled:
        inert["init_scale"] = (
            "no trainable weight is freshly drawn at random; name the ones to scale with `init_weights`"
        )
    if is_stateful(model):
        inert["batch_size"] = "a stateful RNN keeps a state for each row of a batch"
    elif source.fixed_batch_size:
        inert["batch_size"] = f"the batches differ in shape, so they cannot be cut anew. {FUNCTION_HINT}"
    notes = [mode_note, _warmup_note(trainer)]
    if updates < config.steps:
        notes.append(f"Gradients accumulate, so a burst makes {updates} updates. The risk speaks of no more than that.")
    if not measurable:
        notes.append(
            "The loss cannot be measured outside `train_step`, so learning is judged from the training losses alone."
        )
    if not source.rows and not source.fixed_batch_size:
        notes.append(f"The data is a stream, taken to be batched by {source.own_batch_size} today.")
    gpus = [
        tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")
        for gpu in tf.config.get_visible_devices("GPU")
    ]
    return Profile(
        own=trainer.own,
        mode=mode,
        optimizer=type(internals.inner_optimizer(model)).__name__,
        clip_mode=trainer.clip_mode,
        clips_today=trainer.clips_today,
        loss_scaled=internals.inner_optimizer(model) is not model.optimizer,
        scheduled=trainer.rate.peak is not None,
        scaled=trainer.scaled,
        rows=source.rows,
        inert=inert,
        notes=tuple(note for note in notes if note),
        hardware=gpus[0] if gpus else "CPU",
    )


def _warmup_note(trainer: "KerasTrainer") -> str:
    steps = trainer.config.steps
    peak = max(filter(None, (trainer.rate.peak, trainer.own_warmup)), key=lambda peak: peak.step, default=None)
    if peak is None or peak.warmup_within(steps) == peak.step:
        return ""
    confirming = peak.warmup_within(steps * CONFIRM_FACTOR)
    also = f" and to {confirming:,} in confirmation" if confirming < peak.step else ""
    return (
        f"The warm-up of {peak.step:,} steps was compressed to {peak.warmup_within(steps):,} in bursts{also}, "
        "so that they reach the peak rate."
    )


def _choose_mode(trainer: "KerasTrainer", workers: int) -> tuple[Mode, str]:
    """The pinned mode, or the one in which a worker's share of the bursts costs less, compiling included."""
    model, config = trainer.built.model, trainer.config
    if config.jit != "auto" and not model.run_eagerly:
        try:
            _step_seconds(trainer, config.jit)
        except tf.errors.OpError as error:
            if config.jit == "graph" or not _works(trainer, "graph"):
                raise
            raise InputError(
                f"XLA cannot compile this model ({error.message.splitlines()[0][:200]}). Set `jit: graph`."
            ) from None
        return config.jit, ""
    if model.run_eagerly:
        _step_seconds(trainer, "eager")
        return "eager", "The model is compiled with `run_eagerly=True`, so bursts run eagerly, which is slow."

    steps = math.ceil(config.bursts / workers) * config.steps
    sizes = len(batch_sizes(config, trainer.own.batch_size).points)
    graph = _step_seconds(trainer, "graph")[1] * steps
    unfit = trainer.built.source.shapes_vary or trainer.loop.uses_global_randomness
    if (
        unfit
        or graph < 2 * sizes * MIN_COMPILE_SECONDS
        or not all(layer.supports_jit for layer in internals.all_layers(model))
    ):
        return "graph", ""
    try:
        compiling, step = _step_seconds(trainer, "xla")
    except tf.errors.OpError:
        return "graph", ""
    # Each batch size compiles twice: for its full batches, and for the short one that ends an epoch.
    return ("xla" if 2 * sizes * compiling + step * steps < graph else "graph"), ""


def _works(trainer: "KerasTrainer", mode: Mode) -> bool:
    try:
        _step_seconds(trainer, mode)
    except tf.errors.OpError:
        return False
    return True


def _step_seconds(trainer: "KerasTrainer", mode: Mode) -> tuple[float, float]:
    """The time that a first call spends compiling, and the time of a warm step."""
    config, source = trainer.config, trainer.built.source
    own = trainer.own.batch_size
    size = own if source.fixed_batch_size else int(batch_sizes(config, own).nearest(own) or own)
    runs: Iterator[Run] = source.runs(size, config.steps, config.seed, pad=mode == "xla")
    (first,) = itertools.islice(runs, 1)
    run = replace(first, stop=min(first.stop, TIMED_STEPS))
    trainer.loop.function(mode, clipped=False)
    seconds = []
    for repeats in (1, math.ceil(TIMED_STEPS / run.stop)):
        trainer.restart(config.seed, 1.0)
        trainer.rate.set(TIMED_RATE, config.steps)
        started = time.perf_counter()
        done = len(trainer.loop.train([run] * repeats, mode=mode, clip=None))
        seconds.append(time.perf_counter() - started)
    return seconds[0], seconds[1] / done
