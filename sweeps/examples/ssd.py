"""An SSD-style detector whose class count leaves out the background, so the last label is out of range.

It fails at any rate. `fixed` has the one class more that `stability diagnose ssd` asks for.
"""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from sweeps.examples._scenes import KINDS, SIDE, Scenes, scenes

# Each feature map has one square anchor per cell: (cells along a side, the anchor's size).
MAPS = ((4, 0.3), (2, 0.55))
MATCH_IOU = 0.5
NEGATIVES_PER_POSITIVE = 3


def matched(data: Scenes) -> Any:
    """For each anchor its label, 0 for the background, and the four offsets to its box."""
    anchors = np.array([((x + 0.5) / n, (y + 0.5) / n, s, s) for n, s in MAPS for y in range(n) for x in range(n)])
    centres, sizes = data.boxes[:, None, :2], data.boxes[:, None, 2:]
    ends = np.minimum(centres + sizes / 2, anchors[:, :2] + anchors[:, 2:] / 2)
    starts = np.maximum(centres - sizes / 2, anchors[:, :2] - anchors[:, 2:] / 2)
    overlap = np.maximum(ends - starts, 0).prod(axis=-1)
    iou = overlap / (sizes.prod(axis=-1) + anchors[:, 2:].prod(axis=-1) - overlap)
    positive = (iou >= MATCH_IOU) | (iou == iou.max(axis=1, keepdims=True))
    labels = positive * (data.kinds[:, None] + 1)
    offsets = [(centres - anchors[:, :2]) / anchors[:, 2:], np.log(sizes / anchors[:, 2:])]
    return np.concatenate([labels[..., None], *offsets], axis=-1).astype("float32")


def multibox_loss(targets: Any, outputs: Any) -> Any:
    positive = ops.cast(targets[..., 0] > 0, "float32")
    positives = ops.sum(positive, axis=1)
    entropy = ops.sparse_categorical_crossentropy(targets[..., 0], outputs[..., 4:], from_logits=True)
    rank = ops.cast(ops.argsort(ops.argsort(-entropy * (1 - positive), axis=1), axis=1), "float32")
    hard = ops.cast(rank < NEGATIVES_PER_POSITIVE * positives[:, None], "float32")
    placing = keras.losses.huber(targets[..., 1:], outputs[..., :4])
    return ops.sum(entropy * ops.maximum(positive, hard) + 4 * placing * positive, axis=1) / positives


def build(classes: int = KINDS) -> tuple[keras.Model, tuple[Any, Any]]:
    images = keras.Input((SIDE, SIDE, 3))
    features = layers.Conv2D(8, 3, strides=2, padding="same", activation="relu")(images)
    heads = []
    for cells, _ in MAPS:
        features = layers.Conv2D(16, 3, strides=2, padding="same", activation="relu")(features)
        head = layers.Conv2D(4 + classes, 3, padding="same", name=f"head_{cells}x{cells}")(features)
        heads.append(layers.Reshape((cells * cells, 4 + classes))(head))
    model = keras.Model(images, layers.Concatenate(axis=1)(heads))
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), multibox_loss)
    data = scenes()
    return model, (data.images, matched(data))


def fixed() -> tuple[keras.Model, tuple[Any, Any]]:
    return build(classes=KINDS + 1)
