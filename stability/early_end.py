"""When a burst's outcome is settled before its last step.

Only a burst that has diverged ends early. One that is learning may still blow up, so it always runs to its end, and
a mistake of this rule can only lower the safe limit.
"""

import math

import numpy as np

from stability.outcome import BLIND_EXPLODED_FACTOR, LEARNED_GAIN, MOVED_FAR, Trace, above, gain, label, still_falling
from stability.space import Floats

# A burst is looked at after these shares of its steps past the warm-up, for as long as each look finds it stuck.
LOOKS = (0.2, 0.3, 0.4, 0.5, 0.7)
# No look comes sooner than this: up to there, runs that go on to learn may still lie dead after their first spike.
MIN_STEPS = 40
# A burst is stuck if the median of this many last losses shows no learning.
RECENT_STEPS = 20
# The loss is level if the medians of the last two quarters are within this factor. One that still rises is left to
# run, since how far it gets tells how far the edge is.
LEVEL_FACTOR = 1.25
# A level loss is hopeless this many times above both the start and a constant output's.
HOPELESS_FACTOR = 2.0


def looks(steps: int, warmup_steps: int) -> list[int]:
    """After how many steps a burst is looked at. Its `steps` include the warm-up."""
    judged = (max(math.ceil(share * (steps - warmup_steps)), MIN_STEPS) for share in LOOKS)
    return sorted({warmup_steps + step for step in judged if warmup_steps + step < steps})


def is_stuck(losses: Floats, constant_loss: float | None) -> bool:
    """Whether a burst is worth measuring. Without a constant output's loss, only one that has exploded is."""
    recent = float(np.median(losses[-RECENT_STEPS:]))
    if constant_loss is None:
        return above(recent, float(np.max(losses[:2])), BLIND_EXPLODED_FACTOR)
    return gain(recent, constant_loss) < LEARNED_GAIN


def is_settled(trace: Trace) -> bool:
    """Whether the burst has diverged, and its loss has levelled off with a dead model or far above its start.

    >>> is_settled(Trace(losses=np.array([1.0, 1.0, *[50.0] * 38])))
    True
    """
    losses = trace.judged_losses
    before, last = (float(np.median(quarter)) for quarter in np.array_split(losses, 4)[2:])
    level = not above(before, last, LEVEL_FACTOR) and not above(last, before, LEVEL_FACTOR)
    if not (level and label(trace).diverged):
        return False
    if (probe := trace.probe) is None:
        return not still_falling(losses)
    ordinary = max(probe.start_loss, probe.constant_loss)
    lowest = min(before - probe.penalty, last - probe.penalty, probe.final_loss)
    hopeless = above(lowest, ordinary, HOPELESS_FACTOR) and not still_falling(losses)
    return (probe.dead or hopeless) and (trace.moved or 0.0) > MOVED_FAR
