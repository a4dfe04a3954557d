"""The stages that try settings in long runs: compare a shortlist, then confirm the choice."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from stability import Outcome, Settings
from stability.boundary import DEFAULT_RISK
from stability.comparison import Comparison, TrialRun, training_losses
from stability.recommendation import MAX_CRASHES, MAX_FAILED_CONFIRMATIONS, Confirmation
from sweeps import memory
from sweeps.config import Config
from sweeps.ledger import Ledger, Record
from sweeps.plan import CONFIRM_FACTOR
from sweeps.result import Result
from sweeps.session import Session, Tick, burst_seed
from sweeps.tasks import Burst, Phase
from sweeps.values import read_named

# Runs that compare settings have no row among the bursts. Their numbers lie past those of all other runs.
FIRST_NUMBER = 2 * 10**7
# When long runs have crashed at this many settings, the cause is not in the settings.
MAX_CRASHED_SETTINGS = 2

Pins = dict[str, float | None]


@dataclass(frozen=True, kw_only=True)
class _Compared:
    """A run that compared settings, as the ledger keeps it."""

    pinned: Pins
    examples: int
    record: Record
    losses: tuple[float, ...]

    @classmethod
    def all_in(cls, ledger: Ledger) -> list["_Compared"]:
        with ledger.explained():
            runs = (
                cls(**run | {"record": Record.from_dict(run["record"]), "losses": tuple(run["losses"])})
                for run in ledger.fact("comparisons") or []
            )
            return sorted(runs, key=lambda run: run.record.burst.number)


def seeds_to_confirm(config: Config) -> int:
    """A sweep that confirmed nothing by itself confirms on request with the usual number."""
    return int(config.confirm_seeds or Config.model_fields["confirm_seeds"].default)


def try_out(session: Session, result: Result, *, risk: float = DEFAULT_RISK, **pinned: float | str | None) -> Result:
    """Compare, then confirm the choice on fresh seeds; after a failure, step back and confirm anew."""
    pins, result = read_named(pinned), updated(session, result)
    choice = result.next_to_confirm(risk=risk, pinned=pins)
    if choice and not choice.confirmed and session.compare_seeds:
        result = _compare(session, result, risk, pins)
    for _ in range(MAX_FAILED_CONFIRMATIONS if session.config.confirm_seeds else 0):
        choice = result.next_to_confirm(risk=risk, pinned=pins)
        crashed = sum(runs.failed and not runs.failures for runs in result.confirmations)
        if choice is None or choice.confirmed or crashed >= MAX_CRASHED_SETTINGS:
            break
        _confirm(session, choice.settings, result)
        result = updated(session, result)
    return result


def updated(session: Session, result: Result) -> Result:
    """The result with all that the ledger's long runs show."""
    compared, boundary = _Compared.all_in(session.ledger), result.boundary
    records = [*session.records.values(), *(run.record for run in compared)]
    exclusions = {e.batch_size: e for e in (*memory.exclusions(records, boundary.space), *boundary.exclusions)}
    trials = _tallies([run.record for run in compared], too_large=memory.too_large(records))
    errors = [record.burst.phase for record in records if record.outcome is Outcome.ERROR]
    return replace(
        result,
        boundary=replace(boundary, exclusions=tuple(exclusions[size] for size in sorted(exclusions))),
        outcomes=result.outcomes | {Outcome.ERROR: len(errors)},
        long_run_errors=errors.count(Phase.COMPARE) + errors.count(Phase.CONFIRM),
        confirmations=_confirmations(session),
        comparisons=_comparisons(compared, held_out=result.profile.held_out is not None),
        compared_runs=trials,
    )


def are_all_in(session: Session, result: Result) -> bool:
    """Whether an answer has every long run that the ledger holds."""

    def counts(answer: Result) -> list[int]:
        return [sum(runs.runs + runs.crashes for runs in kind) for kind in (answer.confirmations, answer.compared_runs)]

    return counts(result) == counts(updated(session, result))


def _confirm(session: Session, settings: Settings, result: Result) -> None:
    """Run until the settings have passed or failed, or their batch size is found not to fit."""
    wanted, steps = session.config.confirm_seeds, session.config.steps * CONFIRM_FACTOR
    half = (wanted + 1) // 2 if session.pool.workers < wanted else wanted
    while settings.batch_size < memory.too_large(session.records.values()):
        so_far = next((runs for runs in _confirmations(session) if runs.settings == settings), None)
        if so_far and (so_far.failed or so_far.passed):
            return
        # Half the seeds come first, so that settings which fail cost less.
        done = so_far.runs if so_far else 0
        runs = [settings] * ((half if done < half else wanted) - done)
        numbers = session.launch(Phase.CONFIRM, runs, steps=steps, mode=result.profile.mode)
        session.wait_for(numbers, stage=Phase.CONFIRM, earlier=done)


def _confirmations(session: Session) -> tuple[Confirmation, ...]:
    too_large, wanted = memory.too_large(session.records.values()), seeds_to_confirm(session.config)
    tallies = _tallies(session.settled(Phase.CONFIRM), too_large=too_large)
    return tuple(replace(runs, complete=runs.runs >= wanted) for runs in tallies)


def _tallies(records: Iterable[Record], *, too_large: float) -> tuple[Confirmation, ...]:
    """Long runs grouped by their settings."""
    groups: dict[tuple[Settings, int], list[Record]] = defaultdict(list)
    for record in records:
        # Too little memory rules out the batch size, not the rate.
        if not (record.failure and record.burst.settings.batch_size >= too_large):
            groups[record.burst.settings, record.burst.steps].append(record)
    return tuple(_tally(settings, steps, group) for (settings, steps), group in groups.items())


def _tally(settings: Settings, steps: int, records: Sequence[Record]) -> Confirmation:
    crashes = [record.failure for record in records if record.failure]
    failure_steps = [record.failure_step for record in records if record.failure_step is not None]
    return Confirmation(
        settings=settings,
        steps=steps,
        runs=len(records) - len(crashes),
        failures=sum(record.outcome.diverged for record in records),
        complete=False,
        slow=sum(record.outcome is Outcome.SLOW for record in records),
        crashes=len(crashes),
        failure_step=statistics.median_low(failure_steps) if failure_steps else None,
        error=crashes[0].headline if crashes else None,
        traceback=crashes[0].traceback if len(crashes) >= MAX_CRASHES else None,
    )


def _compare(session: Session, result: Result, risk: float, pins: Pins) -> Result:
    """One seed for the whole shortlist and the user's own settings, then the others for the finalists."""
    profile, own = result.profile, result.present
    held_out = profile.held_out is not None
    # Training losses favour large batches, and a schedule that counts steps would not run its course with another.
    shortlist = result.adviser(risk=risk, pinned=pins, compared=False).shortlist(
        other_slices=held_out, other_batch_sizes=not profile.scheduled
    )
    if not shortlist:
        return result
    earlier = [run for run in _Compared.all_in(session.ledger) if run.pinned == pins]
    examples = session.config.steps * CONFIRM_FACTOR * _rows_per_step(result, shortlist[0])
    examples = earlier[0].examples if earlier else examples
    shown = [own] * (result.knows_own_rate and not pins and result.boundary.covers(own))
    _run_all(session, result, pins, examples, list(dict.fromkeys([*shortlist, *shown])), seeds=1)
    finalists = updated(session, result).adviser(risk=risk, pinned=pins).finalists()
    _run_all(session, result, pins, examples, finalists, seeds=session.compare_seeds)
    return updated(session, result)


def _rows_per_step(result: Result, settings: Settings) -> int:
    return min(settings.batch_size, result.profile.rows or settings.batch_size)


def _run_all(
    session: Session, result: Result, pins: Pins, examples: int, rivals: Sequence[Settings], *, seeds: int
) -> None:
    """Make whichever of these runs the ledger lacks."""
    ledger, stored = session.ledger, _Compared.all_in(session.ledger)
    made = {(run.record.burst.settings, run.record.burst.seed) for run in stored if run.pinned == pins}
    pairs = [(one, burst_seed(session.config.seed, FIRST_NUMBER + index)) for index in range(seeds) for one in rivals]
    first = max((run.record.burst.number + 1 for run in stored), default=FIRST_NUMBER)
    runs = [
        Burst(
            number=number,
            phase=Phase.COMPARE,
            settings=settings,
            seed=seed,
            steps=math.ceil(examples / _rows_per_step(result, settings)),
            mode=result.profile.mode,
        )
        for number, (settings, seed) in enumerate((pair for pair in pairs if pair not in made), first)
    ]
    kept: list[dict[str, Any]] = [asdict(run) for run in stored]

    def tick() -> Tick:
        return Tick(stage=Phase.COMPARE, done=len(kept) - len(stored), total=len(runs))

    for record, reply in session.run_aside(runs, tick):
        losses: tuple[float, ...] = ()
        if reply.trace and not record.outcome.diverged:
            losses = reply.held_out_losses if result.profile.held_out else training_losses(reply.trace.losses)
        losses = losses if all(map(math.isfinite, losses)) else ()
        kept.append(asdict(_Compared(pinned=pins, examples=examples, record=record, losses=losses)))
        ledger.note(comparisons=kept)


def _comparisons(compared: Sequence[_Compared], *, held_out: bool) -> tuple[Comparison, ...]:
    questions: dict[frozenset[tuple[str, float | None]], list[_Compared]] = defaultdict(list)
    for run in compared:
        questions[frozenset(run.pinned.items())].append(run)
    return tuple(
        Comparison(
            pinned=runs[0].pinned,
            examples=runs[0].examples,
            held_out=held_out,
            runs=tuple(
                TrialRun(
                    settings=run.record.burst.settings,
                    seed=run.record.burst.seed,
                    losses=run.losses,
                    untrained_loss=run.record.observation.constant_loss or 0.0,
                    crashed=run.record.failure is not None,
                )
                for run in runs
            ),
        )
        for runs in questions.values()
    )
