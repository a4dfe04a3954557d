"""The stage that measures how the edge drifts when runs are longer than bursts."""

from dataclasses import asdict, replace
from typing import Any

from stability import Outcome, drift
from stability.drift import Drift, LongRun
from sweeps.config import Config
from sweeps.ledger import Ledger
from sweeps.plan import CONFIRM_FACTOR
from sweeps.result import Result
from sweeps.session import DRIFT, Session, Tick, burst_seed
from sweeps.tasks import Burst, Phase

# These runs are no part of the boundary and have no row among the bursts. Their numbers lie past every burst's.
FIRST_NUMBER = 10**7


def is_done(ledger: Ledger, config: Config) -> bool:
    """Whether the runs that the config asks for have been made, or that very number was given up."""
    return len(_measured(ledger)) >= config.drift_runs or ledger.fact("drift_given_up") == config.drift_runs


def gave_up(ledger: Ledger, config: Config) -> bool:
    return is_done(ledger, config) and len(_measured(ledger)) < config.drift_runs


def try_again(ledger: Ledger) -> None:
    ledger.note(drift_given_up=None)


def run_longer(session: Session, result: Result) -> None:
    """Train at the edge for as long as a confirmation does, in the slice where the edge is quoted."""
    config, ledger = session.config, session.ledger
    crashes_before = len(_crashes(ledger))
    while (wanted := config.drift_runs - len(_measured(ledger))) > 0:
        if not _has_edge(result) or len(_crashes(ledger)) - crashes_before >= drift.ROUND:
            ledger.note(drift_given_up=config.drift_runs)
            return
        chosen = drift.next_settings(result.boundary, result.reference, _measured(ledger), min(drift.ROUND, wanted))
        first = max((run["number"] + 1 for run in _stored(ledger)), default=FIRST_NUMBER)
        steps, mode = config.steps * CONFIRM_FACTOR, result.profile.mode
        bursts = [
            Burst(
                number=number,
                phase=Phase.SEARCH,
                settings=settings,
                seed=burst_seed(config.seed, number),
                steps=steps,
                mode=mode,
                rule=session.rule,
            )
            for number, settings in enumerate(chosen, first)
        ]
        for record, _ in session.run_aside(bursts, lambda: _tick(ledger, config)):
            ending = {"outcome": record.outcome, "failure": record.failure and asdict(record.failure)}
            ledger.note(drift_runs=[*_stored(ledger), asdict(record.burst) | ending])


def _tick(ledger: Ledger, config: Config) -> Tick:
    return Tick(stage=DRIFT, done=len(_measured(ledger)), total=config.drift_runs)


def with_drift(session: Session, result: Result) -> Result:
    """The result with what the longer runs show, and with a note if any could not be made."""
    config, ledger, notes = session.config, session.ledger, []
    if (runs := _measured(ledger)) and _has_edge(result):
        found = Drift.fit(
            replace(result.boundary, ceilings=()), result.reference, runs, steps=config.steps * CONFIRM_FACTOR
        )
        result = replace(result, drift=found)
    if crashes := _crashes(ledger):
        notes.append(
            f"{len(crashes)} of the runs that measure the drift crashed, which may hide divergence. "
            f"The last: {crashes[-1]['failure']['message']}"
        )
    elif config.drift_runs and not _has_edge(result):
        notes.append("The drift with longer runs was not measured: no edge was found at your settings.")
    return replace(result, notes=(*result.notes, *notes))


def _has_edge(result: Result) -> bool:
    return result.boundary.edge(result.reference) is not None


def _stored(ledger: Ledger) -> list[dict[str, Any]]:
    return list(ledger.fact("drift_runs") or [])


def _crashes(ledger: Ledger) -> list[dict[str, Any]]:
    return [run for run in _stored(ledger) if run["failure"]]


def _failed(run: dict[str, Any]) -> bool:
    """The first rule took a slow run for a failure."""
    outcome = Outcome(run["outcome"])
    return outcome.diverged or (outcome is Outcome.SLOW and run.get("rule", 1) == 1)


def _measured(ledger: Ledger) -> list[LongRun]:
    return [
        LongRun(learning_rate=run["settings"]["learning_rate"], failed=_failed(run))
        for run in sorted(_stored(ledger), key=lambda run: run["number"])
        if not run["failure"]
    ]
