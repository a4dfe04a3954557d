"""The way back: put a sweep's recommendation on the user's own model."""

import logging
from typing import Any

from stability import Recommendation, Settings
from stability.space import ClipMode
from sweeps.answering import open_sweep
from sweeps.errors import InputError
from sweeps.folders import Location
from sweeps.paste import schedule_note
from sweeps.result import Result
from sweeps.tasks import CLIP_ATTRIBUTES

_log = logging.getLogger(__name__)


def apply(
    model: Any,
    sweep: Result | Location | None = None,
    *,
    settings: Recommendation | Settings | None = None,
    example: Any = None,
    clip_mode: ClipMode | None = None,
) -> Settings:
    """Give a freshly built, compiled model the recommended rate (or schedule peak), clipping and init scale.

    Returns the settings; pass their `batch_size` to `fit`. `settings` replaces the sweep's recommendation.
    A model that has no weights yet needs `example`, a batch of its inputs. With `settings` and `clip_mode` no sweep
    is read. The logger `sweeps` warns if the model or its files are not those that were swept.
    """
    from sweeps.training.apply import apply_settings, differences

    chosen = settings.settings if isinstance(settings, Recommendation) else settings
    if clip_mode is not None:
        if clip_mode not in CLIP_ATTRIBUTES:
            raise InputError(f"clip_mode: expected one of {', '.join(CLIP_ATTRIBUTES)}, got {clip_mode!r}.")
        if sweep is not None or chosen is None or chosen.init_scale != 1:
            raise InputError(
                "`clip_mode` stands in for a sweep, so give it with `settings` and no sweep. Their init_scale must "
                "be 1, since only a sweep knows which weights to scale."
            )
        apply_settings(model, chosen, clip_mode=clip_mode, scaled=(), example=example)
        return chosen

    result, _ = open_sweep(sweep)
    if result.profile.own_loop:
        raise InputError("This is the sweep of an own loop. Pass `result.recommend().settings` to that loop.")
    if chosen is None:
        if (recommendation := result.recommend()) is None:
            raise InputError(
                f"The sweep in {result.folder} found no safe settings that learn, so there are none to apply."
            )
        chosen = recommendation.settings
    apply_settings(model, chosen, clip_mode=result.profile.clip_mode, scaled=result.profile.scaled, example=example)
    if unlike := differences(model, result.profile):
        _log.warning(
            "This is not the model that the sweep %s measured: %s. The settings may not be safe for it, so sweep it.",
            result.folder.name,
            "; ".join(unlike),
        )
    if note := schedule_note(result, chosen):
        _log.warning("%s", note)
    return chosen
