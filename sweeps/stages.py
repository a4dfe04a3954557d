"""The stages of a sweep up to its boundary. Each one skips what the ledger already holds."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

from stability import Boundary, Outcome, Space, bracket
from stability.diagnosis import Diagnosis
from sweeps import failures, long_runs, memory, plan
from sweeps.errors import IncurableError
from sweeps.findings import describe_findings
from sweeps.result import Result
from sweeps.session import Session, Tick, ask, raise_failure
from sweeps.tasks import Diagnose, Inspect, Phase, Profile


def preflight(session: Session) -> tuple[Profile, Diagnosis]:
    """Load the workload and check it. Bad input, or a fault that no setting cures, ends the sweep here."""
    config, ledger = session.config, session.ledger
    if ledger.fact("profile") is None:
        tasks = (Diagnose(seconds=config.diagnose_seconds), Inspect(workers=session.pool.workers))
        diagnosed, inspected = ask(session.pool, tasks, session.watch, stage="preflight")
        if diagnosed.diagnosis and not diagnosed.diagnosis.curable and not config.ignore_findings:
            ledger.note(diagnosis=asdict(diagnosed.diagnosis))
            message = (
                f"{describe_findings(diagnosed.diagnosis)}\nNothing was swept. To sweep anyway, add --ignore-findings."
            )
            raise IncurableError(message, diagnosed.diagnosis)
        raise_failure(inspected)
        raise_failure(diagnosed)
        if inspected.profile and diagnosed.diagnosis:
            plan.refuse_inert(config, inspected.profile)
            ledger.note(profile=asdict(inspected.profile), diagnosis=asdict(diagnosed.diagnosis))
    return Profile.from_dict(ledger.fact("profile")), Diagnosis.from_dict(ledger.fact("diagnosis"))


def find_space(session: Session, profile: Profile, diagnosis: Diagnosis) -> Space:
    """Bracket the edge in one slice, and fix the ranges that the config left open."""
    config = session.config
    if stored := session.ledger.fact("space"):
        return Space.from_dict(stored)
    avoid = {exclusion.batch_size for exclusion in diagnosis.exclusions}
    while True:
        start = plan.bracket_slice(config, profile, avoid, below=memory.too_large(session.records.values()))
        spent = session.settled(Phase.BRACKET)
        records = [record for record in spent if record.burst.settings.batch_size == start.batch_size]
        bracketed = [record.observation for record in records]
        rates = bracket.next_rates(bracketed, start=start.learning_rate, allowed=config.space.learning_rate)
        if not (rates := rates[: max(bracket.budget(config.bursts) - len(spent), 0)]):
            break
        settings = [replace(start, learning_rate=rate) for rate in rates]
        session.wait_for(
            session.launch(Phase.BRACKET, settings, steps=config.steps, mode=profile.mode),
            stage=Phase.BRACKET,
        )

    survivors = [record for record in records if record.outcome in (Outcome.STABLE, Outcome.SLOW)]
    best = min(survivors, key=lambda record: record.observation.final_loss or 0.0, default=None)
    space = plan.swept_space(
        config,
        profile,
        avoid,
        bracketed=bracketed or [r.observation for r in spent],
        clip_size=best.clip_size if best else None,
    )
    session.ledger.note(space=asdict(space))
    return space


def fit(session: Session, space: Space, profile: Profile, diagnosis: Diagnosis, *, name: str, folder: Path) -> Result:
    """Fit the boundary to every burst."""
    session.watch(Tick(stage="fit"))
    records = session.settled(Phase.BRACKET, Phase.SEARCH)
    observations = [record.observation for record in records]
    counts = Counter(record.outcome for record in records)
    result = Result(
        folder=folder,
        name=name,
        steps=session.config.steps,
        profile=profile,
        boundary=Boundary.fit(
            space,
            observations,
            exclusions=[*memory.exclusions(session.records.values(), space), *diagnosis.exclusions],
            seed=session.config.seed,
        ),
        outcomes={outcome: counts[outcome] for outcome in Outcome},
        diagnosis=diagnosis,
        failure_pattern=failures.failure_pattern(records),
        rule=session.rule,
    )
    return long_runs.updated(session, result)


def annotate(session: Session, result: Result) -> Result:
    """Add what the user should know besides the answer."""
    records, result = session.settled(*Phase), long_runs.updated(session, result)
    notes = (
        *result.profile.notes,
        *plan.notes(result.boundary.space, result.profile),
        *failures.warnings(records, result),
    )
    contradiction = result.boundary.rate_free_failures()
    return replace(result, notes=(contradiction, *notes) if contradiction else notes)
