"""Measure a model at inference on fixed examples, and check its variables, before and after training."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from stability.outcome import Probe, Trace
from stability.space import Floats
from sweeps.training import internals
from sweeps.training.burst.constant import data_loss
from sweeps.training.burst.loop import CLIP_SIZE, LOSS, NORM
from sweeps.training.burst.probe import Yardstick, split
from sweeps.training.compat import accumulation_steps, is_float, keras, loss_scale, optimizer_variables, path_of, raw
from sweeps.training.data import batches
from sweeps.training.data.batches import Batch
from sweeps.training.model.built import Built, is_stateful, traced_flat
from sweeps.training.model.initial import carried_states, plain_variables, seed_states

# Layer statistics are settled over this many examples, in at most MAX_SETTLE_PASSES batches.
SETTLE_ROWS, MAX_SETTLE_PASSES = 128, 16


class Observer:
    """Turns what a model did into a Trace. One that is not `reused` saves itself the tracing that it can do without."""

    def __init__(self, built: Built, yardstick: Yardstick | None, *, reused: bool = True) -> None:
        self._reused = reused
        self._model, self._spec, self._yardstick = built.model, built.source.spec, yardstick
        self._trainable = self._model.trainable_weights
        self._norms = [
            layer
            for layer in internals.all_layers(self._model)
            if isinstance(layer, keras.layers.BatchNormalization)
            and layer.built
            and layer.trainable
            and 0 <= layer.momentum < 1
        ]
        # What a forward pass may change: dropout seeds, layer statistics, and the state of a stateful RNN.
        statistics = [variable for layer in self._norms for variable in layer.non_trainable_variables]
        touched = (*seed_states(self._model), *carried_states(self._model), *plain_variables(self._model), *statistics)
        self._touched = [raw(variable) for variable in touched]
        self._declared_batch_size = built.source.own_batch_size if is_stateful(self._model) else None
        self._examples = [batches.leaves(batch) for batch in (yardstick.examples if yardstick else ())]
        self._passes: dict[int, list[list[tf.Tensor]]] = {}

    def measure(self, batch_size: int = SETTLE_ROWS) -> Floats | None:
        """The probe's loss, penalty, spread and size. The model is left as it was."""
        if self._yardstick is None:
            return None
        with self._undone():
            if self._norms:
                self._settle(self._settling_passes(self._yardstick, self._declared_batch_size or batch_size))
            rows = np.array([self._evaluate(*example).numpy() for example in self._examples], dtype=float)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.average(rows, axis=0, weights=[len(example[0]) for example in self._examples]))

    def settled_losses(self, groups: Sequence[Batch], batch_size: int = SETTLE_ROWS) -> Floats:
        """The loss on each group of examples, measured as the probe is."""
        with self._undone():
            if self._norms and self._yardstick:
                self._settle(self._settling_passes(self._yardstick, self._declared_batch_size or batch_size))
            return self.plain_losses(groups)

    def plain_losses(self, groups: Sequence[Batch], evaluate: Any = None) -> Floats:
        """The same with the layer statistics as they are. `evaluate` is for examples of another structure."""
        evaluate = evaluate or self._evaluate
        with self._undone():
            return np.array([evaluate(*map(tf.constant, batches.leaves(g))).numpy()[0] for g in groups], dtype=float)

    @property
    def needs_one_pass(self) -> bool:
        """Whether a measure is one forward pass: the examples are one batch, and no statistics need settling."""
        return len(self._examples) == 1 and not self._norms

    def single_pass(self) -> tf.Tensor:
        """Such a measure, for use inside a graph."""
        with self._undone():
            return self._evaluate(*self._examples[0])

    def examine(self, first: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """Which variables are finite, how far the weights moved from `first`, and which of them moved most."""
        return tuple(self._examine(*first))

    def trace(
        self,
        record: Floats,
        *,
        first: list[tf.Tensor],
        start: Floats | None,
        batch_size: int,
        clip: float | None,
    ) -> Trace:
        """The trace of a run, from its per-step record and the `first` weights and `start` measure before it."""
        examined = [value.numpy() for value in self.examine(first)]
        end = self.measure(batch_size) if examined[0].all() and np.isfinite(record).all() else None
        return self.trace_of(record, examined=examined, start=start, end=end, clip=clip)

    def trace_of(
        self, record: Floats, *, examined: Sequence[Any], start: Floats | None, end: Floats | None, clip: float | None
    ) -> Trace:
        """The trace of a run that is examined and measured already."""
        finite, moved, most_moved = examined
        probe = None
        if self._yardstick and start is not None:
            loss, penalty, spread, size = map(float, np.full(4, np.nan) if end is None else end)
            probe = Probe(
                start_loss=float(start[0]),
                final_loss=loss,
                constant_loss=self._yardstick.constant_loss,
                start_spread=float(start[2]),
                final_spread=spread,
                final_size=size,
                penalty=penalty,
            )
        sizes = record[record[:, NORM] >= 0, CLIP_SIZE]
        scale = loss_scale(self._model.optimizer)
        accumulated = accumulation_steps(internals.inner_optimizer(self._model))
        skipped = len(record) - len(sizes) * accumulated - (len(record) % accumulated if len(sizes) else 0)
        return Trace(
            losses=record[:, LOSS],
            gradient_norms=record[:, NORM],
            probe=probe,
            moved=float(moved),
            non_finite_variable=None if finite.all() else path_of(self._variables[int(np.argmin(finite))]),
            most_moved_variable=path_of(self._trainable[int(most_moved)]),
            skipped_steps=0 if scale is None else max(skipped, 0),
            loss_scale=scale,
            clip_size=float(np.median(sizes)) if len(sizes) else None,
            clipped_share=float(np.mean(sizes > clip)) if clip is not None and len(sizes) else None,
        )

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        saved = [variable.read_value() for variable in self._touched]
        yield
        for variable, value in zip(self._touched, saved, strict=True):
            variable.assign(value, read_value=False)

    @cached_property
    def _variables(self) -> list[Any]:
        """Listed after training, because `fit` creates the optimizer's variables in its first step."""
        return [v for v in (*self._model.weights, *optimizer_variables(self._model.optimizer)) if is_float(v)]

    @cached_property
    def _evaluate(self) -> Any:
        return traced_flat(self._model, self._evaluate_batch, self._spec)

    @cached_property
    def _update(self) -> Any:
        return traced_flat(self._model, self._update_statistics, self._spec[0])

    @cached_property
    def _examine(self) -> Any:
        if not self._reused:
            return self._examine_variables
        specs = (tf.TensorSpec(weight.shape, weight.dtype) for weight in self._trainable)
        return tf.function(self._examine_variables, autograph=False).get_concrete_function(*specs)

    def _evaluate_batch(self, batch: Batch) -> tf.Tensor:
        outputs = internals.forward(self._model, batch[0], training=False)
        loss, penalty = data_loss(self._model, batch, outputs)
        values = [tf.cast(output, tf.float32) for output in batches.leaves(outputs)]
        spread = tf.add_n([tf.reduce_mean(tf.math.reduce_variance(value, axis=0)) for value in values])
        size = tf.add_n([tf.reduce_mean(tf.square(value)) for value in values])
        return tf.stack([loss, penalty, tf.sqrt(spread), tf.sqrt(size)])

    def _examine_variables(self, *first: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        finite = tf.stack([tf.reduce_all(tf.math.is_finite(raw(variable))) for variable in self._variables])
        sizes = tf.stack([tf.cast(tf.norm(value), tf.float32) for value in first])
        changes = tf.stack(
            [tf.cast(tf.norm(raw(w) - v), tf.float32) for w, v in zip(self._trainable, first, strict=True)]
        )
        moved = tf.norm(changes) / tf.maximum(tf.norm(sizes), 1e-12)
        return finite, moved, tf.argmax(tf.math.divide_no_nan(changes, sizes))

    def _update_statistics(self, x: object) -> None:
        internals.forward(self._model, x, training=True)

    def _settling_passes(self, yardstick: Yardstick, batch_size: int) -> list[list[tf.Tensor]]:
        """The inputs of each pass."""
        if batch_size not in self._passes:
            count = min(math.ceil(SETTLE_ROWS / batch_size), MAX_SETTLE_PASSES)
            self._passes[batch_size] = [batches.leaves(b[0]) for b in split(yardstick.examples, batch_size)[:count]]
        return self._passes[batch_size]

    def _settle(self, passes: Sequence[Sequence[tf.Tensor]]) -> None:
        """Give BatchNorm the statistics that long training at this batch size would end with.

        A moving average lags far behind after a short run, which would make every healthy burst look useless
        at inference. So the averages start again from zero, and the missing share of them is divided out.
        """
        statistics = [
            (raw(variable), 1 - layer.momentum ** (count * len(passes)))
            for layer, count in zip(self._norms, self._updates_per_pass, strict=True)
            for variable in (layer.moving_mean, layer.moving_variance)
            if count
        ]
        for variable, _ in statistics:
            variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)
        for inputs in passes:
            self._update(*inputs)
        for variable, share in statistics:
            variable.assign(tf.realdiv(variable.read_value(), share), read_value=False)

    @cached_property
    def _updates_per_pass(self) -> list[int]:
        """How often a pass updates each layer: never if it is called at inference, more than once if it is shared."""
        if self._model.run_eagerly:
            return [1] * len(self._norms)
        inside = {id(outer): inner for outer, inner in self._update.graph.captures}
        handles = [inside.get(id(raw(layer.moving_mean).handle)) for layer in self._norms]
        return [0 if h is None else sum(op.type.startswith("Assign") for op in h.consumers()) for h in handles]
