"""A small model's whole burst in one call: restart, probe, the XLA loop, the check of its variables, and the probe.

Each call into TensorFlow costs as much as twenty steps of such a model. The parts are the very functions that
other bursts call one by one, and only the loop is compiled by XLA, so the numbers are the same.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stability import Settings, Trace
from stability.space import Floats
from sweeps.training.binders import Binders
from sweeps.training.burst.loop import Loop, plan_of
from sweeps.training.burst.observer import Observer
from sweeps.training.data import batches
from sweeps.training.data.batches import Run
from sweeps.training.model.initial import Restart


class OneCall:
    def __init__(self, restart: Restart, binders: Binders, loop: Loop, observer: Observer) -> None:
        self._restart, self._binders, self._loop, self._observer = restart, binders, loop, observer
        self._functions: dict[Any, Any] = {}

    def train(self, run: Run, *, settings: Settings, seed: int, steps: int) -> tuple[Floats, Trace]:
        """The record and the trace of a burst whose steps are all in `run`."""
        loop = self._loop.function(run, mode="xla", clipped=settings.clip is not None)
        values = np.array(self._binders.values(settings, steps), np.float64)
        data = (*plan_of(run, "xla"), *batches.leaves(run.chunk))
        given = (tf.constant(np.int64(seed)), tf.constant(values), *data, *self._restart.own_draws(seed))
        if loop not in self._functions:
            self._functions[loop] = self._trace(loop, given, len(data))
        rows, stop, start, end, *examined = (value.numpy() for value in self._functions[loop](*given))
        record = rows[run.start : stop].astype(np.float64)
        return record, self._observer.trace_of(record, examined=examined, start=start, end=end, clip=settings.clip)

    def _trace(self, loop: Any, given: Sequence[tf.Tensor], data_count: int) -> Any:
        def burst(seed: tf.Tensor, values: tf.Tensor, *tensors: tf.Tensor) -> tuple[tf.Tensor, ...]:
            for variable, value in zip(self._binders.variables, tf.unstack(values), strict=True):
                variable.assign(tf.cast(value, variable.dtype))
            first = self._restart.function(seed, *tensors[data_count:])
            start = self._observer.single_pass()
            record, stop = loop(*tensors[:data_count])
            finite, *moves = self._observer.examine(first)
            healthy = tf.logical_and(tf.reduce_all(finite), tf.reduce_all(tf.math.is_finite(record)))
            end = tf.cond(healthy, self._observer.single_pass, lambda: tf.fill(start.shape, np.nan))
            return record, stop, start, end, finite, *moves

        specs = [tf.TensorSpec.from_tensor(tensor) for tensor in given]
        specs[2 : 2 + data_count] = (tf.TensorSpec(t.shape, t.dtype) for t in loop.inputs[:data_count])
        return tf.function(burst, autograph=False).get_concrete_function(*specs)
