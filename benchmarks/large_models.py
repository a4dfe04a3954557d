"""Workloads that are heavy in one way each: weights, activations, data or its pipeline."""

import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.footprint import BATCH_SIZE

# A batch of a slow pipeline waits this long, as on a disk or a network, and so many wait at once.
WAIT_SECONDS, WORKERS = 0.08, 8
BATCHES = 400
Workload = tuple[keras.Model, Any]


def _classifier(shape: tuple[int, ...], *hidden: Any, optimizer: str = "adam") -> keras.Model:
    model = keras.Sequential([keras.Input(shape), *hidden, layers.Dense(10)])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
    return model


def _drawn(shape: tuple[int, ...]) -> tf.data.Dataset:
    """Batches that are made as they are needed, so that no copy of the data counts for or against `fit`."""

    def batch(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        labels = tf.random.stateless_uniform([BATCH_SIZE], [index, 1], maxval=10, dtype=tf.int32)
        return tf.random.stateless_uniform([BATCH_SIZE, *shape], [index, 0]), labels

    return tf.data.Dataset.range(BATCHES).map(batch)


def wide() -> Workload:
    """16 MiB of weights, under Adam."""
    return _classifier((1024,), *(layers.Dense(1024, "relu") for _ in range(4))), _drawn((1024,))


def convolutional() -> Workload:
    blocks = (one for n in (16, 32) for one in (layers.Conv2D(n, 3), layers.BatchNormalization(), layers.ReLU()))
    return _classifier((48, 48, 3), *blocks, layers.GlobalAveragePooling2D()), _drawn((48, 48, 3))


def sequences() -> Workload:
    """Small inputs and weights, and far larger activations."""
    hidden = layers.Dense(128, "relu"), layers.Dense(128, "relu"), layers.GlobalAveragePooling1D()
    return _classifier((128, 1), *hidden, optimizer="sgd"), _drawn((128, 1))


def gigabyte() -> Workload:
    random = np.random.default_rng(0)
    x, y = random.random((2**18, 1024), np.float32), random.integers(10, size=2**18)
    return _classifier((1024,), layers.Dense(64, "relu")), (x, y)


def _slow_batch(index: Any) -> tuple[Any, Any]:
    time.sleep(WAIT_SECONDS)
    random = np.random.default_rng(int(index))
    return random.random((BATCH_SIZE, 64), np.float32), random.integers(10, size=BATCH_SIZE)


def waiting() -> Workload:
    def batch(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x, y = tf.numpy_function(_slow_batch, [index], (tf.float32, tf.int64))
        return tf.ensure_shape(x, [None, 64]), tf.ensure_shape(y, [None])

    data = tf.data.Dataset.range(BATCHES).map(batch, num_parallel_calls=WORKERS).prefetch(2)
    return _classifier((64,), layers.Dense(64, "relu")), data


def py_dataset() -> Workload:
    class Slow(keras.utils.PyDataset):
        def __len__(self) -> int:
            return BATCHES

        def __getitem__(self, index: int) -> tuple[Any, Any]:
            return _slow_batch(index)

    return _classifier((64,), layers.Dense(64, "relu")), Slow(workers=WORKERS)


def images() -> Workload:
    """A cheap model on 224 by 224 images that are at hand, so that any copy of them shows."""
    batch = next(iter(_drawn((224, 224, 3))))
    hidden = layers.AveragePooling2D(8), layers.Conv2D(8, 3, activation="relu"), layers.GlobalAveragePooling2D()
    return _classifier((224, 224, 3), *hidden), tf.data.Dataset.from_tensors(batch).repeat(BATCHES)
