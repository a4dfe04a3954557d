"""A trained model, tuned further: the higher the rate, the further above its start it ends."""

import numpy as np


def train(seed, steps, learning_rate=0.002, batch_size=32):
    random = np.random.default_rng(seed)
    loss = 0.3
    for _ in range(steps):
        yield loss + random.normal() * 0.05 / batch_size**0.5
        floor = 0.1 + 30 * learning_rate / batch_size
        loss = floor + abs(loss - floor) * (1 - 2 * learning_rate) ** 2
