"""Healthy workloads, one for each form that people's Keras code takes."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers, ops

ROWS = 200
CROSSENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def table(rows=ROWS):
    x = np.random.default_rng(0).normal(size=(rows, 6)).astype("float32")
    return x, np.argmax(x[:, :3] + 0.5 * x[:, 3:], axis=1)


def tokens():
    x = np.random.default_rng(0).integers(1, 7, size=(ROWS, 5))
    x[::2, 3:] = 0
    return x, x[:, 0] % 3


def compiled(model, optimizer=None, loss=CROSSENTROPY, **options):
    model.compile(optimizer or keras.optimizers.Adam(0.01), loss, **options)
    return model


def mlp(*middle, **options):
    return keras.Sequential([keras.Input((6,)), layers.Dense(12, "relu", **options), *middle, layers.Dense(3)])


def sequential():
    return compiled(mlp(layers.Dropout(0.1)), metrics=["accuracy"]), table()


def sequential_unbuilt():
    return compiled(keras.Sequential([layers.Dense(12, "relu"), layers.Dense(3)])), table()


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = layers.Dense(12, "tanh"), layers.Dense(3)

    def call(self, x):
        return self.out(self.hidden(x))


def subclassed():
    return compiled(Net()), table()


def batch_norm():
    return compiled(mlp(layers.BatchNormalization(momentum=0.999))), table()


def _two_heads(named):
    left, right = keras.Input((2,), name="left"), keras.Input((4,), name="right")
    hidden = layers.Dense(12, "relu")(layers.Concatenate()([left, right]))
    outputs = {"kind": layers.Dense(3, "softmax", name="kind")(hidden), "size": layers.Dense(1, name="size")(hidden)}
    x, y = table()
    parts = [{"left": left, "right": right}, outputs, {"kind": "sparse_categorical_crossentropy", "size": "mse"}]
    parts += [{"left": x[:, :2], "right": x[:, 2:]}, {"kind": y, "size": x[:, :1]}]
    inputs, outputs, loss, x, y = parts if named else [list(part.values()) for part in parts]
    return compiled(keras.Model(inputs, outputs), loss=loss), (x, y)


def dicts():
    return _two_heads(named=True)


def lists():
    return _two_heads(named=False)


class Sparsity(layers.Layer):
    def call(self, x):
        self.add_loss(0.01 * ops.mean(ops.abs(x)))
        return x


def regularized():
    return compiled(mlp(Sparsity(), kernel_regularizer=keras.regularizers.L2(0.01))), table()


class Reconstruct(Net):
    def call(self, x):
        self.add_loss(ops.mean(ops.square(super().call(x) - x[:, :3])))
        return x


def add_loss_only():
    return compiled(Reconstruct(), loss=None), table()[0]


def sample_weights():
    return compiled(mlp()), (*table(), np.linspace(0.1, 2, ROWS))


def class_weights():
    return compiled(mlp()), table(), {"class_weight": {0: 3.0, 1: 0.5, 2: 1.0}}


class OwnStep(Net):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def own_step():
    return compiled(OwnStep()), table()


class Autoencoder(keras.Model):
    """In the style of Keras's VAE example: no `call`, no compiled loss, and its own tracker."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = layers.Dense(4), layers.Dense(6)
        self.tracker = keras.metrics.Mean(name="total_loss")

    def train_step(self, data):
        x = data[0] if isinstance(data, tuple) else data
        with tf.GradientTape() as tape:
            loss = ops.mean(ops.square(self.decoder(self.encoder(x)) - x))
        self.optimizer.apply_gradients(
            zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True)
        )
        self.tracker.update_state(loss)
        return {"total_loss": self.tracker.result()}


def own_step_and_loss():
    return compiled(Autoencoder(), loss=None), table()[0]


def lstm():
    stack = [
        keras.Input((None,), dtype="int64"),
        layers.Embedding(7, 6, mask_zero=True),
        layers.LSTM(6),
        layers.Dense(3),
    ]
    return compiled(keras.Sequential(stack)), tokens()


def stateful_rnn():
    x, y = table()
    stack = [keras.Input(batch_shape=(20, 1, 6)), layers.GRU(6, stateful=True), layers.Dense(3)]
    return compiled(keras.Sequential(stack), keras.optimizers.Adam(0.01)), (x[:, None], y), {"batch_size": 20}


def attention():
    inputs = keras.Input((5,), dtype="int64")
    embedded = layers.Embedding(7, 8)(inputs)
    mixed = layers.LayerNormalization()(embedded + layers.MultiHeadAttention(2, 4)(embedded, embedded))
    return compiled(keras.Model(inputs, layers.Dense(3)(layers.Flatten()(mixed)))), tokens()


def _mixed(policy):
    keras.config.set_dtype_policy(policy)
    try:
        stack = [keras.Input((6,)), layers.Dense(12, "relu"), layers.Dense(3, dtype="float32")]
        return compiled(keras.Sequential(stack)), table()
    finally:
        keras.config.set_dtype_policy("float32")


def mixed_float16():
    return _mixed("mixed_float16")


def mixed_bfloat16():
    return _mixed("mixed_bfloat16")


def scheduled():
    schedule = keras.optimizers.schedules.CosineDecay(0.0, 100, warmup_target=0.01, warmup_steps=10)
    return compiled(mlp(), keras.optimizers.AdamW(schedule)), table()


def eager():
    def loss(y, logits):
        return CROSSENTROPY(y.numpy(), logits)

    return compiled(mlp(), loss=loss, run_eagerly=True), table()


def pretrained():
    """Values that stand for a trained layer's."""
    random = np.random.default_rng(5)
    return [random.normal(size=(6, 6)).astype("float32") * 0.4, random.normal(size=6).astype("float32") * 0.1]


def fine_tuning():
    frozen, loaded = layers.Dense(6, name="frozen", trainable=False), layers.Dense(6, "tanh", name="loaded")
    model = keras.Sequential([keras.Input((6,)), frozen, loaded, layers.Dense(3, name="head")])
    for layer in (frozen, loaded):
        layer.set_weights(pretrained())
    return compiled(model), table()


def own_seed():
    keras.utils.set_random_seed(42)
    return compiled(mlp(layers.Dropout(0.1), kernel_initializer=keras.initializers.HeNormal(seed=1))), table()


def own_initializer():
    return compiled(mlp(kernel_initializer=lambda shape, dtype=None: tf.random.normal(shape, stddev=0.3))), table()


def frames():
    x, y = table()
    return compiled(mlp()), (pd.DataFrame(x.astype("float64")).assign(extra=1).drop(columns=5), pd.Series(y))


def _dataset(rows=ROWS):
    return tf.data.Dataset.from_tensor_slices(table(rows))


def dataset_batched():
    return compiled(mlp()), _dataset().batch(16)


def dataset_unbatched():
    return compiled(Net()), _dataset()


def dataset_shuffled_and_augmented():
    noisy = _dataset().shuffle(ROWS).map(lambda x, y: (x + tf.random.normal([6], stddev=0.05), y))
    return compiled(mlp()), noisy.batch(16, drop_remainder=True).prefetch(2)


def dataset_endless():
    return compiled(mlp()), _dataset().repeat().batch(16)


def dataset_short():
    return compiled(mlp()), _dataset(42).batch(16)


class Batches(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.x, self.y = table()

    def __len__(self):
        return ROWS // 20

    def __getitem__(self, index):
        return [self.x[index * 20 : index * 20 + 20], self.y[index * 20 : index * 20 + 20]]


def py_dataset():
    return compiled(mlp()), Batches()


def generator():
    return compiled(mlp()), (tuple(Batches()[index]) for index in range(10))


def _padded(batch_size):
    x, y = tokens()
    rows = tf.data.Dataset.from_tensor_slices((x, y)).map(lambda row, label: (row[row > 0], label))
    return rows.bucket_by_sequence_length(lambda row, _: tf.shape(row)[0], [4], [batch_size, batch_size])


def _pooled():
    stack = [keras.Input((None,), dtype="int64"), layers.Embedding(7, 6), layers.GlobalMaxPooling1D(), layers.Dense(3)]
    return compiled(keras.Sequential(stack))


def bucketed():
    return _pooled(), _padded(16)


def bucketed_by_size():
    return _pooled(), _padded


def mobilenet():
    random = np.random.default_rng(0)
    y = random.integers(0, 3, 64)
    x = (random.normal(size=(64, 32, 32, 3)) * 0.3 + np.eye(3)[y][:, None, None]).astype("float32")
    model = keras.applications.MobileNetV2((32, 32, 3), alpha=0.35, weights=None, classes=3)
    return compiled(model, keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy"), (x, y)


MODELS = [
    sequential, sequential_unbuilt, subclassed, batch_norm, dicts, lists, regularized, add_loss_only, sample_weights,
    class_weights, own_step, own_step_and_loss, lstm, attention, mixed_float16, mixed_bfloat16, scheduled, eager,
    stateful_rnn, fine_tuning, own_seed, own_initializer, frames,
]  # fmt: skip
STREAMS = [
    dataset_batched, dataset_unbatched, dataset_shuffled_and_augmented, dataset_endless, dataset_short, py_dataset,
    generator, bucketed, bucketed_by_size,
]  # fmt: skip
