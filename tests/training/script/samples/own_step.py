"""A subclass with its own `train_step`, fed by a generator that runs once."""

import numpy as np
import tensorflow as tf
from tensorflow import keras


class Line(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, use_bias=False)

    def call(self, x):
        return self.dense(x)

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(x) - y))
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"loss": loss}


def batches():
    x = np.tile([[1.0], [-1.0]], (8, 1)).astype("float32")
    for _ in range(12):
        yield x, 3 * x


model = Line()
model.compile(keras.optimizers.SGD(0.01))
model.fit(batches(), steps_per_epoch=12)
