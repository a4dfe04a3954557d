"""The start of the search: bracket the edge in one slice, and from that fix the ranges that the config left open.

A quick sweep spends all its bursts here.
"""

from dataclasses import replace
from functools import partial

from stability import Outcome, Settings, Space, rate_search
from stability.bracket import budget, next_rates
from stability.ceiling import same_slice
from stability.diagnosis import Diagnosis
from sweeps.answer import memory
from sweeps.config import Config, ranges
from sweeps.engine.runs import Runs
from sweeps.folder import Record
from sweeps.tasks import Phase, Profile


def bracket(config: Config, runs: Runs, profile: Profile, diagnosis: Diagnosis) -> None:
    while True:
        start, records = _slice(config, runs, profile, diagnosis)
        tried = [record.observation for record in records]
        if not config.quick and len(runs.of(Phase.BRACKET)) == 1:  # The user's own settings alone bracket nothing.
            tried = []
        left = (config.bursts if config.quick else budget(config.bursts)) - len(runs.of(Phase.BRACKET))
        ask = partial(rate_search.next_rates, count=runs.workers, left=left) if config.quick else next_rates
        rates = ask(tried, start=start.learning_rate, allowed=config.space.learning_rate) if left > 0 else []
        done = [] if config.quick else [record.burst.settings.learning_rate for record in records]
        if not (rates := [rate for rate in rates if rate not in done][:left]):
            return
        settings = [replace(start, learning_rate=rate) for rate in rates]
        numbers = runs.launch(
            Phase.BRACKET, settings, steps=config.steps, mode=profile.mode, patience=config.short_steps
        )
        runs.wait_for(numbers, stage=Phase.BRACKET)


def space_around(config: Config, runs: Runs, profile: Profile, diagnosis: Diagnosis) -> Space:
    _, records = _slice(config, runs, profile, diagnosis)
    survivors = [record for record in records if record.outcome in (Outcome.STABLE, Outcome.SLOW)]
    best = min(survivors, key=lambda record: record.observation.final_loss or 0.0, default=None)
    tried = [record.observation for record in records or runs.settled(Phase.BRACKET)]
    return ranges.swept_space(
        config, profile, _ruled_out(diagnosis), bracketed=tried, clip_size=best.clip_size if best else None
    )


def _slice(config: Config, runs: Runs, profile: Profile, diagnosis: Diagnosis) -> tuple[Settings, list[Record]]:
    """The slice to bracket, which moves if its batch size runs out of memory, and the bursts that ran there."""
    start = ranges.bracket_slice(config, profile, _ruled_out(diagnosis), below=memory.too_large(runs.records.values()))
    return start, [one for one in runs.settled(Phase.BRACKET) if same_slice(one.burst.settings, start)]


def _ruled_out(diagnosis: Diagnosis) -> set[int]:
    return {exclusion.batch_size for exclusion in diagnosis.exclusions}
