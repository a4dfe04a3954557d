"""The stages that try settings in long runs: compare a shortlist, then confirm the choice."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from stability import Outcome, Settings, warmup_search
from stability.boundary import DEFAULT_RISK
from stability.comparison import Comparison, TrialRun, training_losses
from stability.longer_runs import MIN_FAILED_RUNS
from stability.recommendation import MAX_CRASHES, MAX_FAILED_CONFIRMATIONS, Confirmation
from sweeps.config import Config
from sweeps.engine import memory
from sweeps.engine.runs import Runs, burst_seed
from sweeps.folder import Ledger, Record
from sweeps.folder.facts import ComparedRun
from sweeps.report.result import Result
from sweeps.tasks import CONFIRM_FACTOR, Burst, Explain, Phase, Tick, Trained

# Runs that compare settings have no row among the bursts. Their numbers lie past those of all other runs.
FIRST_NUMBER = 2 * 10**7
# When long runs have crashed at this many settings, the cause is not in the settings.
MAX_CRASHED_SETTINGS = 2

Pins = dict[str, float | None]


def seeds_to_confirm(config: Config) -> int:
    """A sweep that confirmed nothing by itself confirms on request with the usual number."""
    return int(config.confirm_seeds or Config.model_fields["confirm_seeds"].default)


def try_out(
    config: Config,
    runs: Runs,
    ledger: Ledger,
    result: Result,
    *,
    risk: float = DEFAULT_RISK,
    **pinned: float | str | None,
) -> Result:
    """Compare, then confirm the choice on fresh seeds; after a failure, step back and confirm anew."""
    pins, result = result.read(pinned), updated(config, runs, ledger, result)
    choice = result.next_to_confirm(risk=risk, pinned=pins)
    if choice and not choice.confirmed and runs.compare_seeds:
        result = _compare(config, runs, ledger, result, risk, pins)
    for _ in range(MAX_FAILED_CONFIRMATIONS if config.confirm_seeds else 0):
        choice = result.next_to_confirm(risk=risk, pinned=pins)
        crashed = sum(tally.failed and not tally.failures for tally in result.confirmations)
        if choice is None or choice.confirmed or crashed >= MAX_CRASHED_SETTINGS:
            break
        confirm(config, runs, choice.settings, result)
        _explain(runs, ledger, choice.settings, result)
        result = updated(config, runs, ledger, result)
    return result


def updated(config: Config, runs: Runs, ledger: Ledger, result: Result) -> Result:
    """The result with all that the ledger's long runs show."""
    compared, boundary = _compared(ledger), result.boundary
    records = [*runs.records.values(), *(run.record for run in compared)]
    exclusions = {e.batch_size: e for e in (*memory.exclusions(records, boundary.space), *boundary.exclusions)}
    trials = _tallies([run.record for run in compared], too_large=memory.too_large(records))
    errors = [record.burst.phase for record in records if record.outcome is Outcome.ERROR]
    warmups = [record.observation for record in sorted(ledger.facts.warmup_bursts, key=lambda one: one.burst.number)]
    if sum(one.outcome is not Outcome.ERROR for one in warmups) > (boundary.warmed.bursts if boundary.warmed else 0):
        boundary = replace(boundary, warmed=warmup_search.fit(boundary.space, warmups, seed=config.seed))
    return replace(
        result,
        boundary=replace(boundary, exclusions=tuple(exclusions[size] for size in sorted(exclusions))),
        outcomes=result.outcomes | {Outcome.ERROR: len(errors)},
        long_run_errors=errors.count(Phase.COMPARE) + errors.count(Phase.CONFIRM),
        confirmations=_confirmations(config, runs),
        comparisons=_comparisons(compared, held_out=result.profile.held_out is not None),
        compared_runs=trials,
        diagnosis=replace(
            result.diagnosis, findings=tuple(dict.fromkeys([*result.diagnosis.findings, *ledger.facts.post_mortem]))
        ),
    )


def are_all_in(config: Config, runs: Runs, ledger: Ledger, result: Result) -> bool:
    """Whether an answer has every long run that the ledger holds."""

    def counts(answer: Result) -> list[int]:
        return [sum(one.runs + one.crashes for one in kind) for kind in (answer.confirmations, answer.compared_runs)]

    return counts(result) == counts(updated(config, runs, ledger, result))


def confirm(config: Config, runs: Runs, settings: Settings, result: Result) -> None:
    """Run until the settings have passed or failed, or their batch size is found not to fit."""
    wanted, steps = config.confirm_seeds, config.steps * CONFIRM_FACTOR
    while settings.batch_size < memory.too_large(runs.records.values()):
        so_far = next((tally for tally in _confirmations(config, runs) if tally.settings == settings), None)
        if so_far and (so_far.failed or so_far.passed):
            return
        # Seeds run a few at a time, so that settings which fail cost less.
        done = so_far.runs if so_far else 0
        wave = [settings] * min(max(runs.workers, MIN_FAILED_RUNS), wanted - done)
        numbers = runs.launch(Phase.CONFIRM, wave, steps=steps, mode=result.profile.mode)
        runs.wait_for(numbers, stage=Phase.CONFIRM, earlier=done)


def _explain(runs: Runs, ledger: Ledger, settings: Settings, result: Result) -> None:
    """Give the first confirmation run that diverged a post-mortem. It costs a run, so a sweep has one."""
    failed = [r for r in runs.settled(Phase.CONFIRM) if r.burst.settings == settings and r.outcome.diverged]
    if failed and not result.profile.own_loop and not ledger.facts.post_mortem:
        earliest = min(failed, key=lambda record: record.failure_step or 0)
        reply = runs.ask(Explain(burst=earliest.burst), stage=Phase.CONFIRM)
        findings = reply.diagnosis.findings if reply.diagnosis else ()
        steps = next((found.step + 1 for found in findings if found.step is not None), earliest.burst.steps)
        trained = Trained(steps, steps * result.profile.rows_per_step(settings))
        ledger.note(post_mortem=findings, checked=ledger.facts.checked + trained)


def _confirmations(config: Config, runs: Runs) -> tuple[Confirmation, ...]:
    too_large, wanted = memory.too_large(runs.records.values()), seeds_to_confirm(config)
    tallies = _tallies(runs.settled(Phase.CONFIRM), too_large=too_large)
    return tuple(replace(tally, complete=tally.runs >= wanted) for tally in tallies)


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


def _compare(config: Config, runs: Runs, ledger: Ledger, result: Result, risk: float, pins: Pins) -> Result:
    """One seed for the whole shortlist and the user's own settings, then more for the finalists while in doubt."""
    profile, own = result.profile, result.present
    held_out = profile.held_out is not None
    # Training losses favour large batches, and a schedule that counts steps would not run its course with another.
    shortlist = result.adviser(risk=risk, pinned=pins, compared=False).shortlist(
        other_slices=held_out, other_batch_sizes=not profile.scheduled
    )
    if not shortlist or not runs.has_time_to_compare(len(shortlist) + 1):
        return result
    earlier = [run for run in _compared(ledger) if run.pinned == pins]
    examples = config.steps * CONFIRM_FACTOR * result.profile.rows_per_step(shortlist[0])
    examples = earlier[0].examples if earlier else examples
    shown = [own] * (result.knows_own_rate and not pins and result.boundary.covers(own))
    _run_all(config, runs, ledger, result, pins, examples, list(dict.fromkeys([*shortlist, *shown])), seeds=1)
    finalists = updated(config, runs, ledger, result).adviser(risk=risk, pinned=pins).finalists()
    for seeds in range(2, runs.compare_seeds + 1):
        if not finalists:
            break
        _run_all(config, runs, ledger, result, pins, examples, finalists, seeds=seeds)
        if comparison := updated(config, runs, ledger, result).comparison(pins):
            finalists = comparison.on_first(seeds).undecided(finalists)
    return updated(config, runs, ledger, result)


def measure_loss(config: Config, runs: Runs, ledger: Ledger, result: Result, settings: Settings) -> None:
    """One run with the first seed and the examples of the sweep's own comparison."""
    usual = config.steps * CONFIRM_FACTOR * result.profile.rows_per_step(result.present)
    examples = next((run.examples for run in _compared(ledger) if not run.pinned), usual)
    _run_all(config, runs, ledger, result, settings.named(), examples, [settings], seeds=1)


def _least_steps(config: Config, settings: Settings) -> int:
    """A warm-up spends examples as other steps do, but no run ends inside it."""
    return settings.warmup_steps + config.steps if settings.warmup_steps else 1


def _run_all(
    config: Config,
    runs: Runs,
    ledger: Ledger,
    result: Result,
    pins: Pins,
    examples: int,
    rivals: Sequence[Settings],
    *,
    seeds: int,
) -> None:
    """Make whichever of these runs the ledger lacks."""
    stored = _compared(ledger)
    made = {(run.record.burst.settings, run.record.burst.seed) for run in stored if run.pinned == pins}
    pairs = [(one, burst_seed(config.seed, FIRST_NUMBER + index)) for index in range(seeds) for one in rivals]
    first = max((run.record.burst.number + 1 for run in stored), default=FIRST_NUMBER)
    missing = [
        Burst(
            number=number,
            phase=Phase.COMPARE,
            settings=settings,
            seed=seed,
            steps=max(math.ceil(examples / result.profile.rows_per_step(settings)), _least_steps(config, settings)),
            mode=result.profile.mode,
            rule=runs.rule,
        )
        for number, (settings, seed) in enumerate((pair for pair in pairs if pair not in made), first)
    ]
    kept = list(stored)

    def tick() -> Tick:
        return Tick(stage=Phase.COMPARE, done=len(kept) - len(stored), total=len(missing))

    for record, reply in runs.run_aside(missing, tick):
        losses: tuple[float, ...] = ()
        if reply.trace and not record.outcome.diverged:
            losses = reply.held_out_losses if result.profile.held_out else training_losses(reply.trace.losses)
        losses = losses if all(map(math.isfinite, losses)) else ()
        kept.append(ComparedRun(pinned=pins, examples=examples, record=record, losses=losses))
        ledger.note(comparisons=kept)


def _compared(ledger: Ledger) -> list[ComparedRun]:
    return sorted(ledger.facts.comparisons, key=lambda run: run.record.burst.number)


def _comparisons(compared: Sequence[ComparedRun], *, held_out: bool) -> tuple[Comparison, ...]:
    questions: dict[frozenset[tuple[str, float | None]], list[ComparedRun]] = defaultdict(list)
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
