"""The stages of a sweep. Each one skips what the ledger already holds."""

import math
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from pathlib import Path

from stability import Boundary, Outcome, Settings, Space, bracket
from stability.boundary import DEFAULT_RISK
from stability.diagnosis import Diagnosis
from stability.exclusion import Exclusion
from stability.recommendation import MAX_FAILED_CONFIRMATIONS, Confirmation
from sweeps import failures, plan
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
        start = plan.bracket_slice(config, profile, avoid, below=_too_large(session))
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
    return Result(
        folder=folder,
        name=name,
        steps=session.config.steps,
        profile=profile,
        boundary=Boundary.fit(
            space,
            observations,
            exclusions=[*_oversized(session, space), *diagnosis.exclusions],
            seed=session.config.seed,
        ),
        outcomes={outcome: counts[outcome] for outcome in Outcome},
        confirmations=confirmations(session),
        diagnosis=diagnosis,
        failure_pattern=failures.failure_pattern(records),
    )


def confirm(session: Session, result: Result, *, risk: float = DEFAULT_RISK, **pinned: float | str | None) -> Result:
    """Train the recommendation for longer on fresh seeds; after a failure, step back and confirm anew."""
    config = session.config
    for _ in range(MAX_FAILED_CONFIRMATIONS if config.confirm_seeds else 0):
        recommendation = result.recommend(risk=risk, **pinned)
        if recommendation is None or recommendation.confirmed:
            break
        # Half the seeds come first, so that settings which fail cost less.
        for target in ((config.confirm_seeds + 1) // 2, config.confirm_seeds):
            so_far = [c for c in confirmations(session) if c.settings == recommendation.settings]
            if recommendation.batch_size < _too_large(session) and not any(c.failures for c in so_far):
                wanted = target if session.pool.workers < config.confirm_seeds else config.confirm_seeds
                earlier = sum(confirmation.runs for confirmation in so_far)
                runs = [recommendation.settings] * (wanted - earlier)
                steps = config.steps * plan.CONFIRM_FACTOR
                session.wait_for(
                    session.launch(Phase.CONFIRM, runs, steps=steps, mode=result.profile.mode),
                    stage=Phase.CONFIRM,
                    earlier=earlier,
                )
        result = _updated(session, result)
    return result


def confirmations(session: Session) -> tuple[Confirmation, ...]:
    """The confirmation runs so far, grouped by settings."""
    outcomes: dict[Settings, list[Outcome]] = defaultdict(list)
    for record in session.settled(Phase.CONFIRM):
        if not (record.failure and record.failure.out_of_memory):  # that rules out the batch size, not the rate
            outcomes[record.burst.settings].append(record.outcome)
    return tuple(
        Confirmation(
            settings=settings,
            steps=session.config.steps * plan.CONFIRM_FACTOR,
            runs=len(ends),
            failures=sum(end is not Outcome.STABLE for end in ends),
            complete=len(ends) >= session.config.confirm_seeds,
        )
        for settings, ends in outcomes.items()
    )


def annotate(session: Session, result: Result) -> Result:
    """Add what the user should know besides the answer."""
    records, result = session.settled(*Phase), _updated(session, result)
    notes = (
        *result.profile.notes,
        *plan.notes(result.boundary.space, result.profile),
        *failures.warnings(records, result),
    )
    contradiction = result.boundary.rate_free_failures()
    return replace(result, notes=(contradiction, *notes) if contradiction else notes)


def _too_large(session: Session) -> float:
    """The smallest batch size that ran out of memory."""
    failed = (record for record in session.records.values() if record.failure and record.failure.out_of_memory)
    return min((record.burst.settings.batch_size for record in failed), default=math.inf)


def _oversized(session: Session, space: Space) -> list[Exclusion]:
    limit = _too_large(session)
    sizes = [int(size) for size in {*space.batch_size.points, limit} if limit <= size < math.inf]
    return [
        Exclusion(batch_size=size, reason=f"batch size {limit} ran out of memory", diverges=False) for size in sizes
    ]


def _updated(session: Session, result: Result) -> Result:
    """The result with what the confirmation runs have shown since it was fitted."""
    boundary = result.boundary
    exclusions = {e.batch_size: e for e in (*_oversized(session, boundary.space), *boundary.exclusions)}
    boundary = replace(boundary, exclusions=tuple(exclusions[size] for size in sorted(exclusions)))
    return replace(result, boundary=boundary, confirmations=confirmations(session))
