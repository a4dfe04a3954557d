"""The stage that proves each way to make the user's settings safe by one change."""

import itertools
from dataclasses import replace

from stability import Observation, Settings, warmup_search
from stability.boundary import DEFAULT_RISK
from stability.settings import WARMUP
from sweeps.config import Config
from sweeps.engine import long_runs
from sweeps.engine.runs import Runs
from sweeps.folder import Ledger
from sweeps.report.result import Result
from sweeps.tasks import Phase, Tick

# The bursts with a warm-up have no row among the others. Their numbers lie past those of all other runs.
FIRST_NUMBER = 3 * 10**7
# A setting is given up when this many of its values have failed their long runs.
MAX_FAILED_VALUES = 2


def try_remedies(config: Config, runs: Runs, ledger: Ledger, result: Result) -> Result:
    if not (config.remedies and result.needs_remedy(DEFAULT_RISK) and result.profile.arguments is not None):
        return result
    for name in result.remedy_names:
        for length in _warmup_lengths(config, result) if name == WARMUP.name else ():
            _search(config, runs, ledger, result, replace(result.present, warmup_steps=length))
            result = _prove(config, runs, ledger, long_runs.updated(config, runs, ledger, result), name)
            if result.remedy(name, DEFAULT_RISK):
                break
        result = _prove(config, runs, ledger, result, name)
    # Long runs that failed lower every limit, which may have changed the recommendation.
    return long_runs.try_out(config, runs, ledger, result)


def _warmup_lengths(config: Config, result: Result) -> list[int]:
    """Those to try beside the space. There are none if the config lists the warm-up, or if nothing diverged."""
    own, profile = result.present, result.profile
    if WARMUP.name in config.space.axes or not profile.takes_warmup or result.boundary.space.outside(own):
        return []
    if not (result.boundary.diverged or result.boundary.ceilings):
        return []
    lengths = (factor * config.steps for factor in warmup_search.LENGTHS)
    return [length for length in lengths if length > max(own.warmup_steps, profile.own_warmup)]


def _search(config: Config, runs: Runs, ledger: Ledger, result: Result, settings: Settings) -> None:
    kept = list(ledger.facts.warmup_bursts)

    def so_far() -> list[Observation]:
        return [record.observation for record in sorted(kept, key=lambda record: record.burst.number)]

    def tick() -> Tick:
        done = sum(record.burst.settings.warmup_steps == settings.warmup_steps for record in kept)
        return Tick(stage=Phase.WARMUP, done=done, total=max(done, warmup_search.BURSTS))

    space = result.boundary.space
    # However it goes, these bursts are no more than the sweep was given.
    while chosen := warmup_search.next_settings(space, settings, so_far(), seed=config.seed)[
        : config.bursts - len(kept)
    ]:
        numbers = itertools.count(max((record.burst.number + 1 for record in kept), default=FIRST_NUMBER))
        bursts = runs.numbered(Phase.WARMUP, chosen, numbers, steps=config.steps, mode=result.profile.mode)
        for record, _ in runs.run_aside(bursts, tick):
            kept.append(record)
            ledger.note(warmup_bursts=kept)


def _prove(config: Config, runs: Runs, ledger: Ledger, result: Result, name: str) -> Result:
    """Measure a remedy's loss and confirm it; after a failure, take the setting's next value."""
    own = result.present
    while config.confirm_seeds and (remedy := result.remedy(name, DEFAULT_RISK)):
        before = result.long_runs
        failed = {one.settings for one in before if one.failed and one.settings.differences(own) == [name]}
        if remedy.loss is None and runs.compare_seeds:
            long_runs.measure_loss(config, runs, ledger, result, remedy.settings)
            result = long_runs.updated(config, runs, ledger, result)
        if result.long_runs == before and not remedy.confirmed and len(failed) < MAX_FAILED_VALUES:
            long_runs.confirm(config, runs, remedy.settings, result)
            result = long_runs.updated(config, runs, ledger, result)
        if result.long_runs == before:
            break
    return result
