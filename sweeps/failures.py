"""Say how a sweep's bursts fail, and what else their records warn of."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from stability import Outcome
from sweeps.ledger import Record
from sweeps.result import Result


def failure_pattern(records: Sequence[Record]) -> str:
    """One sentence on the usual failure; empty if nothing diverged."""
    failed = [record for record in records if record.outcome.diverged]
    if not failed:
        return ""
    outcome, count = Counter(record.outcome for record in failed).most_common(1)[0]
    steps = [record.failure_step or 0 for record in failed if record.outcome is outcome]
    return f"{count} of {len(failed)} failures are `{outcome}`, typically at step {int(np.median(steps))}."


def warnings(records: Sequence[Record], result: Result) -> list[str]:
    """Notes for the summary, from the settled records of a finished sweep."""
    errors = [record for record in records if record.outcome is Outcome.ERROR and record.failure]
    if not errors or errors[0].failure is None:
        return []
    return [
        f"{len(errors)} bursts failed to run and were left out. The first: {errors[0].failure.message.splitlines()[0]}"
    ]
