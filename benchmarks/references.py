"""Reference edges by brute force: a scan of the rate in each of many slices, on seeds that no sweep uses."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit
from scipy.stats import qmc

from benchmarks.workloads import STEPS, Workload
from stability import Settings

if TYPE_CHECKING:
    from benchmarks.lab import Lab

FOLDER = Path(__file__).with_name("references")
SLICES = 21
CUT_OFF = 0.9
# Three passes, as (rates, seeds at each): the whole range, the transition, and then a few widths around the edge.
COARSE, MEDIUM, FINE = (15, 2), (11, 3), (13, 8)


@dataclass(frozen=True)
class Reference:
    """One slice. Its `settings` carry the rate with the lowest loss; rates are None if nothing above that failed."""

    settings: Settings
    best_share: float  # the final loss there, over a constant output's
    edge: float | None  # half the runs fail
    limit: float | None  # 5% fail
    width: float | None

    def failed(self, rate: float, share: float) -> bool:
        return math.isinf(share) or (share > CUT_OFF and rate > self.settings.learning_rate)


def load(workload: Workload, runs: slice = slice(None)) -> list[Reference]:
    stored = json.loads((FOLDER / f"{workload.name}.json").read_text())["slices"]
    anywhere = Settings(learning_rate=1.0, batch_size=1)
    return [_summarize(anywhere.changed(entry["slice"]), entry["runs"][runs]) for entry in stored]


def own_error(workload: Workload) -> float:
    """The references' mean factor from the truth. Edges from two halves of the runs differ by twice that, in logs."""
    halves = zip(*(load(workload, slice(first, None, 2)) for first in (0, 1)), strict=True)
    return math.exp(np.mean([abs(math.log(a.edge / b.edge)) / 2 for a, b in halves if a.edge and b.edge]))


class Scan:
    """The runs of one slice so far, as (rate, final loss over a constant output's or None)."""

    def __init__(self, lab: "Lab", settings: Settings, seeds: Iterator[int], steps: int = STEPS) -> None:
        self._lab, self._settings, self._seeds, self._steps = lab, settings, seeds, steps
        self.runs: list[tuple[float, float | None]] = []

    def all_rates(self) -> Reference:
        rates = self._lab.workload.space.learning_rate
        found = self.between(rates.low, rates.high, COARSE)
        if found.edge:
            found = self.between(found.edge / 4, found.edge * 4, MEDIUM)
        return self.around(found, FINE)

    def around(self, found: Reference, counts: tuple[int, int]) -> Reference:
        if not (found.edge and found.width):
            return found
        reach = math.exp(min(max(3 * found.width, 0.3), 2.0))
        return self.between(found.edge / reach, found.edge * reach, counts)

    def between(self, low: float, high: float, counts: tuple[int, int]) -> Reference:
        for rate in (float(f"{rate:.4g}") for rate in np.geomspace(low, high, counts[0])):
            for seed in itertools.islice(self._seeds, counts[1]):
                share = self._lab.loss_share(replace(self._settings, learning_rate=rate), seed, self._steps)
                self.runs.append((rate, None if math.isinf(share) else float(f"{share:.3g}")))
        return _summarize(self._settings, self.runs)


def make(lab: "Lab") -> None:
    space, seeds = lab.workload.space, itertools.count(10**6)
    slices = []
    for index, point in enumerate(
        qmc.LatinHypercube(2 + space.extras, optimization="random-cd", rng=12345).random(SLICES)
    ):
        settings = space.at([0.5, (index % 3 + 0.5) / 3, *point])
        scan = Scan(lab, settings, seeds)
        scan.all_rates()
        named = {name: settings.get(name) for name in space.slice_names}
        slices.append({"slice": named, "runs": scan.runs})
    FOLDER.mkdir(exist_ok=True)
    stored = {
        "command": f"python -m benchmarks references --workload {lab.workload.name}",
        "runs": "[learning rate, final loss over a constant output's or null where not finite]",
        "slices": slices,
    }
    (FOLDER / f"{lab.workload.name}.json").write_text(json.dumps(stored, separators=(",", ":")) + "\n")


def _summarize(settings: Settings, runs: list) -> Reference:
    """Fit one logistic curve in the log rate to a slice's failures."""
    rates = np.array([rate for rate, _ in runs])
    shares = np.array([math.inf if share is None else share for _, share in runs])
    means = {rate: float(shares[rates == rate].mean()) for rate in np.unique(rates)}
    best = min(means, key=lambda rate: means[rate])
    failed = np.isinf(shares) | ((shares > CUT_OFF) & (rates > best))
    found = Reference(replace(settings, learning_rate=float(best)), means[best], None, None, None)
    if not failed.any():
        return found
    x, signs = np.log(rates), np.where(failed, 1, -1)

    def surprise(point: np.ndarray) -> float:
        # The last term only keeps the width above zero where outcomes separate perfectly.
        return float(np.logaddexp(0, -signs * (x - point[0]) / np.exp(point[1])).sum() + 0.05 * (point[1] + 1.5) ** 2)

    centre, log_width = minimize(surprise, [np.quantile(x, 1 - failed.mean()), -1.0], method="Nelder-Mead").x
    width = math.exp(log_width)
    return replace(found, edge=math.exp(centre), limit=math.exp(centre + width * logit(0.05)), width=width)
