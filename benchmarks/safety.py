"""Is "safe" safe, and is the recommendation worth having?"""

from dataclasses import replace

import numpy as np

from benchmarks import references
from benchmarks.accuracy import SEEDS, geometric_mean, lab_of, our_boundary, scored
from benchmarks.store import measured
from benchmarks.workloads import STEPS, Workload
from stability import Settings
from stability.recommendation import recommend
from sweeps.plan import CONFIRM_FACTOR

BURSTS = 128
RUNS_AT_LIMIT = 3
LONG_RUNS = 20
# The best safe settings are sought among this many of the reference's best slices.
RIVALS = 3
# Seeds that neither the references nor any sweep used.
FIRST_SEED = 5 * 10**6


def at_the_limit(workload: Workload) -> dict[str, float]:
    """Run bursts at `max_safe_learning_rate` itself, in every slice of every sweep."""

    def measure() -> dict[str, float]:
        slices, failed, ratios = scored(workload), [], []
        for seed in SEEDS:
            limits = our_boundary(workload, seed, BURSTS).max_safe_rates([r.settings for r in slices])
            for reference, limit in zip(slices, limits, strict=True):
                for _ in range(RUNS_AT_LIMIT if limit else 0):
                    at_limit = replace(reference.settings, learning_rate=limit)
                    failed.append(
                        reference.failed(limit, lab_of(workload).loss_share(at_limit, FIRST_SEED + len(failed)))
                    )
                ratios.append((limit or 0) / reference.limit)
        return {
            "runs": len(failed),
            "diverged": int(np.sum(failed)),
            "ratio": geometric_mean([ratio for ratio in ratios if ratio]),
            "at least half": float(np.mean(np.array(ratios) >= 0.5)),
            "no safe rate": ratios.count(0),
        }

    return measured(f"{workload.name}-limit", measure)


def recommendation(workload: Workload) -> dict[str, float]:
    """The first sweep's recommendation, taken before confirmation could catch a bad one, in long plain runs."""

    def measure() -> dict[str, float]:
        lab, long = lab_of(workload), STEPS * CONFIRM_FACTOR
        chosen = recommend(our_boundary(workload, 0, BURSTS), own=lab.trainer.own).settings
        shares = [lab.plain_keras_share(chosen, FIRST_SEED + run, long) for run in range(LONG_RUNS)]
        safe = [r for r in references.load(workload) if r.limit is None or r.settings.learning_rate <= r.limit]
        best = [r.settings for r in sorted(safe, key=lambda r: r.best_share)[:RIVALS]]
        # Long runs often do best at a lower rate than bursts.
        rivals = [replace(s, learning_rate=s.learning_rate * factor) for s in best for factor in (1, 0.3)]

        def gain(settings: Settings, steps: int) -> float:
            runs = range(8 if steps == STEPS else 2)
            return 1 - float(np.mean([lab.loss_share(settings, FIRST_SEED + 100 + run, steps) for run in runs]))

        found = {"settings": str(chosen), "failed": sum(share > references.CUT_OFF for share in shares)}
        return found | {f"gain {n}": gain(chosen, n) / max(gain(rival, n) for rival in rivals) for n in (STEPS, long)}

    return measured(f"{workload.name}-recommendation", measure)
