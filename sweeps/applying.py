"""The way back: put a sweep's recommendation on the user's own model."""

from typing import Any

from stability import Recommendation, Settings
from sweeps.api import load
from sweeps.errors import InputError
from sweeps.folders import Location
from sweeps.result import Result


def apply(
    model: Any,
    sweep: Result | Location | None = None,
    *,
    settings: Recommendation | Settings | None = None,
    example: Any = None,
) -> Settings:
    """Give a freshly built, compiled model the recommended rate (or schedule peak), clipping and init scale.

    Returns the settings; pass their `batch_size` to `fit`. `settings` replaces the sweep's recommendation.
    A model that has no weights yet needs `example`, a batch of its inputs.
    """
    from sweeps.training.apply import apply_settings

    result = sweep if isinstance(sweep, Result) else load(sweep)
    if result.profile.own_loop:
        raise InputError("This is the sweep of an own loop. Pass `result.recommend().settings` to that loop.")
    chosen = settings or result.recommend()
    if chosen is None:
        raise InputError(f"The sweep in {result.folder} found no safe settings that learn, so there are none to apply.")
    chosen = chosen.settings if isinstance(chosen, Recommendation) else chosen
    apply_settings(model, chosen, clip_mode=result.profile.clip_mode, scaled=result.profile.scaled, example=example)
    return chosen
