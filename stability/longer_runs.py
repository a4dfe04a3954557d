"""What failed confirmations add to a verdict, which itself speaks only of a burst's steps."""

from collections.abc import Iterable
from dataclasses import replace

from stability.boundary import Verdict
from stability.recommendation import Confirmation
from stability.space import show


def with_longer_runs(verdict: Verdict, confirmations: Iterable[Confirmation]) -> Verdict:
    """The verdict, with a warning if longer runs failed in its slice at its rate or a lower one."""
    settings = verdict.settings
    failed = [
        confirmation
        for confirmation in confirmations
        if confirmation.failures
        and confirmation.settings.learning_rate <= settings.learning_rate
        and replace(confirmation.settings, learning_rate=settings.learning_rate) == settings
    ]
    if not failed:
        return verdict
    lowest = min(failed, key=lambda confirmation: confirmation.settings.learning_rate)
    warning = (
        f"Beware: {lowest.failures} of {lowest.runs} longer runs, of {lowest.steps:,} steps, failed with these "
        f"other settings at rate {show(lowest.settings.learning_rate)}."
    )
    return replace(verdict, reason=f"{verdict.reason} {warning}")
