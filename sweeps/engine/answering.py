"""The stages that turn runs into an answer: fit the boundary, and at the end add the notes and save it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stability import Boundary, Outcome, Space
from stability.diagnosis import Diagnosis
from sweeps.answer import failures
from sweeps.config import Config, ranges
from sweeps.engine import drift, long_runs, memory
from sweeps.engine.runs import Runs
from sweeps.folder import Facts, Ledger
from sweeps.folder.table import write_table
from sweeps.report.result import Result
from sweeps.tasks import Phase, Profile, Trained

QUICK_NOTE = (
    "This quick sweep varied only the rate. Its few bursts can miss failures that come late or at every rate: "
    "`stability recommend --confirm` tries long runs, and a sweep without --quick the other settings."
)


def fit(config: Config, runs: Runs, ledger: Ledger, space: Space, profile: Profile, diagnosis: Diagnosis) -> Result:
    records = runs.settled(Phase.BRACKET, Phase.SEARCH)
    counts = Counter(record.outcome for record in records)
    exclusions = [*memory.exclusions(runs.records.values(), space), *diagnosis.exclusions]
    result = Result(
        folder=ledger.folder.path,
        name=ledger.facts.name,
        steps=config.steps,
        profile=profile,
        boundary=Boundary.fit(space, [one.observation for one in records], exclusions=exclusions, seed=config.seed),
        outcomes={outcome: counts[outcome] for outcome in Outcome},
        diagnosis=diagnosis,
        failure_pattern=failures.failure_pattern(records),
        rule=runs.rule,
    )
    return long_runs.updated(config, runs, ledger, result)


def conclude(config: Config, runs: Runs, ledger: Ledger, result: Result, time_notes: Sequence[str] = ()) -> Result:
    result = long_runs.updated(config, runs, ledger, result)
    notes = (
        *filter(None, [result.boundary.rate_free_failures()]),
        *result.profile.notes,
        *ranges.notes(result.boundary.space, result.profile),
        *failures.warnings(runs.settled(*Phase), result),
        *[QUICK_NOTE] * config.quick,
        *time_notes,
    )
    trained = _trained(runs, ledger.facts, result.profile)
    result = replace(result, steps_trained=trained.steps, examples_trained=trained.examples)
    result = drift.with_drift(config, ledger.facts, replace(result, notes=notes))
    write_table(ledger.folder, ledger.settled_records())
    result.save()
    return result


def _trained(runs: Runs, facts: Facts, profile: Profile) -> Trained:
    records = (*runs.records.values(), *(run.record for run in facts.comparisons), *facts.warmup_bursts)
    lengths = [(record.steps_run, record.burst.settings) for record in records]
    lengths += [(run.steps if run.steps_run is None else run.steps_run, run.settings) for run in facts.drift_runs]
    return sum((Trained(steps, steps * profile.rows_per_step(settings)) for steps, settings in lengths), facts.checked)
