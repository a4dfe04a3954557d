"""What longer runs add to a verdict, which itself speaks only of a burst's steps."""

from collections.abc import Iterable
from dataclasses import replace

from stability.boundary import Verdict
from stability.drift import Drift
from stability.recommendation import Confirmation
from stability.space import show


def with_longer_runs(verdict: Verdict, confirmations: Iterable[Confirmation], drift: Drift | None = None) -> Verdict:
    """The verdict, with a warning if longer runs failed at or below its rate, or their edge lies too low for it."""
    warning = _failed_below(verdict, confirmations) or _drifts_past(verdict, drift)
    return replace(verdict, reason=f"{verdict.reason} Beware: {warning}") if warning else verdict


def _failed_below(verdict: Verdict, confirmations: Iterable[Confirmation]) -> str | None:
    settings = verdict.settings
    failed = [
        confirmation
        for confirmation in confirmations
        if confirmation.failures
        and confirmation.settings.learning_rate <= settings.learning_rate
        and replace(confirmation.settings, learning_rate=settings.learning_rate) == settings
    ]
    if not failed:
        return None
    lowest = min(failed, key=lambda confirmation: confirmation.settings.learning_rate)
    return (
        f"{lowest.failures} of {lowest.runs} longer runs, of {lowest.steps:,} steps, failed with these "
        f"other settings at rate {show(lowest.settings.learning_rate)}."
    )


def _drifts_past(verdict: Verdict, drift: Drift | None) -> str | None:
    limit = verdict.max_safe_learning_rate
    if not (drift and limit and verdict.safe and drift.rules_out(verdict.settings.learning_rate, limit)):
        return None
    if drift.factor is None:
        return f"all {drift.runs} runs of {drift.steps:,} steps failed, so their edge may lie below this rate."
    if drift.safe_share < drift.factor:
        return f"a run of {drift.steps:,} steps failed at {drift.safe_share:.2g} times the highest safe rate."
    return f"runs of {drift.steps:,} steps failed at about {drift.factor:.2g} times the rate at which bursts do."
