"""The quadratic loop, with a loss that can overflow, and a crash on some seeds whose message is markup."""

import math

from stability import Settings
from tests.workloads import quadratic

MESSAGE = "=HYPERLINK(1) </script><b id='injected'>bold</b>"


class Crash(Exception):
    pass


def train(seed, steps, learning_rate=0.001, batch_size=32, init_scale=1.0, clip=None):
    settings = Settings(learning_rate=learning_rate, batch_size=batch_size, init_scale=init_scale, clip=clip)
    if seed % 19 == 3 and steps == 100:
        raise Crash(MESSAGE)
    for loss, norm in quadratic.train(settings, seed, steps):
        yield (loss, norm) if loss < 1e30 else (math.inf, math.inf)
