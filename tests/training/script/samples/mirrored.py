"""Built under a strategy, with 8 rows for each replica, from a `Sequence`."""

import numpy as np
import tensorflow as tf
from tensorflow import keras


class Rows(keras.utils.Sequence):
    def __init__(self, size):
        super().__init__()
        self.x = np.tile([[1.0], [-1.0]], (size // 2, 1))

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.x, 3 * self.x


strategy = tf.distribute.MirroredStrategy()
with strategy.scope():
    net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    net.compile(keras.optimizers.SGD(0.01), "mse")
net.fit(Rows(8 * strategy.num_replicas_in_sync), epochs=2)
