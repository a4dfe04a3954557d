"""A bowl that is steep where training starts and flat at its bottom, so a warm-up lets it bear a higher rate."""

import math
import random


def train(seed, steps, learning_rate=0.9, batch_size=32, init_scale=1.0, clip=None, warmup_steps=0, momentum=0.0):
    noise = random.Random(seed)
    weight, velocity = init_scale * noise.gauss(1.5, 0.05), 0.0
    for step in range(steps):
        gradient = weight**3 + weight / 2 + noise.gauss(0, 0.1 / math.sqrt(batch_size))
        yield weight**4 / 4 + weight**2 / 4 + 0.05, abs(gradient)
        if clip is not None:
            gradient = max(min(gradient, clip), -clip)
        velocity = momentum * velocity - learning_rate * min((step + 1) / (warmup_steps + 1), 1) * gradient
        weight += velocity
