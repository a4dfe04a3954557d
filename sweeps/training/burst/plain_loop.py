"""The plain trainer's loop: Keras's own `fit`, through public names only. It is slower than the compiled loop."""

import inspect
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from stability.space import Floats
from sweeps.tasks import Mode
from sweeps.training.burst.loop import COLUMNS, measured_step
from sweeps.training.compat import keras
from sweeps.training.data import batches
from sweeps.training.data.batches import Batch, Run
from sweeps.training.model.clipping import Clipper

# A return to Python costs `fit` several of a small model's steps, so it takes this many in one execution.
EXECUTION_STEPS = 20
# One call of `fit` gets at most this many runs, all of which are in memory meanwhile.
MAX_RUNS = 32


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """One of our own datasets, which have nothing to tune.

    The thread that tunes one sleeps ever longer, up to a minute, and freeing the iterator waits for it to wake.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


class PlainLoop:
    """Trains a model on runs of batches, as `Loop` does."""

    # Keras 2's dropout draws from `tf.random`, and `fit` does not show whether a model does.
    uses_global_randomness = True

    def __init__(self, model: keras.Model, clipper: Clipper, spec: Batch) -> None:
        self._model, self._clipper, self._spec = model, clipper, spec
        self._latest = tf.Variable(tf.zeros([EXECUTION_STEPS, COLUMNS]))
        self._count = tf.Variable(0, dtype=tf.int64)
        self._functions: dict[tuple[Mode, bool], Any] = {}

    def train(self, runs: Iterable[Run], *, mode: Mode, clipped: bool) -> Floats:
        """One row for each step, up to the first that is not finite."""
        waiting, rows = iter(runs), np.empty((0, COLUMNS))
        while np.isfinite(rows).all() and (group := list(itertools.islice(waiting, MAX_RUNS))):
            rows = np.concatenate([rows, self._fit(group, mode, clipped)])
        broken = np.flatnonzero(~np.isfinite(rows).all(axis=1))
        return rows[: broken[0] + 1] if len(broken) else rows

    def _fit(self, runs: Sequence[Run], mode: Mode, clipped: bool) -> Floats:
        model, step = self._model, self._model.train_step
        parts: list[Floats] = []

        @tf.autograph.experimental.do_not_convert
        def recorded(batch: Batch) -> Any:
            logs, row = measured_step(model, step, self._clipper, batch)
            self._latest.assign(tf.concat([self._latest[1:], row[None]], axis=0))
            self._count.assign_add(1)
            return logs

        def collect(*_: Any, **__: Any) -> None:
            parts.append(self._latest.numpy()[EXECUTION_STEPS - int(self._count.numpy()) :])
            self._count.assign(0)
            model.stop_training = not np.isfinite(parts[-1]).all()

        self._count.assign(0)
        self._clipper.densify, self._clipper.xla = clipped, False
        model.steps_per_execution = 1 if mode == "eager" else EXECUTION_STEPS
        model.jit_compile = mode == "xla"
        model.train_function = self._functions.get((mode, clipped))
        # At its end `fit` would replace the weights with their moving average, though the run may go on.
        unaveraged = mock.patch.object(type(model.optimizer), "finalize_variable_values", create=True)
        with mock.patch.object(model, "train_step", recorded), unaveraged, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The last execution may be short, which Keras takes for too little data.
            inspect.unwrap(keras.Model.fit)(  # It is unwrapped, so that MLflow's autologging does not see it.
                model,
                self.dataset(runs),
                steps_per_epoch=sum(run.stop - run.start for run in runs),
                shuffle=False,
                verbose=0,
                callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=collect)],
            )
        # Only sparse gradients make the step differ with clipping.
        for key in (clipped,) if self._clipper.sparse else (True, False):
            self._functions[mode, key] = model.train_function
        return np.concatenate(parts).astype(np.float64)

    def dataset(self, runs: Iterable[Run]) -> tf.data.Dataset:
        def each_batch() -> Iterator[tuple[Any, ...]]:
            for run in runs:
                chunk = [tensor.numpy() for tensor in batches.leaves(run.chunk)]
                for index in range(run.start, run.stop):
                    yield tuple(array[run.rows[index, : run.sizes[index]]] for array in chunk)

        flat = tf.data.Dataset.from_generator(each_batch, output_signature=tuple(batches.leaves(self._spec)))
        pack = tf.autograph.experimental.do_not_convert(lambda *parts: batches.packed(parts, like=self._spec))
        return untuned(flat.map(pack).prefetch(1))
