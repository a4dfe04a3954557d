"""How far the edge moves at ten times the steps: by brute force, and as `drift_runs` measures it."""

import itertools
import tempfile
from dataclasses import replace
from typing import Any

from benchmarks.accuracy import lab_of
from benchmarks.references import Scan
from benchmarks.safety import BURSTS, FIRST_SEED
from benchmarks.store import measured
from benchmarks.workloads import STEPS, Workload
from sweeps.engine.stages import conduct
from sweeps.folder import Ledger
from sweeps.project.recorded import record_job
from sweeps.tasks import CONFIRM_FACTOR
from sweeps.workers.pool import InProcessPool

SEEDS = range(3)
RUNS = 12
# The brute force's two passes of long runs, as (rates, seeds at each), and how far the first one reaches.
WIDE, FINE, REACH = (13, 1), (9, 4), (1 / 30, 2)


def factors(workload: Workload) -> dict[str, Any]:
    """In the slice of the workload's own settings."""

    def measure() -> dict[str, Any]:
        lab, steps, seeds = lab_of(workload), STEPS * CONFIRM_FACTOR, itertools.count(2 * FIRST_SEED)
        own = replace(lab.trainer.own, clip=None)
        short, scan = Scan(lab, own, seeds).all_rates().edge, Scan(lab, own, seeds, steps)
        long = scan.around(scan.between(short * REACH[0], short * REACH[1], WIDE), FINE).edge
        ours = []
        for seed in SEEDS:
            job = workload.job(bursts=BURSTS, seed=seed, confirm_seeds=0, drift_runs=RUNS)
            with tempfile.TemporaryDirectory() as folder, Ledger(folder, create=True) as ledger:
                record_job(ledger, job)
                found = conduct(job.config, ledger, InProcessPool(lab.runner)).drift
            ours.append([found.factor, found.low, found.high])
        return {"brute force": long and long / short, "ours": ours}

    return measured(f"{workload.name}-drift", measure)
