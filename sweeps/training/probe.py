"""Choose the fixed examples on which a model is measured, and find a constant output's loss on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from sweeps.training import batches, internals
from sweeps.training.batches import Batch, Source
from sweeps.training.built import Built, has_own_step, is_stateful, traced
from sweeps.training.constant import constant_loss, data_loss
from sweeps.training.loop import loss_in

# Enough examples to tell a tenth's gain from none, at a few percent of a burst's cost.
PROBE_ROWS = 256
# A probe's batch, inputs and outputs together, stays under this unless the user's own batch is larger.
PROBE_BATCH_BYTES = 2**20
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
            split(data, exact or size, whole=bool(exact)) for data in (_spread_over_targets(source), source.sample())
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


def split(data: Sequence[Batch], size: int, *, whole: bool = False) -> list[Batch]:
    parts = [batches.cut(b, slice(start, start + size)) for b in data for start in range(0, batches.size(b), size)]
    return [part for part in parts if not whole or batches.size(part) == size]


def _step_uses_compute_loss(model: keras.Model, batch: Batch) -> bool:
    batch = batches.each(tf.constant, batch)
    outside = float(sum(data_loss(model, batch, internals.forward(model, batch[0], training=True), training=True)))
    model.reset_metrics()
    inside = float(tf.reduce_mean(loss_in(traced(model, model.train_step)(batch))))
    return math.isclose(inside, outside, rel_tol=SAME_LOSS)
