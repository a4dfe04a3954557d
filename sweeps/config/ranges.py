"""Decide what a sweep covers, from the config, the workload's profile and what bracketing saw."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from stability import Axis, Observation, Settings, Space, bracket
from stability.settings import BATCH_SIZE, INIT_SCALE, SETTING_NAMES, WARMUP, show
from sweeps.config import Config
from sweeps.errors import InputError
from sweeps.tasks import Profile

USUAL_BATCH_SIZE = 32  # as in `fit`
# Clipping is swept from a tenth of the usual gradient's size, where it acts on every step, to ten times it.
CLIP_REACH = 10.0


def batch_sizes(config: Config, own: int, avoid: Collection[int] = ()) -> Axis:
    """The config's batch sizes, or else the usual ones and the user's own, each moved up past any to `avoid`."""
    usual = (
        next(size for size in itertools.count(start) if size not in avoid)
        for start in (*map(int, BATCH_SIZE.usual), own)
    )
    return config.space.batch_size or (Axis.of(own) if config.quick else Axis.of(*usual))


def scale_range(config: Config) -> Axis:
    """The config's init scales, or else the usual ones."""
    return config.space.init_scale or Axis.between(*INIT_SCALE.usual)


def usual_and_gentlest(config: Config, rate: float) -> tuple[Settings, Settings]:
    """For a workload that states no settings: usual ones, and those with the largest batch and the smallest init."""
    sizes, scales = config.space.batch_size or Axis.of(*BATCH_SIZE.usual), scale_range(config)
    size, scale = int(sizes.nearest(USUAL_BATCH_SIZE) or USUAL_BATCH_SIZE), scales.nearest(1.0) or 1.0
    usual = Settings(learning_rate=rate, batch_size=size, init_scale=scale)
    return usual, replace(usual, batch_size=int(sizes.high), init_scale=min(scales.low, *INIT_SCALE.usual))


def refuse_inert(config: Config, profile: Profile) -> None:
    """Stop if the config asks for values of a setting that cannot take effect."""
    for name in config.space.axes:
        profile.refuse_unknown(name)
    for name, reason in profile.inert.items():
        axis: Axis | None = config.space.axes.get(name)
        if name == "learning_rate":
            raise InputError(f"learning_rate cannot take effect: {reason}.")
        if axis is not None and axis.grid() != [profile.own.get(name)]:
            raise InputError(f"{name} cannot take effect: {reason}. Or remove `{name}` from `space`.")


def notes(space: Space, profile: Profile) -> list[str]:
    """What the user should know about settings that were not swept, or made no difference."""
    found = [
        f"{name} stays at {show(profile.own.get(name))} and was not swept: {reason}."
        for name, reason in profile.inert.items()
    ]
    if len(full := [size for size in space.batch_size.points if size >= (profile.rows or math.inf)]) > 1:
        found.append(f"The data has {profile.rows} rows, so batch sizes {', '.join(map(show, full))} all train alike.")
    return found


def own_slice(config: Config, profile: Profile) -> Settings:
    """The user's own settings, as far as the config allows."""
    own = profile.own
    return _space(config, profile, (), Axis.of(own.learning_rate), Axis.of(own.clip)).nearest(own)


def bracket_slice(config: Config, profile: Profile, avoid: Collection[int], *, below: float = math.inf) -> Settings:
    """Where bracketing starts: the user's own settings, unclipped, as far as the config allows.

    If batch sizes from `below` up run out of memory, it takes the smallest, to waste no more bursts on that.
    """
    if config.quick:
        return own_slice(config, profile)
    own = replace(profile.own, clip=None)
    space = _space(config, profile, avoid, Axis.of(own.learning_rate), Axis.of(None))
    usable = [size for size in space.batch_size.points if size not in avoid] or space.batch_size.points
    return replace(space, batch_size=Axis.of(*(usable if below == math.inf else usable[:1]))).nearest(own)


def swept_space(
    config: Config,
    profile: Profile,
    avoid: Collection[int],
    *,
    bracketed: Sequence[Observation],
    clip_size: float | None,
) -> Space:
    """The space to search. `clip_size` is the usual size of what clipping acts on, in a burst that learned."""
    if config.quick:
        rates = [observation.settings.learning_rate for observation in bracketed]
        return _space(config, profile, avoid, Axis.between(min(rates), max(rates)), Axis.of(profile.own.clip))
    middle = float(f"{clip_size:.1g}") if clip_size and 0 < clip_size < math.inf else 1.0
    ends = [
        float(f"{middle / CLIP_REACH:.1g}"),
        float(f"{middle * CLIP_REACH:.1g}"),
        profile.own.clip or middle,
    ]
    return _space(config, profile, avoid, bracket.rate_range(bracketed), Axis.between(min(ends), max(ends), off=True))


def _space(config: Config, profile: Profile, avoid: Collection[int], rates: Axis, clips: Axis) -> Space:
    ends = (*(() if config.quick else INIT_SCALE.usual), profile.own.init_scale)
    scales = Axis.between(min(ends), max(ends))
    defaults = (rates, batch_sizes(config, profile.own.batch_size, avoid), scales, clips)
    axes: dict[str, Any] = dict(zip(SETTING_NAMES, defaults, strict=True))
    own = {WARMUP.name: Axis.of(profile.own.warmup_steps)} if profile.own.warmup_steps else {}
    inert = {name: Axis.of(profile.own.get(name)) for name in profile.inert}
    return Space(**axes).changed(own | config.space.axes | inert)
