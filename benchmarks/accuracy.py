"""How far each method's edge lies from the reference, for the same number of bursts."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers, references
from benchmarks.lab import Lab
from benchmarks.store import measured
from benchmarks.workloads import STEPS, Workload
from stability import Boundary, Observation, Outcome, Settings
from stability.observation import reconcile
from sweeps import sweep
from sweeps.ledger import Ledger
from sweeps.pool import InProcessPool
from sweeps.session import Session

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


def _observations(stored: list[dict[str, Any]]) -> list[Observation]:
    return [
        Observation(**o | {"settings": Settings(**o["settings"]), "outcome": Outcome(o["outcome"])}) for o in stored
    ]


def our_bursts(workload: Workload, seed: int) -> list[Observation]:
    """The bursts of a real sweep. Its first 128 are those of a sweep with that budget."""

    def run() -> list[dict[str, Any]]:
        job = workload.job(bursts=max(BUDGETS), seed=seed, confirm_seeds=0)
        with tempfile.TemporaryDirectory() as folder, Ledger(Path(folder), create=True) as ledger:
            sweep.record_job(ledger, job)
            sweep.conduct(Session(job.config, ledger, InProcessPool(lab_of(workload).runner)), job.name, Path(folder))
            return [asdict(record.observation) for record in ledger.records()]

    return _observations(measured(f"{workload.name}-ours-{seed}", run))


@cache
def our_boundary(workload: Workload, seed: int, bursts: int) -> Boundary:
    return Boundary.fit(workload.space, reconcile(our_bursts(workload, seed)[:bursts]), seed=seed)


@cache
def ours(workload: Workload) -> dict[str, float]:
    """Our error at each budget, and the share of references that the 90% interval holds."""
    figures, top = {}, workload.space.learning_rate.high
    for bursts in BUDGETS:
        edges = [[our_boundary(workload, seed, bursts).edge(r.settings) for r in scored(workload)] for seed in SEEDS]
        figures[f"error {bursts}"] = geometric_mean(
            [error([e.rate if e else top for e in row], workload) for row in edges]
        )
        held = [
            bool(e and e.low <= r.edge <= e.high) for row in edges for e, r in zip(row, scored(workload), strict=True)
        ]
        figures[f"held {bursts}"] = float(np.mean(held))
    return figures


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(np.mean(np.log(values)))


def peer_errors(workload: Workload) -> dict[str, dict[int, float]]:
    """Each peer's error, by bursts."""
    by_seed = [measured(f"{workload.name}-peers-{seed}", partial(_peer_edges, workload, seed)) for seed in SEEDS]
    return {
        peer: {int(n): geometric_mean([error(edges[peer][n], workload) for edges in by_seed]) for n in budgets}
        for peer, budgets in by_seed[0].items()
    }


def bursts_to_match(errors: dict[int, float], ours: float) -> float:
    """The fewest bursts after which a peer's error is at most ours; infinite if it never was."""
    return min((bursts for bursts, error in errors.items() if error <= ours), default=math.inf)


def _peer_edges(workload: Workload, seed: int) -> dict[str, dict[int, list[float]]]:
    lab, space, slices = lab_of(workload), workload.space, [r.settings for r in scored(workload)]
    edges = {}
    for name, propose in (("TPE, GP classifier", peers.tpe_bursts), ("Sobol, GP classifier", peers.sobol_bursts)):
        observations = propose(lab.observe, space, max(BUDGETS), seed)
        edges[name] = {n: peers.classifier_edges(space, observations[:n], slices) for n in BUDGETS}
    history = peers.bisection_edges(lab.observe, space, slices, math.ceil(max(BUDGETS) / len(slices)), seed)
    edges["Bisection"] = {len(slices) * done: list(found) for done, found in enumerate(zip(*history, strict=True), 1)}
    # One range test costs about one burst, so the budget pays for several in each slice.
    tests = [[_range_test(lab, s, seed * 100 + n) for n in range(min(BUDGETS) // len(slices))] for s in slices]
    edges["Range test"] = {min(BUDGETS): [geometric_mean(found) for found in tests]}
    return edges


def _range_test(lab: Lab, settings: Settings, seed: int) -> float:
    """Raise the rate across the whole range in 100 steps, as both libraries do by default."""
    trainer, axis, mode = lab.trainer, lab.workload.space.learning_rate, lab.workload.mode
    rates, losses = np.geomspace(axis.low, axis.high, 100), []
    trainer.restart(seed, settings.init_scale)
    runs = trainer.built.source.runs(settings.batch_size, STEPS, seed, pad=mode == "xla")
    single_steps = (replace(run, start=step, stop=step + 1) for run in runs for step in range(run.start, run.stop))
    for rate, run in zip(rates, single_steps, strict=False):
        trainer.rate.set(rate, 0)  # no warm-up: the test replaces the schedule
        losses.append(trainer.loop.train([run], mode=mode, clip=settings.clip)[0, 0])
        if not math.isfinite(losses[-1]):
            break
    return float(peers.range_test_edge(losses, rates))
