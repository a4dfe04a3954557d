"""A saliency model with an edge-overlap loss and global-norm clipping, on data with a few empty masks.

An empty mask has no edges, so the overlap is 0 and its square root has an infinite slope. The loss is finite and the
gradient norm is not, so clipping turns every weight into NaN. `fixed` keeps the root's argument above 0.
"""

from typing import Any

import keras
from keras import layers, ops

from sweeps.examples._scenes import SIDE, scenes

EMPTY_SHARE = 0.005


def edges(maps: Any) -> Any:
    return ops.abs(maps[:, 1:, 1:] - maps[:, :-1, 1:]) + ops.abs(maps[:, 1:, 1:] - maps[:, 1:, :-1])


def build(epsilon: float = 0.0) -> tuple[keras.Model, tuple[Any, Any]]:
    def edge_overlap_loss(masks: Any, logits: Any) -> Any:
        true, found = edges(masks), edges(ops.sigmoid(logits))
        overlap = ops.sum(true * found, axis=(1, 2, 3)) / (ops.sum(true + found, axis=(1, 2, 3)) + 1)
        entropy = ops.mean(ops.binary_crossentropy(masks, logits, from_logits=True), axis=(1, 2, 3))
        return entropy + 1 - ops.sqrt(2 * overlap + epsilon)

    images = keras.Input((SIDE, SIDE, 3))
    fine = layers.Conv2D(4, 3, padding="same", activation="relu")(images)
    coarse = layers.Conv2D(4, 3, strides=2, padding="same", activation="relu")(fine)
    both = layers.Concatenate()([fine, layers.UpSampling2D()(coarse)])
    model = keras.Model(images, layers.Conv2D(1, 1, name="saliency")(both))
    model.compile(keras.optimizers.Adam(0.01, global_clipnorm=1.0), edge_overlap_loss)
    data = scenes(empty_share=EMPTY_SHARE)
    return model, (data.images, data.masks[..., None].astype("float32"))


def fixed() -> tuple[keras.Model, tuple[Any, Any]]:
    return build(epsilon=1e-7)
