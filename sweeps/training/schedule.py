"""Learning-rate schedules: find the peak, move it, and make sure that a short run reaches it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from sweeps.errors import InputError
from sweeps.tasks import WARMUP_SHARE
from sweeps.training import internals
from sweeps.training.compat import accumulation_steps, keras

# The peak is sought over this many steps, which no training run exceeds.
LAST_STEP = 10**8
# Every one of the first steps is read, so that no short rise is missed. Later ones are read about 1% apart.
# The second count is for a schedule that XLA cannot compile, which is a thousand times slower to read.
EVERY_STEP, EVERY_STEP_UNCOMPILED = 2_000_000, 20_000
# A step within this share of the highest rate is the peak, so a repeating schedule's first one counts.
PEAK_TOLERANCE = 1e-3
# An attribute of the schedules that stand for a constant rate with a warm-up.
CONSTANT_MARK = "stability_sweep_constant"


@dataclass(frozen=True, kw_only=True)
class Peak:
    rate: float
    step: int  # counted from `start`
    start: int = 0  # the steps that a loaded optimizer has already made
    ends_rising: bool = False  # whether a longer run would get to a higher rate

    @property
    def cut_off(self) -> float | None:
        """The rate at which to hold a schedule in runs that are longer than the user's; None if there is no need."""
        return self.rate if self.ends_rising else None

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


def has_own_warmup(optimizer: Any) -> bool:
    """Whether a warm-up is part of the optimizer, as in a schedule-free one."""
    return isinstance(steps := getattr(optimizer, "warmup_steps", None), int) and steps > 0


def own_warmup_share(optimizer: Any, run_steps: int | None) -> float:
    """The share of its rate that such an optimizer gets to in so many more steps."""
    if run_steps is None or not has_own_warmup(optimizer):
        return 1.0
    updates = math.ceil((steps_made(optimizer) + run_steps) / accumulation_steps(optimizer))
    return min(updates / int(optimizer.warmup_steps), 1.0)


def shorten_own_warmup(optimizer: Any, steps: int, run_steps: int | None) -> Peak | None:
    """Fit into `steps` as much of its warm-up as the user's run makes. Returns what that was."""
    if not has_own_warmup(optimizer):
        return None
    peak = Peak(rate=1.0, step=round(optimizer.warmup_steps * own_warmup_share(optimizer, run_steps)))
    optimizer.warmup_steps = peak.warmup_within(steps)
    return peak


class RateTable(keras.optimizers.schedules.LearningRateSchedule):
    """`rates[i]` holds from step `starts[i]` on."""

    def __init__(self, starts: Any, rates: Any) -> None:
        self.starts, self.rates = np.array(starts, np.int64), np.array(rates, np.float32)

    def __call__(self, step: Any) -> tf.Tensor:
        passed = tf.searchsorted(self.starts[1:], tf.reshape(tf.cast(step, tf.int64), [1]), side="right")
        return tf.gather(self.rates, passed[0])

    def get_config(self) -> dict[str, Any]:
        return {"starts": self.starts.tolist(), "rates": self.rates.tolist()}


def rates_from(start: int, schedule: Any, *, compiled: bool = False) -> Callable[[Any], Any]:
    """A function from an array of steps, counted from `start`, to the schedule's rates. NaN is given as 0."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False, jit_compile=compiled)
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


def find_peak(schedule: Any, optimizer: Any, run_steps: int | None = None) -> Peak:
    """The highest rate in the optimizer's next `run_steps`, or in all that lie ahead if their number is unknown."""
    start = steps_made(optimizer)
    steps, rates = _read(schedule, start, (run_steps or LAST_STEP) - 1)
    reached = rates[steps < (run_steps or LAST_STEP)]
    highest = float(reached.max())
    step = int(steps[np.argmax(reached >= highest * (1 - PEAK_TOLERANCE))])
    if not 0 < highest < np.inf or step > LAST_STEP // 2:
        raise InputError(
            f"The learning-rate schedule has no finite, positive peak from step {start:,} on. "
            "Cap it, or compile the model with a new optimizer."
        )
    if isinstance(schedule, RateTable):  # It ends with the run, so only its last step can show a rise.
        ends_rising = steps[-1] + 1 == run_steps and np.argmax(rates) == len(rates) - 1
    else:
        ends_rising = rates.max() > highest * (1 + PEAK_TOLERANCE)
    return Peak(rate=float(f"{highest:.6g}"), step=step, start=start, ends_rising=bool(ends_rising))


def _read(schedule: Any, start: int, last: int) -> tuple[Any, Any]:
    """Steps in order, counted from `start`, among which are the schedule's highest and `last`; and their rates."""
    if isinstance(schedule, RateTable):
        return schedule.starts - start, schedule.rates

    def read(every: int, *, compiled: bool) -> tuple[Any, Any]:
        later = np.union1d(spread_steps(), [last])
        steps = np.append(np.arange(every), later[later >= every])
        with tf.device("CPU"):
            return steps, rates_from(start, schedule, compiled=compiled)(steps)

    try:
        return read(EVERY_STEP, compiled=True)
    except (tf.errors.OpError, ValueError):
        return read(EVERY_STEP_UNCOMPILED, compiled=False)


def ramp_share(step: Any, warmup_steps: Any) -> tf.Tensor:
    """The share of the rate that a warm-up of at least one step has reached."""
    return tf.clip_by_value(tf.cast(step, tf.float64) / tf.cast(warmup_steps, tf.float64), 0.0, 1.0)


@keras.saving.register_keras_serializable(package="stability_sweep")
class ScaledSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A schedule times `factor`, whose `warmup` steps from `start` on are compressed into `compressed` steps.

    Over its first `ramp` steps it is also multiplied by a line from 0 to 1. The schedule is cut off at `highest`.
    """

    def __init__(
        self,
        schedule: Any,
        factor: Any,
        warmup: int = 0,
        compressed: Any = 0,
        start: int = 0,
        ramp: int = 0,
        highest: float | None = None,
    ) -> None:
        self.schedule, self.factor, self.warmup, self.compressed = schedule, factor, warmup, compressed
        self.start, self.ramp, self.highest = start, ramp, highest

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
        if self.highest is not None:
            rate = tf.minimum(rate, self.highest)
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
            "highest": self.highest,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScaledSchedule":
        return cls(**(config | {"schedule": keras.optimizers.schedules.deserialize(config["schedule"])}))
