"""The stage that measures how the edge drifts when runs are longer than bursts."""

from dataclasses import asdict, replace

from stability import Observation, Outcome, drift
from stability.drift import Drift, LongRun
from stability.observation import reconcile
from sweeps.ledger import Ledger
from sweeps.plan import CONFIRM_FACTOR
from sweeps.result import Result
from sweeps.session import Session, ask, burst_seed
from sweeps.tasks import Burst, Phase

STAGE = "drift"
# These runs are no part of the boundary and have no row among the bursts. Their numbers lie past every burst's.
FIRST_NUMBER = 10**7


def run_longer(session: Session, result: Result) -> None:
    """Train at the edge for as long as a confirmation does, in the slice where the edge is quoted."""
    config, ledger = session.config, session.ledger
    peers = [record.observation for record in session.of(Phase.BRACKET, Phase.SEARCH)]
    while (done := len(ledger.fact("drift_runs") or [])) < config.drift_runs and _has_edge(result):
        count = min(drift.ROUND, config.drift_runs - done)
        bursts = [
            Burst(
                number=number,
                phase=Phase.SEARCH,
                settings=settings,
                seed=burst_seed(config.seed, number),
                steps=config.steps * CONFIRM_FACTOR,
                mode=result.profile.mode,
            )
            for number, settings in enumerate(
                drift.next_settings(result.boundary, result.reference, _measured(ledger), count), FIRST_NUMBER + done
            )
        ]
        replies = ask(session.pool, bursts, session.watch, stage=STAGE)
        ends = [Observation.of(burst.settings, reply.trace) for burst, reply in zip(bursts, replies, strict=True)]
        stored = [
            {"settings": asdict(burst.settings), "seed": burst.seed, "outcome": end.outcome}
            for burst, end in zip(bursts, reconcile(ends, among=peers, constant_loss=config.constant_loss), strict=True)
        ]
        ledger.note(drift_runs=[*(ledger.fact("drift_runs") or []), *stored])
    ledger.note(drift_runs_settled=config.drift_runs)  # also without an edge, where none can run


def with_drift(session: Session, result: Result) -> Result:
    """The result with what the longer runs show, or with a note of why they show nothing."""
    config = session.config
    if (runs := _measured(session.ledger)) and _has_edge(result):
        return replace(
            result, drift=Drift.fit(result.boundary, result.reference, runs, steps=config.steps * CONFIRM_FACTOR)
        )
    if not config.drift_runs or session.out_of_time:
        return result
    why = "every longer run crashed" if _has_edge(result) else "no edge was found at your settings"
    return replace(result, notes=(*result.notes, f"The drift with longer runs was not measured: {why}."))


def _has_edge(result: Result) -> bool:
    return result.boundary.edge(result.reference) is not None


def _measured(ledger: Ledger) -> list[LongRun]:
    return [
        LongRun(learning_rate=run["settings"]["learning_rate"], failed=run["outcome"] != Outcome.STABLE)
        for run in ledger.fact("drift_runs") or []
        if run["outcome"] != Outcome.ERROR
    ]
