"""Find the edge of one slice with a warm-up, in a sweep whose space has none."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stability.boundary import DEFAULT_RISK, Boundary
from stability.observation import Observation
from stability.outcome import Outcome
from stability.proposal import Proposer
from stability.settings import WARMUP, Settings
from stability.space import Axis, Space

# Warm-ups are tried that are this many times as long as a burst, the second only if the first does not help.
LENGTHS = (1, 4)
# If this many bursts at the user's own rate all fail, a length is given up.
PROBES = 2
# Then rates rise by this factor, two at a time, until one fails.
CLIMB = 3.0
# One length gets this many bursts, in rounds whose rates do not depend on the number of workers.
BURSTS, ROUND = 24, 4
# While the user's rate is probably safe and not yet surely, up to this many more run, in rounds of so many, between
# that rate and this many times it.
SETTLING_BURSTS, SETTLING_ROUND, SETTLING_REACH = 24, 8, 2.0


def space_of(swept: Space, own: Settings, lengths: Sequence[int]) -> Space:
    pinned = {name: Axis.of(own.get(name)) for name in swept.slice_names}
    return swept.changed(pinned | {WARMUP.name: Axis.of(*lengths)})


def next_settings(swept: Space, settings: Settings, so_far: Sequence[Observation], *, seed: int) -> list[Settings]:
    """The next round in the slice of `settings`, given the bursts of every length so far; empty once it is done."""
    tried = [one for one in so_far if one.settings.warmup_steps == settings.warmup_steps]
    if len(tried) < PROBES:
        return [settings] * (PROBES - len(tried))
    survived = [one for one in tried if one.outcome in (Outcome.STABLE, Outcome.SLOW)]
    if not survived or len(tried) >= BURSTS + SETTLING_BURSTS:
        return []
    if len(tried) >= BURSTS:
        verdict = fit(swept, so_far, seed=seed).check(settings)
        if verdict.safe or (verdict.risk or 0.0) > DEFAULT_RISK:
            return []
        higher = np.minimum(
            settings.learning_rate * np.geomspace(1, SETTLING_REACH, SETTLING_ROUND), swept.learning_rate.high
        )
        return [replace(settings, learning_rate=float(f"{rate:.6g}")) for rate in higher]
    rates, top = swept.learning_rate, max(one.settings.learning_rate for one in tried)
    if len(survived) == len(tried) and top < rates.high:
        climbing = (min(float(f"{top * CLIMB**power:.4g}"), rates.high) for power in (1, 2))
        return [replace(settings, learning_rate=rate) for rate in climbing]
    # Rates far below the user's would say nothing about theirs.
    near = Axis.between(max(settings.learning_rate / CLIMB, rates.low), rates.high)
    proposer = Proposer(replace(space_of(swept, settings, [settings.warmup_steps]), learning_rate=near), seed=seed)
    proposer.learn(tried)
    return [proposer.propose(index) for index in range(len(tried), min(len(tried) + ROUND, BURSTS))]


def fit(swept: Space, tried: Sequence[Observation], *, seed: int) -> Boundary:
    """One boundary for every length. Not all of the bursts may have crashed."""
    lengths = [one.settings.warmup_steps for one in tried]
    return Boundary.fit(space_of(swept, tried[0].settings, lengths), tried, seed=seed)
