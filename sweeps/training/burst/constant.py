"""The loss of the best constant output: what a model that ignores its input can reach."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.optimize import minimize

from stability.space import Floats
from sweeps.training import internals
from sweeps.training.compat import keras
from sweeps.training.data import batches
from sweeps.training.data.batches import Batch
from sweeps.training.model.built import traced_flat

MAX_ITERATIONS = 40
# Probabilities are kept this far from 0 and 1 when they are turned into a starting point.
TINY = 1e-6

ConstantLoss = Callable[[Sequence[Batch]], float]


def data_loss(model: keras.Model, batch: Batch, outputs: Any, *, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss of `outputs` without regularizers and added losses, and the sum of those."""
    x, y, weights = batches.unpack(batch)
    total = tf.cast(internals.total_loss(model, x, y, outputs, weights, training=training), tf.float32)
    penalty = tf.add_n([0.0, *(tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in model.losses)])
    return tf.reduce_mean(total) - penalty, penalty


class _Output:
    """One output's constant: a value for each unit of its last axis, kept a probability if the output is one."""

    def __init__(self, values: Any) -> None:
        rows = np.nan_to_num(np.asarray(values, dtype=float)).reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
        mean = rows.mean(axis=0)
        inside = np.clip(mean, TINY, 1 - TINY)
        self.activation: Callable[[Any], Any] = tf.identity
        self.start = mean
        if rows.min() >= 0 and len(mean) > 1 and np.allclose(rows.sum(axis=1), 1, atol=0.02):
            self.activation, self.start = tf.nn.softmax, np.log(inside)
        elif rows.min() > 0 and rows.max() <= 1:
            self.activation, self.start = tf.nn.sigmoid, np.log(inside / (1 - inside))


def fit_constant(model: keras.Model, spec: Batch, sample: Sequence[Batch], example: Batch) -> ConstantLoss | None:
    """Fit a constant on `sample`, and return its loss as a function; None if the loss does not depend on outputs."""
    first = internals.forward(model, batches.each(tf.constant, example)[0], training=False)
    outputs = [_Output(np.asarray(tf.cast(output, tf.float32))) for output in batches.leaves(first)]
    splits = np.cumsum([len(output.start) for output in outputs])[:-1]

    def loss_at(constants: list[tf.Tensor], batch: Batch) -> tuple[tf.Tensor, list[tf.Tensor]]:
        real, values = internals.forward(model, batch[0], training=False), iter(constants)
        with tf.GradientTape() as tape:
            tape.watch(constants)
            flat = batches.each(
                lambda o: internals.with_mask_of(o, tf.zeros_like(o) + tf.cast(next(values), o.dtype)), real
            )
            loss, _ = data_loss(model, batch, flat)
        return loss, tape.gradient(loss, constants, unconnected_gradients="zero")

    specs = [[tf.TensorSpec(output.start.shape) for output in outputs], spec]
    loss_and_slopes = traced_flat(model, lambda pair: loss_at(*pair), specs)

    def evaluate(constants: Sequence[Any], data: Sequence[Batch]) -> tuple[float, list[Any]]:
        shares = np.array([batches.size(batch) for batch in data]) / sum(map(batches.size, data))
        at = [tf.cast(constant, tf.float32) for constant in constants]
        losses, slopes = zip(*(loss_and_slopes(*at, *map(tf.constant, batches.leaves(b))) for b in data), strict=True)
        return float(shares @ losses), [
            tf.constant(shares @ np.array(one), tf.float32) for one in zip(*slopes, strict=True)
        ]

    def activated(free: tf.Tensor) -> list[tf.Tensor]:
        parts = tf.split(free, np.diff([0, *splits, len(free)]))
        return [output.activation(part) for output, part in zip(outputs, parts, strict=True)]

    def objective(point: Floats) -> tuple[float, Floats]:
        free = tf.constant(point, tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(free)
            constants = activated(free)
        loss, slopes = evaluate(constants, sample)
        return loss, np.nan_to_num(tape.gradient(constants, free, output_gradients=slopes).numpy()).astype(float)

    start = np.concatenate([output.start for output in outputs])
    if not objective(start)[1].any() and objective(start)[0] == objective(start + 1)[0] == 0:
        return None
    fitted = minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxfun": MAX_ITERATIONS, "ftol": 1e-5}).x
    candidates = [activated(tf.constant(point, tf.float32)) for point in (fitted, start)]
    # Far from the first outputs, or under a loss with a kink, the targets' own middle may do better.
    for middle in (np.mean, np.median):
        with contextlib.suppress(ValueError, TypeError, IndexError):
            targets = zip(outputs, *(batches.leaves(batch[1]) for batch in sample), strict=True)
            candidates.append(
                [
                    middle(np.concatenate([y.reshape(-1, len(o.start)) for y in ys]).astype(float), axis=0)
                    for o, *ys in targets
                ]
            )
    scored = [(evaluate(candidate, sample)[0], index) for index, candidate in enumerate(candidates)]
    finite = [pair for pair in scored if math.isfinite(pair[0])]
    return (lambda data: evaluate(candidates[min(finite)[1]], data)[0]) if finite else None
