"""Profile a Keras workload: its own settings, which settings can take effect, and its compile mode."""

from typing import TYPE_CHECKING

import tensorflow as tf

from sweeps.config.schema import MIN_STEPS
from sweeps.errors import InputError
from sweeps.plan import CONFIRM_FACTOR
from sweeps.tasks import Profile
from sweeps.training import internals
from sweeps.training.built import OWN_LOOP_HINT, build_workload, is_stateful
from sweeps.training.mode_choice import choose_mode
from sweeps.training.streams import FUNCTION_HINT
from sweeps.workload import users_code

if TYPE_CHECKING:
    from sweeps.training.trainer import KerasTrainer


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
        mode, mode_note = choose_mode(trainer, workers)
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
    notes = [mode_note, _warmup_note(trainer), trainer.held_out.note]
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
        assumed=() if trainer.rate.own else ("learning_rate",),
        held_out=trainer.held_out.kind,
        weight_shapes=tuple(tuple(weight.shape) for weight in model.weights),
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
