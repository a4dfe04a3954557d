"""Make a sweep's answer from its ledger: fit the boundary, and at the end add the notes and the cost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stability import Boundary, Outcome, Space
from sweeps.answer import failures, memory
from sweeps.answer.answer import AnyAnswer
from sweeps.answer.long_runs import with_drift, with_long_runs
from sweeps.config import Config, ranges
from sweeps.folder import Ledger
from sweeps.tasks import SWEPT, Phase, Trained

QUICK_NOTE = (
    "This quick sweep varied only the rate. Its few bursts can miss failures that come late or at every rate: "
    "`stability recommend --confirm` tries long runs, and `stability sweep` without --quick the other settings."
)


def fitted(kind: type[AnyAnswer], config: Config, ledger: Ledger, space: Space) -> AnyAnswer:
    facts, records = ledger.facts, ledger.settled_records(*SWEPT)
    assert facts.profile and facts.diagnosis, "the checks come before any burst"
    counts = Counter(record.outcome for record in records)
    exclusions = [*memory.exclusions(ledger.records(), space), *facts.diagnosis.exclusions]
    answer = kind(
        folder=ledger.folder.path,
        name=facts.name,
        steps=config.steps,
        short_bursts=sum(record.observation.is_short for record in records),
        profile=facts.profile,
        boundary=Boundary.fit(space, [one.observation for one in records], exclusions=exclusions, seed=config.seed),
        outcomes={outcome: counts[outcome] for outcome in Outcome},
        diagnosis=facts.diagnosis,
        failure_pattern=failures.failure_pattern(records),
    )
    return with_long_runs(config, ledger, answer)


def concluded(config: Config, ledger: Ledger, answer: AnyAnswer, more_notes: Sequence[str] = ()) -> AnyAnswer:
    answer = with_long_runs(config, ledger, answer)
    where = answer.boundary.rate_free_failures()
    notes = (
        *(
            [f"Some bursts failed far below the edge, probably {where}. A lower rate does not cure that."]
            if where
            else []
        ),
        *answer.profile.notes,
        *ranges.notes(answer.boundary.space, answer.profile),
        *failures.warnings(ledger.settled_records(), answer),
        *([QUICK_NOTE] if config.quick else []),
        *more_notes,
    )
    trained = ledger.facts.checked
    for record in ledger.records(*Phase):
        trained += Trained(record.steps_run, record.steps_run * answer.profile.rows_per_step(record.burst.settings))
    answer = replace(answer, notes=notes, steps_trained=trained.steps, examples_trained=trained.examples)
    return with_drift(config, ledger, answer)
