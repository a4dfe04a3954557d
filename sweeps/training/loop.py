"""The compiled loop: many steps of the user's own `train_step` in one call, left at the first non-finite value."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stability.space import Floats
from sweeps.errors import InputError
from sweeps.tasks import Mode
from sweeps.training import batches
from sweeps.training.batches import Batch, Run
from sweeps.training.clipping import NOTHING_MEASURED, Clipper

# The columns of what the loop records for each step.
COLUMNS = 4
LOSS, NORM, CLIP_SIZE, LARGEST = range(COLUMNS)


def loss_in(logs: Any) -> Any:
    """The total loss among what a `train_step` returned."""
    names = list(logs) if isinstance(logs, Mapping) else []
    losses = [name for name in names if "loss" in name.lower()]
    for name in ("loss", "total_loss", *(losses if len(losses) == 1 else ())):
        if name in names:
            return logs[name]
    raise InputError(f"`train_step` returns {names or 'no named values'}. Return the total loss under the key 'loss'.")


class Loop:
    """Trains a model on runs of batches. It is traced once per mode; XLA then compiles once per batch shape."""

    def __init__(self, model: keras.Model, clipper: Clipper, spec: Batch) -> None:
        self._model = model
        self._clipper = clipper
        self._spec = spec
        self._functions: dict[tuple[Mode, bool], Any] = {}
        self.uses_global_randomness = False

    def train(self, runs: Iterable[Run], *, mode: Mode, clip: float | None) -> Floats:
        """One row for each step that ran."""
        self._clipper.threshold.assign(np.inf if clip is None else clip)
        function = self.function(mode, clipped=clip is not None)
        parts = []
        for run in runs:
            record, stop = function(batches.leaves(run.chunk), tf.constant([run.start, run.stop]))
            parts.append(record.numpy()[run.start : stop.numpy()])
            if not np.isfinite(parts[-1][-1]).all():
                break
        return np.concatenate(parts).astype(np.float64)

    def function(self, mode: Mode, *, clipped: bool = True) -> Any:
        if not clipped:
            self.function(mode)  # shows whether gradients are sparse
        self._clipper.densify = clipped or not self._clipper.sparse
        key = (mode, self._clipper.densify)
        if mode == "eager":
            return self._steps
        if key not in self._functions:
            chunk = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in batches.leaves(self._spec)]
            function = tf.function(self._steps, jit_compile=mode == "xla", autograph=False)
            self._functions[key] = traced = function.get_concrete_function(chunk, tf.TensorSpec([2], tf.int32))
            operations = {node.op for part in traced.graph.as_graph_def().library.function for node in part.node_def}
            self.uses_global_randomness |= any(
                op.startswith(("Random", "TruncatedNormal", "Multinomial")) for op in operations
            )
        return self._functions[key]

    def _steps(self, chunk: list[tf.Tensor], bounds: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        def step(index: tf.Tensor, record: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            parts = iter(chunk)
            batch = batches.each(lambda _: tf.gather(next(parts), index), self._spec)
            self._clipper.measured.assign(NOTHING_MEASURED)
            self._model.reset_metrics()  # otherwise the loss that a step reports is a running mean
            loss = tf.reduce_mean(tf.cast(loss_in(self._model.train_step(batch)), tf.float32))
            row = tf.concat([loss[None], self._clipper.measured.read_value()], axis=0)
            return (
                index + 1,
                tf.tensor_scatter_nd_update(record, [[index]], row[None]),
                tf.reduce_all(tf.math.is_finite(row)),
            )

        stop, record, _ = tf.while_loop(
            lambda index, _, finite: tf.logical_and(finite, index < bounds[1]),
            step,
            (bounds[0], tf.zeros([tf.shape(chunk[0])[0], COLUMNS]), tf.constant(True)),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, COLUMNS]), tf.TensorShape([])),
            parallel_iterations=1,
        )
        return record, stop
