"""A default sweep: the steps that it trains, how true its answer is, and how its error falls with its steps."""

import itertools
import math
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import contest, peers
from benchmarks.accuracy import edges_of, error, geometric_mean, lab_of, observations_in, scored
from benchmarks.references import CUT_OFF
from benchmarks.store import measured
from benchmarks.workloads import STEPS, Workload
from stability import Boundary, Observation, Settings
from stability.observation import reconcile
from sweeps.engine.stages import conduct
from sweeps.folder import Ledger
from sweeps.project.recorded import record_job
from sweeps.tasks import CONFIRM_FACTOR, SWEPT, Inspect
from sweeps.workers.pool import InProcessPool

SEEDS = range(3)
# Seeds that neither the references nor any sweep used.
FIRST_SEED = 6 * 10**6
LONG_RUNS, RUNS_AT_LIMIT = 4, 4  # of each sweep's advice, and in each of its slices
CURVE_STEPS = (2000, 4000, 8000)


def swept(workload: Workload, seed: int) -> dict[str, Any]:
    """Only the ranges are given, since the references and the peers have those."""

    def measure() -> dict[str, Any]:
        job, runner, slices = (
            workload.job(seed=seed),
            lab_of(workload).runner,
            [one.settings for one in scored(workload)],
        )
        with tempfile.TemporaryDirectory() as folder, Ledger(Path(folder), create=True) as ledger:
            record_job(ledger, job)
            result = conduct(job.config, ledger, InProcessPool(runner))
            bursts = [asdict(record.observation) for record in ledger.records(*SWEPT)]
        advice = result.recommend()
        return {
            "steps": result.steps_trained,
            "until told": runner.run(Inspect()).checked.steps + bursts[0]["steps"],
            "own safe": result.check().safe,
            "advice": advice and asdict(advice.settings),
            "changed": bool(advice and advice.changed),
            "confirmed": bool(advice and advice.confirmed),
            "edges": edges_of(result.boundary, workload),
            "limits": result.boundary.max_safe_rates(slices),
            "bursts": bursts,
        }

    return dict(measured(f"{workload.name}-default-{seed}", measure))


def edge_error(workload: Workload) -> float:
    return geometric_mean([error(swept(workload, seed)["edges"], workload) for seed in SEEDS])


def at_the_limit(workload: Workload) -> list[bool]:
    """Whether a full burst at `max_safe_learning_rate` itself failed, in each slice of each sweep that has one."""

    def measure() -> list[bool]:
        lab, seeds = lab_of(workload), itertools.count(FIRST_SEED)
        return [
            bool(one.failed(limit, lab.loss_share(replace(one.settings, learning_rate=limit), next(seeds))))
            for seed in SEEDS
            for one, limit in zip(scored(workload), swept(workload, seed)["limits"], strict=True)
            if limit
            for _ in range(RUNS_AT_LIMIT)
        ]

    return list(measured(f"{workload.name}-default-limit", measure))


def long_runs(workload: Workload) -> list[bool]:
    """Whether each long run of the advice failed, by the references' rule."""

    def measure() -> list[bool]:
        lab, seeds = lab_of(workload), itertools.count(FIRST_SEED + 10**4)
        advice = [Settings(**one) for seed in SEEDS if (one := swept(workload, seed)["advice"])]
        return [lab.loss_share(one, next(seeds), CONFIRM_FACTOR * STEPS) > CUT_OFF for one in advice * LONG_RUNS]

    return list(measured(f"{workload.name}-default-long", measure))


def curves(workload: Workload) -> dict[str, list[float]]:
    """Each method's edge error once it has trained the CURVE_STEPS. A peer gets its best reading, in hindsight."""
    found = {}
    for method, edges in METHODS.items():
        by_seed = [
            measured(f"{workload.name}-curve-{method.split()[0]}-{seed}", lambda e=edges, s=seed: e(workload, s))
            for seed in SEEDS
        ]
        readings = [
            [geometric_mean([error(one[way][point], workload) for one in by_seed]) for point in range(len(CURVE_STEPS))]
            for way in by_seed[0]
        ]
        found[method] = np.min(readings, axis=0).tolist()
    return found


def _within(runs: Sequence[Observation]) -> list[list[Observation]]:
    spent = np.cumsum([one.steps or 0 for one in runs])
    return [list(runs[: np.searchsorted(spent, steps, "right")]) for steps in CURVE_STEPS]


def _ours(workload: Workload, seed: int) -> dict[str, list[list[float]]]:
    parts = _within(observations_in(swept(workload, seed)["bursts"]))
    return {"": [edges_of(Boundary.fit(workload.space, reconcile(part), seed=seed), workload) for part in parts]}


def _bisected(workload: Workload, seed: int) -> dict[str, list[list[float]]]:
    space, slices = workload.space, [one.settings for one in scored(workload)]
    runs = peers.bisection_bursts(lab_of(workload).observe, space, slices, 10**3, seed, steps=max(CURVE_STEPS))
    return {
        str(width): [peers.bisection_edges(space, part, len(slices), width) for part in _within(runs)]
        for width in peers.BISECTION_WIDTHS
    }


def _range_tested(workload: Workload, seed: int) -> dict[str, list[list[float]]]:
    """Whole rounds over the slices, as many as it takes to reach each number of steps."""
    lab, slices, rates = lab_of(workload), [one.settings for one in scored(workload)], contest.test_rates(workload)
    rounds, spent = [], [0]
    while spent[-1] < max(CURVE_STEPS):
        tests = [contest.range_test(lab, one, 100 * seed + len(rounds)) for one in slices]
        rounds.append([peers.range_test_readings(losses, rates) for losses in tests])
        spent.append(spent[-1] + sum(map(len, tests)))
    counts = np.searchsorted(spent, CURVE_STEPS)
    return {
        way: [np.exp(np.log([[one[way] for one in row] for row in rounds[:n]]).mean(axis=0)).tolist() for n in counts]
        for way in rounds[0][0]
    }


def _tpe(workload: Workload, seed: int) -> dict[str, list[list[float]]]:
    space, slices = workload.space, [one.settings for one in scored(workload)]
    runs = peers.tpe_bursts(lab_of(workload).observe, space, 2 * math.ceil(max(CURVE_STEPS) / STEPS), seed)

    def edges(part: list[Observation], kernel: str) -> list[float]:
        if len({one.outcome.diverged for one in reconcile(part)}) < 2:  # A classifier needs both kinds.
            return [math.sqrt(space.learning_rate.low * space.learning_rate.high)] * len(slices)
        return peers.classifier_edges(space, part, slices, kernel)

    return {kernel: [edges(part, kernel) for part in _within(runs)] for kernel in peers.KERNELS}


METHODS = {"Ours": _ours, "Bisection": _bisected, "Range test": _range_tested, "TPE, GP classifier": _tpe}
