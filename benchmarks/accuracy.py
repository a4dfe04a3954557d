"""How far each method's edge lies from the reference, for the same number of bursts."""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import references, release
from benchmarks.lab import Lab
from benchmarks.store import measured
from benchmarks.workloads import Workload
from stability import Boundary, Observation, Outcome, Settings
from stability.observation import reconcile
from stability.settings import SETTING_NAMES
from sweeps.engine.stages import conduct
from sweeps.folder import Ledger
from sweeps.project.recorded import record_job
from sweeps.workers.pool import InProcessPool

SEEDS = range(5)
BUDGETS = (128, 256)


@cache
def lab_of(workload: Workload) -> Lab:
    return Lab(workload)


def scored(workload: Workload) -> list[references.Reference]:
    """The slices that have a reference edge inside the range of rates."""
    return [r for r in references.load(workload) if r.edge and workload.space.learning_rate.contains(r.edge)]


def error(edges: Sequence[float], workload: Workload) -> float:
    """The geometric mean factor between edges and the references."""
    return math.exp(np.mean([abs(math.log(edge / r.edge)) for edge, r in zip(edges, scored(workload), strict=True)]))


def in_range(edges: Sequence[float | None], limits: Sequence[float | None], workload: Workload) -> list[float]:
    """An edge outside the range counts as lying at its end, as a peer's does: the low end if no rate is safe."""
    rates = workload.space.learning_rate
    return [edge or (rates.high if limit else rates.low) for edge, limit in zip(edges, limits, strict=True)]


def edges_of(boundary: Boundary, workload: Workload) -> list[float]:
    slices = [one.settings for one in scored(workload)]
    edges = [edge and edge.rate for edge in map(boundary.edge, slices)]
    return in_range(edges, boundary.max_safe_rates(slices), workload)


def observations_in(stored: list[dict[str, Any]]) -> list[Observation]:
    return [
        Observation(**o | {"settings": Settings(**o["settings"]), "outcome": Outcome(o["outcome"])}) for o in stored
    ]


def our_bursts(workload: Workload, seed: int) -> list[Observation]:
    """The bursts of a real sweep. Its first 128 are those of a sweep with that budget."""

    def run() -> list[dict[str, Any]]:
        job = workload.job(bursts=max(BUDGETS), seed=seed, confirm_seeds=0, remedies=False)
        with tempfile.TemporaryDirectory() as folder, Ledger(Path(folder), create=True) as ledger:
            record_job(ledger, job)
            conduct(job.config, ledger, InProcessPool(lab_of(workload).runner))
            return [asdict(record.observation) for record in ledger.records()]

    return observations_in(measured(f"{workload.name}-ours-{seed}", run))


@cache
def our_boundary(workload: Workload, seed: int, bursts: int) -> Boundary:
    return Boundary.fit(workload.space, reconcile(our_bursts(workload, seed)[:bursts]), seed=seed)


@cache
def ours(workload: Workload) -> dict[str, float]:
    """Our error and the share of references that the 90% interval holds at each budget, and our bias at the last."""
    figures = {}
    for bursts in BUDGETS:
        edges = [[our_boundary(workload, seed, bursts).edge(r.settings) for r in scored(workload)] for seed in SEEDS]
        rates = [edges_of(our_boundary(workload, seed, bursts), workload) for seed in SEEDS]
        figures[f"error {bursts}"] = geometric_mean([error(row, workload) for row in rates])
        held = [
            bool(e and e.low <= r.edge <= e.high) for row in edges for e, r in zip(row, scored(workload), strict=True)
        ]
        figures[f"held {bursts}"] = float(np.mean(held))
    return figures | {"bias": geometric_mean(np.ravel(np.divide(rates, [r.edge for r in scored(workload)])).tolist())}


def of_release(workload: Workload) -> list[dict[str, list[float | None]]]:
    """For each seed, the `edges` and safe `limits` that the release finds with 128 bursts."""

    def measure() -> Any:
        space = workload.job().config.as_typed()["space"]
        slices = [{name: r.settings.get(name) for name in SETTING_NAMES} for r in scored(workload)]
        question = [workload.target, {"space": space, "jit": workload.mode}, list(SEEDS), slices]
        return release.printed(release.RELEASE, release.EDGES, [json.dumps(question)])

    return measured(f"{workload.name}-{release.RELEASE}", measure)


def release_error(workload: Workload) -> float:
    found = of_release(workload)
    return geometric_mean([error(in_range(one["edges"], one["limits"], workload), workload) for one in found])


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(np.mean(np.log(values)))
