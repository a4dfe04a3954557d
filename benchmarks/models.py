"""The benchmark's own models. They are small so that brute force is affordable on two cores."""

import gzip
import os
from functools import cache
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers
from sklearn.datasets import make_classification, make_friedman1
from sklearn.neural_network import MLPClassifier

# Where Debian's dataset-fashion-mnist package puts the data.
FASHION_FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
FASHION_ROWS, PRETRAINING_ROWS = 12_800, 9_000
Workload = tuple[keras.Model, tuple[Any, Any]]


@cache
def fashion() -> tuple[Any, Any]:
    """Fashion-MNIST's first images, averaged down to 14 by 14 pixels."""
    if not FASHION_FOLDER.is_dir():
        raise SystemExit(f"No {FASHION_FOLDER}. Install Debian's dataset-fashion-mnist, or set FASHION_MNIST.")
    with gzip.open(FASHION_FOLDER / "train-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(16 + FASHION_ROWS * 784), np.uint8, offset=16)
    with gzip.open(FASHION_FOLDER / "train-labels-idx1-ubyte.gz") as file:
        labels = np.frombuffer(file.read(8 + FASHION_ROWS), np.uint8, offset=8)
    return (images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)) / 255).astype("float32"), labels.astype("int64")


def _classifier(inputs: Any, features: Any, optimizer: Any) -> keras.Model:
    model = keras.Model(inputs, layers.Dense(10)(features))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def cnn() -> Workload:
    x, y = fashion()
    features = inputs = keras.Input((14, 14, 1))
    for filters in (8, 16):
        features = layers.Conv2D(filters, 3, strides=2, use_bias=False)(features)
        features = layers.ReLU()(layers.BatchNormalization()(features))
    return _classifier(inputs, layers.Flatten()(features), keras.optimizers.SGD(0.01, momentum=0.9)), (x[..., None], y)


def rnn() -> Workload:
    """Reads an image two rows at a time."""
    x, y = fashion()
    inputs = keras.Input((7, 28))
    return _classifier(inputs, layers.SimpleRNN(24)(inputs), keras.optimizers.SGD(0.01)), (x.reshape(-1, 7, 28), y)


def transformer(optimizer: Any = None) -> Workload:
    """One post-norm block over an image's quarters, with a linear warm-up and a cosine decay."""
    x, y = fashion()
    inputs = keras.Input((4, 49))
    tokens = layers.EinsumDense("btp,tpd->btd", (4, 16), bias_axes="td")(inputs)
    tokens = layers.LayerNormalization()(tokens + layers.MultiHeadAttention(2, 8)(tokens, tokens))
    tokens = layers.LayerNormalization()(tokens + layers.Dense(16)(layers.Dense(32, activation="relu")(tokens)))
    schedule = keras.optimizers.schedules.CosineDecay(0.0, 4000, warmup_target=1e-3, warmup_steps=50)
    model = _classifier(inputs, layers.GlobalAveragePooling1D()(tokens), optimizer or keras.optimizers.Adam(schedule))
    return model, (x.reshape(-1, 2, 7, 2, 7).transpose(0, 1, 3, 2, 4).reshape(-1, 4, 49), y)


def dropout() -> Workload:
    """A classifier with momentum and dropout, whose edge climbs steeply with the batch size."""
    x, y = fashion()
    features = inputs = keras.Input((196,))
    for units in (48, 32):
        features = layers.Dropout(0.2)(layers.Dense(units, "relu")(features))
    return _classifier(inputs, features, keras.optimizers.SGD(0.01, momentum=0.9)), (x.reshape(-1, 196), y)


def autoencoder() -> Workload:
    """It squeezes an image, pooled to 7 by 7, through 12 units."""
    x = fashion()[0].reshape(-1, 7, 2, 7, 2).mean(axis=(2, 4)).reshape(-1, 49)
    sizes = [layers.Dense(32, "gelu"), layers.Dense(12), layers.Dense(32, "gelu"), layers.Dense(49, "sigmoid")]
    model = keras.Sequential([keras.Input((49,)), *sizes])
    model.compile(keras.optimizers.RMSprop(1e-3), "mse")
    return model, (x, x)


def residual() -> Workload:
    """Two residual blocks with layer normalization, under AdamW."""
    x, y = fashion()
    features = layers.Dense(24)(inputs := keras.Input((196,)))
    for _ in range(2):
        features = features + layers.Dense(24)(layers.Dense(32, "gelu")(layers.LayerNormalization()(features)))
    return _classifier(inputs, features, keras.optimizers.AdamW(1e-3)), (x.reshape(-1, 196), y)


def friedman() -> Workload:
    """Friedman's first regression problem (1991), with tanh units under Nesterov momentum, at too high a rate."""
    x, y = make_friedman1(4000, noise=1.0, random_state=0)
    model = keras.Sequential([keras.Input((10,)), layers.Dense(32, "tanh"), layers.Dense(16, "tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5, momentum=0.8, nesterov=True), "mse")
    return model, ((2 * x - 1).astype("float32"), ((y - y.mean()) / y.std()).astype("float32")[:, None])


def selu() -> Workload:
    """Three self-normalizing layers under Adagrad, on generated classes."""
    x, y = make_classification(6000, 24, n_informative=10, n_classes=6, random_state=0)
    features = inputs = keras.Input((24,))
    for _ in range(3):
        features = layers.Dense(24, "selu", kernel_initializer="lecun_normal")(features)
    return _classifier(inputs, features, keras.optimizers.Adagrad(0.05)), ((x / x.std(axis=0)).astype("float32"), y)


def inpainting() -> Workload:
    """It predicts the lower half of an image, pooled to 7 by 7, from the upper, with leaky units under Nadam."""
    x = fashion()[0].reshape(-1, 7, 2, 7, 2).mean(axis=(2, 4)).reshape(-1, 49)
    model = keras.Sequential([keras.Input((28,)), layers.Dense(40, "leaky_relu"), layers.Dense(21)])
    model.compile(keras.optimizers.Nadam(1e-3), "mse")
    return model, (x[:, :28], x[:, 28:])


def gated() -> Workload:
    """Two gated linear units under SGD with a little momentum, on images pooled to 7 by 7."""
    x, y = fashion()
    features = inputs = keras.Input((49,))
    for _ in range(2):
        features = layers.Dense(24, "silu")(features) * layers.Dense(24)(features)
    pooled = x.reshape(-1, 7, 2, 7, 2).mean(axis=(2, 4)).reshape(-1, 49)
    return _classifier(inputs, features, keras.optimizers.SGD(0.05, momentum=0.5)), (4 * pooled - 1, y)


def topics() -> Workload:
    """It tells the topic of twelve generated words from the mean of their embeddings, under Adamax."""
    random, words = np.random.default_rng(0), 200
    y, chances = random.integers(10, size=8000), random.dirichlet([0.3] * words, size=10)
    x = np.stack([random.choice(words, 12, p=chances[topic]) for topic in y]).astype("int32")
    inputs = keras.Input((12,), dtype="int32")
    features = layers.Dense(24, "relu")(layers.GlobalAveragePooling1D()(layers.Embedding(words, 16)(inputs)))
    return _classifier(inputs, features, keras.optimizers.Adamax(0.01)), (x, y)


def noisy() -> Workload:
    """A regression whose best model is 6% under a constant's loss."""
    random = np.random.default_rng(0)
    x = random.normal(size=(25_000, 8)).astype("float32")
    signal = np.tanh(x[:, :1]) + 0.5 * x[:, 1:2] * x[:, 2:3]
    y = 0.06**0.5 * signal / signal.std() + 0.94**0.5 * random.normal(size=signal.shape)
    model = keras.Sequential([keras.Input((8,)), layers.Dense(64, "relu"), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-3), "mse")
    return model, (x, y.astype("float32"))


def recommender() -> Workload:
    """Matrix factorization of generated ratings, with room to memorize their noise."""
    random, users, items = np.random.default_rng(0), 500, 300
    pairs = np.column_stack([random.integers(users, size=25_000), random.integers(items, size=25_000)])
    tastes, traits = random.normal(size=(users, 4)), random.normal(size=(items, 4))
    ratings = 0.3 * (tastes[pairs[:, 0]] * traits[pairs[:, 1]]).sum(axis=1) + 0.4 * traits[pairs[:, 1], 0]
    y = (ratings + 0.7 * random.normal(size=len(pairs)))[:, None].astype("float32")
    inputs = keras.Input((2,), dtype="int32")
    user, item = layers.Embedding(users, 16)(inputs[:, 0]), layers.Embedding(items, 16)(inputs[:, 1])
    model = keras.Model(inputs, layers.Dot(axes=1)([user, item]) + layers.Embedding(items, 1)(inputs[:, 1]))
    model.compile(keras.optimizers.Adam(1e-3), "mse")
    return model, (pairs.astype("int32"), y)


@cache
def _pretrained() -> list[Any]:
    x, y = fashion()
    trained = MLPClassifier((64,), max_iter=60, random_state=0, early_stopping=True)
    trained.fit(x[:PRETRAINING_ROWS].reshape(-1, 196), y[:PRETRAINING_ROWS])
    return [weight for pair in zip(trained.coefs_, trained.intercepts_, strict=True) for weight in pair]


def fine_tuning() -> Workload:
    """A classifier that was trained on the first images, to be tuned on the others."""
    x, y = fashion()
    inputs = keras.Input((196,))
    model = _classifier(inputs, layers.Dense(64, "relu")(inputs), keras.optimizers.Adam(1e-4))
    model.set_weights(_pretrained())
    return model, (x[PRETRAINING_ROWS:].reshape(-1, 196), y[PRETRAINING_ROWS:])
