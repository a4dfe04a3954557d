"""The stage that measures how the edge drifts when runs are longer than bursts."""

from dataclasses import asdict, replace
from typing import Any

from stability import Observation, Outcome, drift
from stability.drift import Drift, LongRun
from stability.observation import reconcile
from sweeps.config import Config
from sweeps.ledger import Ledger
from sweeps.plan import CONFIRM_FACTOR
from sweeps.result import Result
from sweeps.session import DRIFT, POLL_SECONDS, Session, Tick, burst_seed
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
            Burst(number=n, phase=Phase.SEARCH, settings=one, seed=burst_seed(config.seed, n), steps=steps, mode=mode)
            for n, one in enumerate(chosen, first)
        ]
        _run(session, bursts)


def _run(session: Session, bursts: list[Burst]) -> None:
    """Store each run as it ends."""
    config, ledger, waiting = session.config, session.ledger, set(bursts)
    peers = [record.observation for record in session.of(Phase.BRACKET, Phase.SEARCH)]
    session.pool.submit(bursts)
    while waiting:
        session.watch(Tick(stage=DRIFT, done=len(_measured(ledger)), total=config.drift_runs))
        for reply in session.pool.receive(POLL_SECONDS):
            if isinstance(burst := reply.task, Burst) and burst in waiting:
                waiting.remove(burst)
                observed = Observation.of(burst.settings, reply.trace)
                (end,) = reconcile([observed], among=peers, constant_loss=config.constant_loss)
                run = asdict(burst) | {"outcome": end.outcome, "failure": reply.failure and asdict(reply.failure)}
                ledger.note(drift_runs=[*_stored(ledger), run])


def with_drift(session: Session, result: Result) -> Result:
    """The result with what the longer runs show, and with a note if any could not be made."""
    config, ledger, notes = session.config, session.ledger, []
    if (runs := _measured(ledger)) and _has_edge(result):
        found = Drift.fit(result.boundary, result.reference, runs, steps=config.steps * CONFIRM_FACTOR)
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


def _measured(ledger: Ledger) -> list[LongRun]:
    return [
        LongRun(learning_rate=run["settings"]["learning_rate"], failed=run["outcome"] != Outcome.STABLE)
        for run in sorted(_stored(ledger), key=lambda run: run["number"])
        if not run["failure"]
    ]
