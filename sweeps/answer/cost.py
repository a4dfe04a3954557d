"""What a sweep costs, as values and as words."""

from dataclasses import dataclass

from stability.diagnosis import counted
from sweeps.answer.sections import Section
from sweeps.config import Config

# A sweep that takes longer than this says so at its start.
LONG_SECONDS = 1800.0


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A sweep's expected `steps` of training, and its `seconds` by the wall clock on so many `workers`."""

    steps: int
    seconds: float
    workers: int
    counts_remedies: bool  # the user's own settings diverged in a trial burst
    steps_trained: int  # for this estimate
    config: Config


def duration(seconds: float) -> str:
    """Rounded to what a forecast can know.

    >>> duration(42), duration(1900), duration(22_000)
    ('42 seconds', '32 minutes', '6.1 hours')
    """
    if seconds < 120:
        return counted(max(round(seconds), 1), "second")
    return f"{round(seconds / 60)} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def cheaper_ways(config: Config) -> str:
    if config.quick:
        return "To spend less, lower `stability sweep --steps`, or set `--time-budget SECONDS`."
    return (
        "To spend less: `stability sweep --quick` sweeps only the rate, in about a quarter of the steps. "
        "Or set `--time-budget SECONDS`."
    )


def describe_estimate(estimate: Estimate) -> list[Section]:
    config = estimate.config
    cost = f"About {round(estimate.steps, -2):,} steps and {duration(estimate.seconds)}"
    sections = [Section("Estimate", f"{cost}, on {counted(estimate.workers, 'worker')}.")]
    if config.remedies and config.confirm_seeds:
        remedies = (
            "Your own settings diverged in a trial burst, so this counts the search for remedies."
            if estimate.counts_remedies
            else "If your own settings turn out not to be safe, the search for remedies may double it."
        )
        sections.append(Section("Remedies", f"{remedies} Without `--remedies` there is no such search."))
    return [
        *sections,
        Section("Cheaper", cheaper_ways(config)),
        Section("Note", f"Nothing was swept. The timing took {counted(estimate.steps_trained, 'step')}."),
    ]
