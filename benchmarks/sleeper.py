"""A stand-in for a GPU: an own loop that sleeps instead of training, with an edge that depends on every setting."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import free_loop

# On two cores, dozens of workers take longer to start than to sleep through a sweep. So each waits for the others.
Path(f"started-{os.getpid()}").touch()
while len(list(Path().glob("started-*"))) < int(os.environ["SLEEPERS"]):
    time.sleep(0.2)


def train(settings: Any, seed: int, steps: int) -> Iterator[float]:
    time.sleep(float(os.environ["BURST_SECONDS"]))
    yield from free_loop.train(settings, seed, steps)
