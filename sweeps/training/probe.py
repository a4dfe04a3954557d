"""Measure a model at inference on fixed examples, and check its variables, before and after training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stability.outcome import Probe, Trace
from stability.space import Floats
from sweeps.training import batches, internals
from sweeps.training.batches import Batch, Source
from sweeps.training.built import Built, has_own_step, is_stateful, traced, traced_flat
from sweeps.training.constant import constant_loss, data_loss
from sweeps.training.initial import carried_states, plain_variables, seed_states
from sweeps.training.loop import CLIP_SIZE, LOSS, NORM, loss_in

# Enough examples to tell a tenth's gain from none, at a few percent of a burst's cost.
PROBE_ROWS = 256
# A probe's batch, inputs and outputs together, stays under this unless the user's own batch is larger.
PROBE_BATCH_BYTES = 2**20
# Layer statistics are settled over this many examples, in at most MAX_SETTLE_PASSES batches.
SETTLE_ROWS, MAX_SETTLE_PASSES = 128, 16
# A custom step whose loss is within this share of `compute_loss` optimizes that same loss.
SAME_LOSS = 0.25


@dataclass(frozen=True, kw_only=True)
class Yardstick:
    """Fixed examples, and a constant output's loss on them."""

    examples: list[Batch]
    constant_loss: float


def make_yardstick(built: Built) -> Yardstick | None:
    """None if the model's loss cannot be measured from outside its step. It may train the model by one step."""
    model, source = built.model, built.source
    try:
        outputs = internals.forward(model, built.example[0], training=False)
        size = max(PROBE_BATCH_BYTES // batches.row_bytes((built.example, outputs)), source.own_batch_size, 2)
        exact = source.own_batch_size if is_stateful(model) else None
        examples, sample = (
            _split(data, exact or size, whole=bool(exact)) for data in (_spread_over_targets(source), source.sample())
        )
        loss = constant_loss(model, source.spec, sample, examples)
        if loss is None or (has_own_step(model) and not _step_uses_compute_loss(model, examples[0])):
            return None
    except Exception:
        if has_own_step(model):
            return None
        raise
    return Yardstick(examples=[batches.each(tf.constant, batch) for batch in examples], constant_loss=loss)


def _spread_over_targets(source: Source) -> list[Batch]:
    """PROBE_ROWS of the sample, spaced evenly over the sorted targets so that rare classes keep their share."""
    sample = source.sample()
    if len(sample) > 1:
        return sample[: math.ceil(PROBE_ROWS / batches.size(sample[0]))]
    count = batches.size(sample[0])
    targets = batches.leaves(sample[0][1:2])
    order = np.arange(count)
    if targets and targets[0].dtype.kind in "biuf":
        flat = targets[0].reshape(count, -1)
        order = np.argsort(flat @ np.linspace(1, 2, flat.shape[1]), kind="stable")
    rows = min(max(PROBE_ROWS, source.own_batch_size * source.fixed_batch_size), count)
    return [batches.cut(sample[0], np.sort(order[((np.arange(rows) + 0.5) * count / rows).astype(int)]))]


def _split(data: Sequence[Batch], size: int, *, whole: bool = False) -> list[Batch]:
    parts = [batches.cut(b, slice(start, start + size)) for b in data for start in range(0, batches.size(b), size)]
    return [part for part in parts if not whole or batches.size(part) == size]


def _step_uses_compute_loss(model: keras.Model, batch: Batch) -> bool:
    batch = batches.each(tf.constant, batch)
    outside = float(sum(data_loss(model, batch, internals.forward(model, batch[0], training=True), training=True)))
    model.reset_metrics()
    inside = float(tf.reduce_mean(loss_in(traced(model, model.train_step)(batch))))
    return math.isclose(inside, outside, rel_tol=SAME_LOSS)


class Observer:
    """Turns what a model did into a Trace."""

    def __init__(self, built: Built, yardstick: Yardstick | None) -> None:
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
        self._touched = [variable if isinstance(variable, tf.Variable) else variable.value for variable in touched]
        self._declared_batch_size = built.source.own_batch_size if is_stateful(self._model) else None
        self._examples = [batches.leaves(batch) for batch in (yardstick.examples if yardstick else ())]
        self._passes: dict[int, list[list[tf.Tensor]]] = {}

    def measure(self, batch_size: int = SETTLE_ROWS) -> Floats | None:
        """The probe's loss, penalty, spread and size. The model is left as it was."""
        if self._yardstick is None:
            return None
        saved = [variable.read_value() for variable in self._touched]
        if self._norms:
            self._settle(self._settling_passes(self._yardstick, self._declared_batch_size or batch_size))
        rows = np.array([self._evaluate(*example).numpy() for example in self._examples], dtype=float)
        for variable, value in zip(self._touched, saved, strict=True):
            variable.assign(value, read_value=False)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.average(rows, axis=0, weights=[len(example[0]) for example in self._examples]))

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
        finite, moved, most_moved = (value.numpy() for value in self._examine(*first))
        healthy = finite.all() and np.isfinite(record).all()
        end = self.measure(batch_size) if healthy else None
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
        scale = getattr(self._model.optimizer, "dynamic_scale", None)
        accumulated = internals.inner_optimizer(self._model).gradient_accumulation_steps or 1
        skipped = len(record) - len(sizes) * accumulated - (len(record) % accumulated if len(sizes) else 0)
        return Trace(
            losses=record[:, LOSS],
            gradient_norms=record[:, NORM],
            probe=probe,
            moved=float(moved),
            non_finite_variable=None if finite.all() else self._variables[int(np.argmin(finite))].path,
            most_moved_variable=self._trainable[int(most_moved)].path,
            skipped_steps=0 if scale is None else max(skipped, 0),
            loss_scale=None if scale is None else float(scale.numpy()),
            clip_size=float(np.median(sizes)) if len(sizes) else None,
            clipped_share=float(np.mean(sizes > clip)) if clip is not None and len(sizes) else None,
        )

    @cached_property
    def _variables(self) -> list[Any]:
        """Listed after training, because `fit` creates the optimizer's variables in its first step."""
        return [v for v in (*self._model.weights, *self._model.optimizer.variables) if "float" in v.dtype]

    @cached_property
    def _evaluate(self) -> Any:
        return traced_flat(self._model, self._evaluate_batch, self._spec)

    @cached_property
    def _update(self) -> Any:
        return traced_flat(self._model, self._update_statistics, self._spec[0])

    @cached_property
    def _examine(self) -> Any:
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
        finite = tf.stack([tf.reduce_all(tf.math.is_finite(variable.value)) for variable in self._variables])
        sizes = tf.stack([tf.cast(tf.norm(value), tf.float32) for value in first])
        changes = tf.stack(
            [tf.cast(tf.norm(w.value - v), tf.float32) for w, v in zip(self._trainable, first, strict=True)]
        )
        moved = tf.norm(changes) / tf.maximum(tf.norm(sizes), 1e-12)
        return finite, moved, tf.argmax(tf.math.divide_no_nan(changes, sizes))

    def _update_statistics(self, x: object) -> None:
        internals.forward(self._model, x, training=True)

    def _settling_passes(self, yardstick: Yardstick, batch_size: int) -> list[list[tf.Tensor]]:
        """The inputs of each pass."""
        if batch_size not in self._passes:
            count = min(math.ceil(SETTLE_ROWS / batch_size), MAX_SETTLE_PASSES)
            self._passes[batch_size] = [batches.leaves(b[0]) for b in _split(yardstick.examples, batch_size)[:count]]
        return self._passes[batch_size]

    def _settle(self, passes: Sequence[Sequence[tf.Tensor]]) -> None:
        """Give BatchNorm the statistics that long training at this batch size would end with.

        A moving average lags far behind after a short run, which would make every healthy burst look useless
        at inference. So the averages start again from zero, and the missing share of them is divided out.
        """
        statistics = [
            (variable.value, 1 - layer.momentum ** (count * len(passes)))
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
        handles = [inside.get(id(layer.moving_mean.value.handle)) for layer in self._norms]
        return [0 if h is None else sum(op.type.startswith("Assign") for op in h.consumers()) for h in handles]
