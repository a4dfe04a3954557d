"""A loop that had a `warmup_steps` of its own before that was a setting."""

import numpy as np


def train(seed, steps, learning_rate=2.0, batch_size=32, warmup_steps=20):
    random = np.random.default_rng(seed)
    weights = 1 + 0.1 * random.normal(size=3)
    for step in range(steps):
        yield np.mean(weights**2) + 0.01
        gradient = 2 * weights + 0.1 * random.normal(size=3) / batch_size**0.5
        weights = weights - learning_rate * min((step + 1) / warmup_steps, 1) * gradient
