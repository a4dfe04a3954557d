"""Gradient descent on a noisy linear regression. At a large batch its edge is near 2 / 2 = 1."""

import numpy as np


def train(settings, seed, steps):
    random = np.random.default_rng(seed)
    truth = np.array([1.0, -2.0, 0.5, 1.5])
    weights = settings.init_scale * random.normal(size=4) * 0.2
    for _ in range(steps):
        x = random.normal(size=(settings.batch_size, 4))
        error = x @ (weights - truth) + 0.3 * random.normal(size=settings.batch_size)
        gradient = 2 * x.T @ error / settings.batch_size
        norm = np.linalg.norm(gradient)
        if settings.clip is not None:
            gradient *= min(settings.clip / norm, 1.0)
        weights -= settings.learning_rate * gradient
        yield np.mean(error**2), norm
