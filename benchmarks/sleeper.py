"""A stand-in for a GPU: an own loop that sleeps instead of training, with an edge that depends on every setting."""

import math
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# On two cores, dozens of workers take longer to start than to sleep through a sweep. So each waits for the others.
Path(f"started-{os.getpid()}").touch()
while len(list(Path().glob("started-*"))) < int(os.environ["SLEEPERS"]):
    time.sleep(0.2)


def train(settings: Any, seed: int, steps: int) -> Iterator[float]:
    time.sleep(float(os.environ["BURST_SECONDS"]))
    edge = 0.1 * settings.batch_size**0.3 / settings.init_scale**0.5 * (1 + 1 / (settings.clip or math.inf))
    share = settings.learning_rate / edge * random.Random(seed).lognormvariate(0, 0.15)
    for step in range(steps):
        yield math.inf if share > 1 else 1 / (1 + share * step)
