"""A confirmation run: a new model from `build`, the settings applied, and plain `model.fit`."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from stability import Trace
from stability.outcome import LEARNED_GAIN, gain
from sweeps.tasks import Burst
from sweeps.training.burst.close_look import first_groups, looked_at
from sweeps.training.burst.loop import step_loss
from sweeps.training.burst.observer import Observer
from sweeps.training.burst.plain_loop import untuned
from sweeps.training.burst.probe import Yardstick
from sweeps.training.compat import keras, raw
from sweeps.training.data.arrays import ArraySource
from sweeps.training.model.built import Built
from sweeps.training.model.clipping import NOTHING_MEASURED

# A return to Python costs `fit` several of a small model's steps, so it takes up to this many in one execution.
MAX_EXECUTION_STEPS = 50


class _Recorder(keras.callbacks.Callback):
    """Keeps each step's own loss, and ends training after `steps` or at a non-finite loss."""

    def __init__(self, model: keras.Model, steps: int, at_end: Callable[[list[float]], None]) -> None:
        super().__init__()
        self._steps, self._at_end = steps, at_end
        self._losses: list[float] = []
        self._latest = latest = tf.Variable(tf.zeros(model.steps_per_execution))
        train_step = model.train_step

        def recorded_step(data: Any) -> Any:
            model.reset_metrics()  # otherwise the loss that a step reports is a running mean
            logs = train_step(data)
            latest.assign(tf.concat([latest[1:], [step_loss(logs)]], axis=0))
            return logs

        model.train_step = recorded_step

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for loss in self._latest.numpy().tolist():
            self._losses.append(loss)
            if len(self._losses) == self._steps or not math.isfinite(loss):
                self.model.stop_training = True
                self._at_end(self._losses)  # now, before `fit` replaces the weights with their moving average
                return


def fit_and_trace(built: Built, burst: Burst, yardstick: Yardstick | None) -> Trace:
    """Train a model that already has the burst's settings."""
    model, batch_size = built.model, burst.settings.batch_size
    observer = Observer(built, yardstick, reused=False)
    start = observer.measure()
    first = [tf.identity(raw(weight)) for weight in model.trainable_weights]
    traces = []
    looks_closely = burst.rule > 1 and yardstick is not None and bool(yardstick.groups)
    before = np.empty(0)
    if looks_closely and yardstick and start is not None and gain(start[0], yardstick.constant_loss) >= LEARNED_GAIN:
        before = observer.settled_losses(first_groups(yardstick))

    def at_end(losses: list[float]) -> None:
        record = np.column_stack([losses, np.tile(NOTHING_MEASURED, (len(losses), 1))])
        trace = observer.trace(record, first=first, start=start, batch_size=batch_size, clip=None)
        trace = replace(trace, gradient_norms=np.empty(0), skipped_steps=0)  # `fit` shows no gradients
        trace = replace(trace, warmup_steps=burst.settings.warmup_steps)
        end = partial(observer.settled_losses, batch_size=batch_size)
        traces.append(looked_at(trace, yardstick, end=end, start=lambda _: before) if looks_closely else trace)

    data = built.source.fit_arguments(batch_size, burst.steps, burst.seed)
    if isinstance(built.source, ArraySource) and isinstance(data["x"], tf.data.Dataset):
        data["x"] = untuned(data["x"])
    # An epoch's end may cut an execution short, so only a run that is one epoch has longer ones.
    one_epoch = data.get("steps_per_epoch") == burst.steps and not model.run_eagerly
    model.steps_per_execution = math.gcd(burst.steps, MAX_EXECUTION_STEPS) if one_epoch else 1
    recorder = _Recorder(model, burst.steps, at_end)
    _stop_autologging()
    model.fit(**data, epochs=burst.steps, verbose=0, callbacks=[recorder])
    if not traces:
        raise RuntimeError(f"`fit` ended before {burst.steps} steps: the data ran out, or the model stopped training.")
    return traces[0]


def _stop_autologging() -> None:
    """A workload's `mlflow.autolog()` would log each of our runs among the user's own, and save its model."""
    if (mlflow := sys.modules.get("mlflow")) and hasattr(keras.Model.fit, "__wrapped__"):
        mlflow.tensorflow.autolog(disable=True)
        mlflow.keras.autolog(disable=True)
