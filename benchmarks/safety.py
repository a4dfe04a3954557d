"""Is "safe" safe?"""

from dataclasses import replace

import numpy as np

from benchmarks.accuracy import SEEDS, geometric_mean, lab_of, of_release, our_boundary, scored
from benchmarks.store import measured
from benchmarks.workloads import Workload

BURSTS = 128
RUNS_AT_LIMIT = 3
# Seeds that neither the references nor any sweep used.
FIRST_SEED = 5 * 10**6


def at_the_limit(workload: Workload, version: str = "ours") -> dict[str, float]:
    """Run bursts at `max_safe_learning_rate` itself, in every slice of every sweep."""

    def measure() -> dict[str, float]:
        slices, failed, ratios = scored(workload), [], []
        for seed in SEEDS:
            if version == "ours":
                limits = our_boundary(workload, seed, BURSTS).max_safe_rates([r.settings for r in slices])
            else:
                limits = of_release(workload)[seed]["limits"]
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

    return measured(f"{workload.name}-limit-{version}", measure)
