"""The stage that measures how the edge drifts when runs are longer than bursts."""

import itertools
from dataclasses import replace

from stability import Outcome
from stability.drift import ROUND, Drift, LongRun, next_settings
from sweeps.config import Config
from sweeps.engine.runs import Runs
from sweeps.folder import Facts, Ledger
from sweeps.folder.facts import DriftRun
from sweeps.report.result import Result
from sweeps.tasks import CONFIRM_FACTOR, Failure, Phase, Tick

# These runs are no part of the boundary and have no row among the bursts. Their numbers lie past every burst's.
FIRST_NUMBER = 10**7


def is_done(config: Config, facts: Facts) -> bool:
    """Whether the runs that the config asks for have been made, or that very number was given up."""
    return len(_measured(facts)) >= config.drift_runs or facts.drift_given_up == config.drift_runs


def gave_up(config: Config, facts: Facts) -> bool:
    return is_done(config, facts) and len(_measured(facts)) < config.drift_runs


def run_longer(config: Config, runs: Runs, ledger: Ledger, result: Result) -> None:
    """Train at the edge for as long as a confirmation does, in the slice where the edge is quoted."""
    crashes_before = len(_crashes(ledger.facts))

    def tick() -> Tick:
        return Tick(stage=Phase.DRIFT, done=len(_measured(ledger.facts)), total=config.drift_runs)

    while (wanted := config.drift_runs - len(_measured(facts := ledger.facts))) > 0:
        if not _has_edge(result) or len(_crashes(facts)) - crashes_before >= ROUND:
            ledger.note(drift_given_up=config.drift_runs)
            return
        chosen = next_settings(result.boundary, result.reference, _measured(facts), min(ROUND, wanted))
        numbers = itertools.count(max((run.number + 1 for run in facts.drift_runs), default=FIRST_NUMBER))
        bursts = runs.numbered(
            Phase.DRIFT, chosen, numbers, steps=config.steps * CONFIRM_FACTOR, mode=result.profile.mode
        )
        for record, _ in runs.run_aside(bursts, tick):
            ended = DriftRun(
                **vars(record.burst), outcome=record.outcome, failure=record.failure, steps_run=record.steps_run
            )
            ledger.note(drift_runs=[*ledger.facts.drift_runs, ended])


def with_drift(config: Config, facts: Facts, result: Result) -> Result:
    """The result with what the longer runs show, and with a note if any could not be made."""
    notes = []
    if (runs := _measured(facts)) and _has_edge(result):
        fit = replace(result.boundary, ceilings=())
        result = replace(result, drift=Drift.fit(fit, result.reference, runs, steps=config.steps * CONFIRM_FACTOR))
    if crashes := _crashes(facts):
        notes.append(
            f"{len(crashes)} of the runs that measure the drift crashed, which may hide divergence. "
            f"The last: {crashes[-1].message}"
        )
    elif config.drift_runs and not _has_edge(result):
        notes.append("The drift with longer runs was not measured: no edge was found at your settings.")
    return replace(result, notes=(*result.notes, *notes))


def _has_edge(result: Result) -> bool:
    return result.boundary.edge(result.reference) is not None


def _crashes(facts: Facts) -> list[Failure]:
    return [run.failure for run in facts.drift_runs if run.failure]


def _measured(facts: Facts) -> list[LongRun]:
    """The runs that did not crash. Under the first rule a slow run counts as failed."""
    return [
        LongRun(
            learning_rate=run.settings.learning_rate,
            failed=run.outcome.diverged or (run.outcome is Outcome.SLOW and run.rule == 1),
        )
        for run in sorted(facts.drift_runs, key=lambda run: run.number)
        if not run.failure
    ]
