"""Gradient clipping whose threshold is a tensor, and the gradient norm of each step.

Keras bakes its thresholds into the traced step. The formulas here are Keras's own, including how each
treats the sparse gradients of an embedding.
"""

from typing import Any

import tensorflow as tf

from stability.settings import ClipMode
from sweeps.tasks import CLIP_ATTRIBUTES
from sweeps.training import internals

# Stands for the norm on a step that made no update.
NO_UPDATE = -1.0
NOTHING_MEASURED = [NO_UPDATE] * 3
# A model with more weights than this has steps too long to feel the waking of a thread.
FEW_WEIGHTS = 32


def own_clipping(optimizer: Any) -> tuple[ClipMode, float | None]:
    """The mode and threshold that the optimizer was given."""
    for mode, attribute in CLIP_ATTRIBUTES.items():
        if threshold := getattr(optimizer, attribute):
            return mode, float(threshold)
    return "global_norm", None


def set_clipping(optimizer: Any, mode: ClipMode, threshold: float | None) -> None:
    """Set Keras's own clipping. It takes effect only if the step is traced afterwards."""
    for attribute in CLIP_ATTRIBUTES.values():  # A legacy optimizer refuses to hold two at any moment.
        setattr(optimizer, attribute, None)
    setattr(optimizer, CLIP_ATTRIBUTES[mode], threshold)


def _values(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


class Clipper:
    """Takes over an optimizer's clipping.

    After a step, `measured` holds the global norm, the size that is clipped, and which gradient was the largest.
    """

    def __init__(self, optimizer: Any, mode: ClipMode) -> None:
        self.threshold = tf.Variable(float("inf"))
        self.measured = tf.Variable(NOTHING_MEASURED)
        self.gradients = 0  # how many the traced step passes
        # Keras's global clipping makes sparse gradients dense, which changes Adam's update of repeated rows.
        # So a model that has them is traced twice, with `densify` on and off.
        self.sparse = False
        self.densify = True
        self.xla = False  # whether XLA will compile the step that is being traced
        self._on_cpu = not tf.config.get_visible_devices("GPU")
        self._mode = mode
        self._one = tf.Variable(1.0)
        self.acts = internals.can_clip(optimizer)  # If not, it only measures, and Keras clips as the user set it.
        if self.acts:
            set_clipping(optimizer, mode, None)
        internals.before_clipping(optimizer, self._clip)

    def _clip(self, gradients: list[Any]) -> list[Any]:
        self.gradients = len(gradients)
        squares = [tf.cast(tf.reduce_sum(tf.square(_values(g))), tf.float32) for g in gradients]
        norm = tf.sqrt(tf.add_n(squares))
        threshold = self.threshold.read_value()
        if self._mode == "value":
            size = tf.reduce_max([tf.cast(tf.reduce_max(tf.abs(_values(g))), tf.float32) for g in gradients])
            limits = [tf.cast(threshold, g.dtype) for g in gradients]
            clipped = [tf.clip_by_value(_values(g), -limit, limit) for g, limit in zip(gradients, limits, strict=True)]
        else:
            norms = [norm] * len(gradients) if self._mode == "global_norm" else [tf.sqrt(square) for square in squares]
            size = norm if self._mode == "global_norm" else tf.reduce_max(norms)
            if self._mode == "global_norm" and any(isinstance(g, tf.IndexedSlices) for g in gradients):
                self.sparse = True
                gradients = [tf.convert_to_tensor(g) if self.densify else g for g in gradients]
            scales = [tf.minimum(threshold / own, 1.0) for own in norms]
            if self._mode == "global_norm" and self.xla and self._on_cpu and len(scales) <= FEW_WEIGHTS:
                scales = self._one_by_one(scales[0], len(scales))
            clipped = [_values(g) * tf.cast(scale, g.dtype) for g, scale in zip(gradients, scales, strict=True)]
        # Backpropagation spreads NaN towards the input, so of the broken gradients the last is nearest its origin.
        backwards = tf.stack(squares[::-1])
        largest = len(squares) - 1 - tf.argmax(tf.where(tf.math.is_nan(backwards), float("inf"), backwards))
        self.measured.assign(tf.stack([norm, size, tf.cast(largest, tf.float32)]))
        if not self.acts:
            return gradients
        return [
            tf.IndexedSlices(values, g.indices, g.dense_shape) if isinstance(g, tf.IndexedSlices) else values
            for g, values in zip(gradients, clipped, strict=True)
        ]

    def _one_by_one(self, scale: tf.Tensor, count: int) -> list[tf.Tensor]:
        """Exact copies of a scale of at most 1, each computed from the last in a way that XLA cannot simplify.

        Given one scale, every weight's update becomes ready at the same moment, and XLA's CPU runtime then wakes
        another thread in each step. That costs a small model up to a fifth of its time.
        """
        one, scales = self._one.read_value(), [scale]
        while len(scales) < count:
            scales.append(tf.minimum(scales[-1] / one, 1.0))
        return scales
