"""The peers' edge errors, on the slices, references and budgets of our own."""

import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.accuracy import BUDGETS, SEEDS, error, geometric_mean, lab_of, observations_in, scored
from benchmarks.lab import Lab
from benchmarks.store import measured
from benchmarks.workloads import STEPS, Workload
from stability import Settings

SAMPLERS = {"TPE, GP classifier": peers.tpe_bursts, "Sobol, GP classifier": peers.sobol_bursts}
# Both libraries' default.
RANGE_TEST_STEPS = 100


def peer_errors(workload: Workload) -> dict[str, dict[int, float]]:
    """Each peer's error, by bursts."""
    by_seed = [measured(f"{workload.name}-peer-edges-{seed}", partial(_edges, workload, seed)) for seed in SEEDS]
    found: dict[str, dict[int, float]] = {}
    for way, budgets in by_seed[0].items():
        # A peer that can be set up or read in several ways gets the best one for this workload, in hindsight.
        best = found.setdefault(way.partition(":")[0], {})
        for n in budgets:
            mean = geometric_mean([error(edges[way][n], workload) for edges in by_seed])
            best[int(n)] = min(mean, best.get(int(n), math.inf))
    return found


def bursts_to_match(errors: dict[int, float], ours: float) -> float:
    """The fewest bursts with which a peer may have matched our error: one more than it last failed to with."""
    matched = min((bursts for bursts, found in errors.items() if found <= ours), default=math.inf)
    return matched if matched == math.inf else max((bursts for bursts in errors if bursts < matched), default=0) + 1


def _edges(workload: Workload, seed: int) -> dict[str, dict[int, list[float]]]:
    runs, slices = runs_of(workload, seed), [r.settings for r in scored(workload)]
    edges = {
        f"{name}: {kernel}": {
            n: peers.classifier_edges(workload.space, observations_in(runs[name][:n]), slices, kernel) for n in BUDGETS
        }
        for name in SAMPLERS
        for kernel in peers.KERNELS
    }
    rounds = enumerate(zip(*runs["bisection"], strict=True), 1)
    edges["Bisection"] = {len(slices) * done: list(found) for done, found in rounds}
    readings = [[peers.range_test_readings(test, _test_rates(workload)) for test in one] for one in runs["range tests"]]
    for name in readings[0][0]:
        edges[f"Range test: {name}"] = {min(BUDGETS): [geometric_mean([t[name] for t in one]) for one in readings]}
    return edges


def runs_of(workload: Workload, seed: int) -> dict[str, Any]:
    """All that the peers train."""

    def measure() -> dict[str, Any]:
        lab, space, slices = lab_of(workload), workload.space, [r.settings for r in scored(workload)]
        runs: dict[str, Any] = {
            name: [asdict(o) for o in sample(lab.observe, space, max(BUDGETS), seed)]
            for name, sample in SAMPLERS.items()
        }
        runs["bisection"] = peers.bisection_edges(
            lab.observe, space, slices, math.ceil(max(BUDGETS) / len(slices)), seed
        )
        # A range test counts as one burst, so the budget pays for several in each slice.
        tests = range(min(BUDGETS) // len(slices))
        runs["range tests"] = [[_range_test(lab, settings, seed * 100 + n) for n in tests] for settings in slices]
        return runs

    return measured(f"{workload.name}-peer-runs-{seed}", measure)


def _test_rates(workload: Workload) -> list[float]:
    rates = workload.space.learning_rate
    return np.geomspace(rates.low, rates.high, RANGE_TEST_STEPS).tolist()


def _range_test(lab: Lab, settings: Settings, seed: int) -> list[float]:
    """The loss of each step while the rate rises across the whole range."""
    trainer, mode, losses = lab.trainer, lab.workload.mode, []
    trainer.restart(seed, settings.init_scale)
    runs = trainer.built.source.runs(settings.batch_size, STEPS, seed, pad=mode == "xla")
    single_steps = (replace(run, start=step, stop=step + 1) for run in runs for step in range(run.start, run.stop))
    for rate, run in zip(_test_rates(lab.workload), single_steps, strict=False):
        trainer.rate.set(rate, 0)  # no warm-up: the test replaces the schedule
        losses.append(float(trainer.loop.train([run], mode=mode, clip=settings.clip)[0, 0]))
        if not math.isfinite(losses[-1]):
            break
    return losses
