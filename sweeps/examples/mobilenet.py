"""A MobileNet-style classifier whose depthwise head has BatchNorm on a 1x1 map, trained at batch size 1.

One value has no variance, so the model never learns and its moving variance decays to 0, under a finite loss.
A sweep rules that batch size out. `fixed` is the same model at batch size 32.
"""

from typing import Any

import keras
from keras import layers

from sweeps.examples._scenes import KINDS, SIDE, scenes


def normalized(layer: keras.Layer) -> list[keras.Layer]:
    return [layer, layers.BatchNormalization(momentum=0.9, name=f"{layer.name}_norm"), layers.ReLU(6.0)]


def build(batch_size: int = 1) -> tuple[keras.Model, dict[str, Any]]:
    model = keras.Sequential(
        [
            keras.Input((SIDE, SIDE, 3)),
            *normalized(layers.Conv2D(8, 3, strides=2, padding="same", use_bias=False, name="stem")),
            layers.DepthwiseConv2D(3, strides=2, padding="same", use_bias=False, name="depthwise"),
            layers.Conv2D(12, 1, activation="relu6", name="pointwise"),
            *normalized(layers.DepthwiseConv2D(SIDE // 4, use_bias=False, name="head")),
            layers.Flatten(),
            layers.Dense(KINDS, name="classifier"),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.03, momentum=0.9), loss)
    data = scenes()
    return model, {"x": data.images, "y": data.kinds, "batch_size": batch_size}


def fixed() -> tuple[keras.Model, dict[str, Any]]:
    return build(batch_size=32)
