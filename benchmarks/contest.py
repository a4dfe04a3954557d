"""The peers' edge errors, on the slices, references and budgets of our own."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.accuracy import BUDGETS, SEEDS, error, geometric_mean, lab_of, scored
from benchmarks.lab import Lab
from benchmarks.store import measured
from benchmarks.workloads import STEPS, Workload
from stability import Observation, Settings
from sweeps.folder import slug

# Each slice's edge, by the way in which a peer is read and by bursts.
Edges = dict[str, dict[int, list[float]]]
# Both libraries' default.
RANGE_TEST_STEPS = 100


def peer_errors(workload: Workload) -> dict[str, dict[int, float]]:
    """Each peer's error, by bursts."""
    found: dict[str, dict[int, float]] = {}
    for peer, edges in PEERS.items():
        by_seed = [measured(f"{workload.name}-{slug(peer)}-{seed}", partial(edges, workload, seed)) for seed in SEEDS]
        # A peer that can be set up or read in several ways gets the best one for this workload, in hindsight.
        best = found[peer] = {}
        for way, budgets in by_seed[0].items():
            for n in budgets:
                mean = geometric_mean([error(edges[way][n], workload) for edges in by_seed])
                best[int(n)] = min(mean, best.get(int(n), math.inf))
    return found


def bursts_to_match(errors: dict[int, float], ours: float) -> tuple[int, float]:
    """A peer matches our error somewhere past the last budget at which it did not, and by the first at which it did."""
    matched = min((bursts for bursts, found in errors.items() if found <= ours), default=math.inf)
    return max((bursts for bursts in errors if bursts < matched), default=0) + 1, matched


def _classified(sample: Callable[..., list[Observation]], workload: Workload, seed: int) -> Edges:
    space, slices = workload.space, [r.settings for r in scored(workload)]
    runs = sample(lab_of(workload).observe, space, max(BUDGETS), seed)
    return {
        kernel: {n: peers.classifier_edges(space, runs[:n], slices, kernel) for n in BUDGETS}
        for kernel in peers.KERNELS
    }


def _bisected(workload: Workload, seed: int) -> Edges:
    space, slices = workload.space, [r.settings for r in scored(workload)]
    runs = peers.bisection_bursts(lab_of(workload).observe, space, slices, math.ceil(max(BUDGETS) / len(slices)), seed)
    budgets = range(len(slices), len(runs) + 1, len(slices))
    return {
        f"width {width}": {n: peers.bisection_edges(space, runs[:n], len(slices), width) for n in budgets}
        for width in peers.BISECTION_WIDTHS
    }


def _range_tested(workload: Workload, seed: int) -> Edges:
    """A range test counts as one burst, so the budget pays for several in each slice."""
    lab, slices, rates = lab_of(workload), [r.settings for r in scored(workload)], test_rates(workload)
    seeds = [seed * 100 + n for n in range(min(BUDGETS) // len(slices))]
    readings = [[peers.range_test_readings(range_test(lab, one, n), rates) for n in seeds] for one in slices]
    return {
        name: {min(BUDGETS): [geometric_mean([test[name] for test in one]) for one in readings]}
        for name in readings[0][0]
    }


PEERS: dict[str, Callable[[Workload, int], Edges]] = {
    "TPE, GP classifier": partial(_classified, peers.tpe_bursts),
    "Sobol, GP classifier": partial(_classified, peers.sobol_bursts),
    "Bisection": _bisected,
    "Range test": _range_tested,
}


def test_rates(workload: Workload) -> list[float]:
    rates = workload.space.learning_rate
    return np.geomspace(rates.low, rates.high, RANGE_TEST_STEPS).tolist()


def range_test(lab: Lab, settings: Settings, seed: int) -> list[float]:
    """The loss of each step while the rate rises across the whole range."""
    trainer, mode, losses = lab.trainer, lab.workload.mode, []
    trainer.start(settings, seed, 0)
    runs = trainer.built.source.runs(settings.batch_size, STEPS, seed, pad=mode == "xla")
    single_steps = (replace(run, start=step, stop=step + 1) for run in runs for step in range(run.start, run.stop))
    for rate, run in zip(test_rates(lab.workload), single_steps, strict=False):
        trainer.binders.set(replace(settings, learning_rate=rate), 0)  # no warm-up: the test replaces the schedule
        losses.append(float(trainer.loop.train([run], mode=mode, clipped=settings.clip is not None)[0, 0]))
        if not math.isfinite(losses[-1]):
            break
    return losses
