"""absl flags, an endless `tf.data` pipeline, and a callback that warms up batch by batch."""

import numpy as np
import tensorflow as tf
from absl import app, flags
from tensorflow import keras

PEAK = flags.DEFINE_float("peak", 0.01, "The rate after the warm-up.")


class WarmUp(keras.callbacks.Callback):
    step = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = PEAK.value * min(self.step + 1, 4) / 4

    def on_train_batch_end(self, batch, logs=None):
        self.step += 1
        with open("rates.txt", "a") as file:
            file.write("one more")


def main(_):
    x = np.tile([[1.0], [-1.0]], (64, 1)).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, 3 * x)).shuffle(128).repeat().batch(16)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse")
    model.fit(data, epochs=3, steps_per_epoch=8, validation_data=(x, 3 * x), callbacks=[WarmUp()])


if __name__ == "__main__":
    app.run(main)
