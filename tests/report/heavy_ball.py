"""Momentum on a quadratic whose top curvature is 2, so the edge is at 1 + momentum. It takes every kind of setting."""

import numpy as np

CURVATURES = np.array([2.0, 1.0, 0.5])


def train(
    seed,
    steps,
    learning_rate=3.0,
    batch_size=32,
    init_scale=1.0,
    clip=None,
    warmup_steps=0,
    momentum=0.5,
    weight_decay=0.0,
    epsilon=1e-7,
):
    random = np.random.default_rng(seed)
    weights, velocity = 1 + 0.1 * init_scale * random.normal(size=3), np.zeros(3)
    for step, noise in enumerate(random.normal(size=(steps, 3)) * 0.01 / batch_size**0.5):
        gradient = (CURVATURES + weight_decay + epsilon) * weights + noise
        norm = float(np.linalg.norm(gradient))
        yield float(CURVATURES @ weights**2), norm
        velocity = momentum * velocity + gradient * (min(clip / norm, 1) if clip else 1)
        weights = weights - learning_rate * min((step + 1) / (warmup_steps or 1), 1) * velocity
