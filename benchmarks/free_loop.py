"""An own loop that costs nothing, with an edge that depends on every setting. A sweep of it is all overhead."""

import math
import random
from collections.abc import Iterator
from typing import Any


def train(settings: Any, seed: int, steps: int) -> Iterator[float]:
    edge = 0.1 * settings.batch_size**0.3 / settings.init_scale**0.5 * (1 + 1 / (settings.clip or math.inf))
    share = settings.learning_rate / edge * random.Random(seed).lognormvariate(0, 0.15)
    for step in range(steps):
        yield math.inf if share > 1 else 1 / (1 + share * step)
