"""Momentum on a bowl whose loss levels off, so that a burst past the edge explodes and stays finite."""

import numpy as np


def train(seed, steps, learning_rate=2.0, batch_size=32, momentum=0.0):
    random = np.random.default_rng(seed)
    weights, velocity = 1 + 0.1 * random.normal(size=3), 0.0
    for _ in range(steps):
        yield np.mean(weights**2) + 0.01
        velocity = momentum * velocity - learning_rate * (2 * weights + 0.1 * random.normal(size=3) / batch_size**0.5)
        weights = np.clip(weights + velocity, -10, 10)
