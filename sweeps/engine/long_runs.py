"""The stages that try settings in long runs: compare a shortlist, then confirm the choice."""

import math
from collections.abc import Sequence

from stability import Settings
from stability.boundary import DEFAULT_RISK
from stability.comparison import MIN_SEEDS
from stability.longer_runs import MIN_FAILED_RUNS
from stability.recommendation import MAX_FAILED_CONFIRMATIONS
from sweeps.answer import memory
from sweeps.answer.long_runs import confirmations, seeds_to_confirm, with_long_runs
from sweeps.config import Config
from sweeps.engine.runs import FIRST_NUMBERS, Runs, burst_seed
from sweeps.folder import Ledger
from sweeps.report.result import Result
from sweeps.tasks import Burst, Explain, Phase, Trained

# When long runs have crashed at this many settings, the cause is not in the settings.
MAX_CRASHED_SETTINGS = 2

Pins = dict[str, float | None]


def try_out(
    config: Config,
    runs: Runs,
    ledger: Ledger,
    result: Result,
    *,
    risk: float = DEFAULT_RISK,
    **pinned: float | str | None,
) -> Result:
    """Compare as far as the budget allows, then confirm the choice. Settings that learn nothing are always compared."""
    pins, result = result.read(pinned), with_long_runs(config, ledger, result)
    if runs.compare_seeds and (choice := result.next_to_confirm(risk, pins)) and not choice.confirmed:
        result = _compare(config, runs, ledger, result, risk, pins, spare=_spare_runs(config, result, choice.settings))
    result = _confirm_choice(config, runs, ledger, result, risk, pins)
    choice = result.next_to_confirm(risk, pins) if config.long_run_steps and runs.compare_seeds else None
    if choice and (proof := choice.confirmation) and proof.slow == proof.runs:
        result = _compare(config, runs, ledger, result, risk, pins, spare=None)
        result = _confirm_choice(config, runs, ledger, result, risk, pins)
    return result


def _spare_runs(config: Config, result: Result, settings: Settings) -> int | None:
    """How many long runs the budget has for rivals of these settings. None without a budget."""
    steps = settings.warmup_steps + result.profile.long_steps(settings, config.steps)
    return config.long_run_steps // steps - seeds_to_confirm(config, steps) if config.long_run_steps else None


def _confirm_choice(config: Config, runs: Runs, ledger: Ledger, result: Result, risk: float, pins: Pins) -> Result:
    """After a failure, step back and confirm anew."""
    for _ in range(MAX_FAILED_CONFIRMATIONS if config.confirm_seeds else 0):
        choice = result.next_to_confirm(risk=risk, pinned=pins)
        crashed = sum(tally.failed and not tally.failures for tally in result.confirmations)
        if choice is None or choice.confirmed or crashed >= MAX_CRASHED_SETTINGS:
            break
        confirm(config, runs, ledger, choice.settings, result)
        _explain(runs, ledger, choice.settings, result)
        result = with_long_runs(config, ledger, result)
    return result


def are_all_in(config: Config, ledger: Ledger, result: Result) -> bool:
    """Whether an answer has every long run that the ledger holds."""

    def counts(answer: Result) -> list[int]:
        return [sum(one.runs + one.crashes for one in kind) for kind in (answer.confirmations, answer.compared_runs)]

    return counts(result) == counts(with_long_runs(config, ledger, result))


def confirm(config: Config, runs: Runs, ledger: Ledger, settings: Settings, result: Result) -> None:
    """Run until the settings have passed or failed, or their batch size is found not to fit."""
    steps = result.profile.long_steps(settings, config.steps)
    wanted = seeds_to_confirm(config, settings.warmup_steps + steps)
    while settings.batch_size < memory.too_large(runs.records.values()):
        so_far = next((tally for tally in confirmations(config, ledger) if tally.settings == settings), None)
        if so_far and (so_far.failed or so_far.passed):
            return
        # Seeds run a few at a time, so that settings which fail cost less.
        done = so_far.runs if so_far else 0
        wave = [settings] * min(max(runs.workers, MIN_FAILED_RUNS), wanted - done)
        numbers = runs.launch(Phase.CONFIRM, wave, steps=steps, mode=result.profile.mode)
        runs.wait_for(numbers, stage=Phase.CONFIRM, earlier=done, total=wanted)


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


def _compare(
    config: Config, runs: Runs, ledger: Ledger, result: Result, risk: float, pins: Pins, *, spare: int | None
) -> Result:
    """One seed for the whole shortlist and the user's own settings, then more for the finalists while in doubt.

    Rivals of the shortlist's first settings get at most `spare` runs in all.
    """
    if spare is not None and spare < 1:
        return result
    profile, own = result.profile, result.present
    held_out = profile.held_out is not None
    # Training losses favour large batches, and a schedule that counts steps would not run its course with another.
    shortlist = result.adviser(risk=risk, pinned=pins, compared=False).shortlist(
        other_slices=held_out, other_batch_sizes=not profile.scheduled and spare is None
    )
    shown = [own] if result.knows_own_rate and not pins and result.boundary.covers(own) else []
    rivals = list(dict.fromkeys([*shortlist, *shown]))
    if spare is not None:  # The user's safe settings give way only to a rival that has had its further seeds.
        rivals = rivals[: max(1 + spare - (MIN_SEEDS - 1 if rivals[:1] == [own] else 0), 0)]
    if not shortlist or (spare is not None and len(rivals) < 2) or not runs.has_time_to_compare(len(shortlist) + 1):
        return result
    examples = _examples(config, result, shortlist[0])
    examples = next((run.examples for run in _compared(runs, pins)), examples)
    _run_all(config, runs, result, pins, examples, rivals, seeds=1)
    finalists = with_long_runs(config, ledger, result).adviser(risk=risk, pinned=pins).finalists()
    left = math.inf if spare is None else spare - (len(rivals) - 1)
    finalists = finalists[: 1 + int(min(left / (MIN_SEEDS - 1), len(finalists)))]
    for seeds in range(2, runs.compare_seeds + 1):
        if len(finalists) < 2 or (left := left - (len(finalists) - 1)) < 0:
            break
        _run_all(config, runs, result, pins, examples, finalists, seeds=seeds)
        if comparison := with_long_runs(config, ledger, result).comparison(pins):
            finalists = comparison.on_first(seeds).undecided(finalists)
    return with_long_runs(config, ledger, result)


def measure_loss(config: Config, runs: Runs, result: Result, settings: Settings) -> None:
    """One run with the first seed and the examples of the sweep's own comparison."""
    usual = _examples(config, result, result.present)
    examples = next((run.examples for run in _compared(runs, {})), usual)
    _run_all(config, runs, result, settings.named(), examples, [settings], seeds=1)


def _examples(config: Config, result: Result, settings: Settings) -> int:
    return result.profile.long_steps(settings, config.steps) * result.profile.rows_per_step(settings)


def _least_steps(config: Config, settings: Settings) -> int:
    """A warm-up spends examples as other steps do, but no run ends inside it."""
    return settings.warmup_steps + config.steps if settings.warmup_steps else 1


def _run_all(
    config: Config,
    runs: Runs,
    result: Result,
    pins: Pins,
    examples: int,
    rivals: Sequence[Settings],
    *,
    seeds: int,
) -> None:
    """Make whichever of these runs the ledger lacks."""
    made = {(run.settings, run.seed) for run in _compared(runs, pins)}
    seeded = [burst_seed(config.seed, FIRST_NUMBERS[Phase.COMPARE] + index) for index in range(seeds)]
    missing = [
        Burst(
            number=runs.next_number(Phase.COMPARE),
            phase=Phase.COMPARE,
            settings=settings,
            seed=seed,
            steps=max(math.ceil(examples / result.profile.rows_per_step(settings)), _least_steps(config, settings)),
            mode=result.profile.mode,
            pinned=tuple(sorted(pins.items())),
            examples=examples,
        )
        for seed in seeded
        for settings in rivals
        if (settings, seed) not in made
    ]
    runs.wait_for(runs.submit(missing), stage=Phase.COMPARE)


def _compared(runs: Runs, pins: Pins) -> list[Burst]:
    return [record.burst for record in runs.of(Phase.COMPARE) if dict(record.burst.pinned) == pins]
