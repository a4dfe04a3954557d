"""When a burst's outcome is settled before its last step.

A full burst ends early only if it has diverged. One that is learning may still blow up, so it runs to its end, and
a mistake of this rule can only lower the safe limit. A short burst also ends once it has learned, or has stalled.
"""

import itertools
import math

import numpy as np

from stability.judge import judge
from stability.observation import CLEAR_GAIN
from stability.outcome import LEARNED_GAIN, MOVED_FAR, Outcome, Trace, above, gain
from stability.run_summary import RunSummary
from stability.signs import BLIND_EXPLODED_FACTOR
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
# A short burst is first looked at after this share of its patience, and then whenever its steps have grown this much.
FIRST_SHORT_LOOK, SHORT_LOOK_GROWTH = 2**-1.5, 2**0.5
# A loss that falls by this share from one quarter of the steps to the next may yet heal from a first spike.
HEALING_GAIN = 0.1
QUARTERS = 4


def looks(steps: int, warmup_steps: int) -> list[int]:
    """After how many steps a burst is looked at. Its `steps` include the warm-up."""
    judged = (max(math.ceil(share * (steps - warmup_steps)), MIN_STEPS) for share in LOOKS)
    return sorted({warmup_steps + step for step in judged if warmup_steps + step < steps})


def short_looks(patience: int, steps: int) -> list[int]:
    """After how many of its `steps` at the full rate a short burst is looked at.

    >>> short_looks(70, 200)
    [25, 35, 49, 70, 99, 140, 198]
    """
    growing = (round(patience * FIRST_SHORT_LOOK * SHORT_LOOK_GROWTH**count) for count in itertools.count())
    return [step for step in itertools.takewhile(steps.__gt__, growing) if step >= QUARTERS]


def has_learned(losses: Floats, reference: float, patience: int) -> bool:
    """Whether a short burst is well under the `reference` loss. Until its patience is spent, the lead must be clear."""
    return gain(_last_quarters(losses)[1], reference) >= (CLEAR_GAIN if len(losses) < patience else LEARNED_GAIN)


def has_stalled(losses: Floats, patience: int) -> bool:
    before, last = _last_quarters(losses)
    return len(losses) >= patience and gain(last, before) < HEALING_GAIN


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
    return judge(RunSummary.of(trace), may_heal=_may_heal) is not None


def _may_heal(run: RunSummary, outcome: Outcome) -> bool:
    before, last = _last_quarters(run.losses)
    if above(before, last, LEVEL_FACTOR) or above(last, before, LEVEL_FACTOR):
        return True
    if (probe := run.probe) is None:
        return run.still_falling
    lowest = min(before - probe.penalty, last - probe.penalty, probe.final_loss)
    hopeless = above(lowest, max(probe.start_loss, probe.constant_loss), HOPELESS_FACTOR) and not run.still_falling
    return not ((run.dead or hopeless) and run.moved > MOVED_FAR)


def _last_quarters(losses: Floats) -> tuple[float, float]:
    *_, before, last = np.array_split(losses, QUARTERS)
    return float(np.median(before)), float(np.median(last))
