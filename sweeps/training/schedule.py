"""Learning-rate schedules: find the peak, move it, and make sure that a short run reaches it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from sweeps.errors import InputError
from sweeps.training import internals
from sweeps.training.compat import accumulation_steps, keras

# The peak is sought over this many steps, which no training run exceeds.
LAST_STEP = 10**8
# A step within this share of the highest rate is the peak, so a repeating schedule's first one counts.
PEAK_TOLERANCE = 1e-3
# A run spends at most this share of its steps warming up. Judging inside the warm-up overstates the limit.
WARMUP_SHARE = 0.5
# An attribute of the schedules that stand for a constant rate with a warm-up.
CONSTANT_MARK = "stability_sweep_constant"


@dataclass(frozen=True, kw_only=True)
class Peak:
    rate: float
    step: int  # counted from `start`
    start: int = 0  # the steps that a loaded optimizer has already made

    def warmup_within(self, steps: int) -> int:
        """The step at which a run of `steps` reaches the peak."""
        return min(self.step, int(steps * WARMUP_SHARE))


def schedule_of(optimizer: Any) -> Any | None:
    """The optimizer's schedule; None for a constant rate."""
    rate = internals.given_rate(optimizer)
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return rate
    if callable(rate):
        raise InputError(
            "The learning rate is a plain function, so its peak is unknown. Give a number or a `LearningRateSchedule`."
        )
    return None


def users_schedule(optimizer: Any) -> Any | None:
    """The same, but None also for a constant rate that we gave a warm-up."""
    return None if hasattr(schedule := schedule_of(optimizer), CONSTANT_MARK) else schedule


def shorten_own_warmup(optimizer: Any, steps: int) -> Peak | None:
    """Fit a warm-up that is part of the optimizer, as in a schedule-free one, into a run. Returns what it was."""
    if not isinstance(getattr(optimizer, "warmup_steps", None), int):
        return None
    peak = Peak(rate=1.0, step=optimizer.warmup_steps)
    optimizer.warmup_steps = peak.warmup_within(steps)
    return peak


def rates_from(start: int, schedule: Any) -> Callable[[Any], Any]:
    """A function from an array of steps, counted from `start`, to the schedule's rates. NaN is given as 0."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False)
    def rates(steps: tf.Tensor) -> tf.Tensor:
        return tf.map_fn(
            lambda step: tf.cast(schedule(start + step), tf.float64), steps, fn_output_signature=tf.float64
        )

    traced = rates.get_concrete_function()  # Tracing by a call makes TensorFlow warn of retracing.
    return lambda steps: np.nan_to_num(traced(tf.constant(steps, tf.int64)).numpy(), nan=0.0)


def spread_steps() -> Any:
    """Steps from 0 to the last, close together at first and then about 1% apart."""
    return np.unique(np.geomspace(1, LAST_STEP, 1500).astype(np.int64)) - 1


def steps_made(optimizer: Any) -> int:
    return int(np.asarray(optimizer.iterations)) * accumulation_steps(optimizer)


def find_peak(schedule: Any, optimizer: Any) -> Peak:
    """The highest rate that still lies ahead of the optimizer."""
    start = steps_made(optimizer)
    rates, steps = rates_from(start, schedule), spread_steps()
    for _ in range(3):
        values = rates(steps)
        rises = np.flatnonzero(np.diff(values, prepend=-1) > 0)
        tops = rises[values[rises] >= np.append(values, -1)[rises + 1]]
        near = [np.linspace(steps[max(top - 1, 0)], steps[min(top + 1, len(steps) - 1)], 65) for top in tops[:16]]
        searched, steps = steps, np.unique(np.concatenate([steps, *near]).astype(np.int64))
    step = int(searched[np.argmax(values >= values.max() * (1 - PEAK_TOLERANCE))])
    if not 0 < values.max() < np.inf or step > LAST_STEP // 2:
        raise InputError(
            f"The learning-rate schedule has no finite, positive peak from step {start:,} on. "
            "Cap it, or compile the model with a new optimizer."
        )
    return Peak(rate=float(f"{values.max():.6g}"), step=step, start=start)


def ramp_share(step: Any, warmup_steps: Any) -> tf.Tensor:
    """The share of the rate that a warm-up of at least one step has reached."""
    return tf.clip_by_value(tf.cast(step, tf.float64) / tf.cast(warmup_steps, tf.float64), 0.0, 1.0)


@keras.saving.register_keras_serializable(package="stability_sweep")
class ScaledSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A schedule times `factor`, whose `warmup` steps from `start` on are compressed into `compressed` steps.

    Over its first `ramp` steps it is also multiplied by a line from 0 to 1.
    """

    def __init__(
        self, schedule: Any, factor: Any, warmup: int = 0, compressed: Any = 0, start: int = 0, ramp: int = 0
    ) -> None:
        self.schedule, self.factor, self.warmup, self.compressed = schedule, factor, warmup, compressed
        self.start, self.ramp = start, ramp

    def __call__(self, step: Any) -> tf.Tensor:
        factor = self.factor
        if self.ramp:
            factor *= ramp_share(tf.cast(step, tf.int64) - self.start, self.ramp)
        if self.warmup:
            now, compressed = tf.cast(step, tf.int64) - self.start, tf.cast(self.compressed, tf.int64)
            sped_up = now * self.warmup // tf.maximum(compressed, 1)
            step = tf.cast(
                self.start + tf.where(now < compressed, sped_up, now - compressed + self.warmup),
                tf.convert_to_tensor(step).dtype,
            )
        rate = tf.convert_to_tensor(self.schedule(step))
        return rate * tf.cast(factor, rate.dtype)

    def get_config(self) -> dict[str, Any]:
        schedule = keras.optimizers.schedules.serialize(self.schedule)
        return {
            "schedule": schedule,
            "factor": self.factor,
            "warmup": self.warmup,
            "compressed": self.compressed,
            "start": self.start,
            "ramp": self.ramp,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScaledSchedule":
        return cls(**(config | {"schedule": keras.optimizers.schedules.deserialize(config["schedule"])}))
