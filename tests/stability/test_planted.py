"""Whole sweeps of cheap loops in which regions of the settings were made to fail."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pytest

from stability import Outcome
from tests.report.samples import records_of
from tests.support import sweep_in_process

pytestmark = pytest.mark.slow


SPACE = {
    "learning_rate": {"low": 1e-4, "high": 30},
    "batch_size": [8, 32, 128],
    "init_scale": {"low": 0.25, "high": 4},
    "clip": {"low": 0.1, "high": 10, "off": True},
}
KINDS = ("crash", "nan", "collapse")
SWEEPS = 19


@dataclass(frozen=True)
class Region:
    kind: str
    rates: tuple
    batch_sizes: tuple
    init_scales: tuple
    clips: tuple  # off counts as infinite

    def holds(self, s):
        values = (s.learning_rate, s.batch_size, s.init_scale, s.clip or math.inf)
        spans = (self.rates, self.batch_sizes, self.init_scales, self.clips)
        return all(low <= value <= high for value, (low, high) in zip(values, spans, strict=True))


def random_region(random, kind):
    """One or two of the other settings bound it. It holds all rates, those from some rate up, or a band."""
    everything, start = (0, math.inf), 10 ** random.uniform(-2.5, -0.8)
    init, clip = 2 ** random.uniform(-1, 1), 10 ** random.uniform(-0.5, 0.5)
    choices = (
        [(8, 8), (32, 32), (128, 128), (8, 32), (32, 128)],
        [(0, init), (init, math.inf)],
        [(math.inf, math.inf), (0, clip), (clip, math.inf)],
    )
    bounded = random.choice(3, random.integers(1, 3), replace=False)
    spans = [spans[random.integers(len(spans))] if i in bounded else everything for i, spans in enumerate(choices)]
    return Region(
        kind, [everything, (start, math.inf), (start, math.inf), (start / 10, start)][random.integers(4)], *spans
    )


def loop_with(region):
    def train(settings, seed, steps):
        lift = 1 if settings.clip is None else 1 + 0.5 / settings.clip
        edge = 0.5 * (settings.batch_size / 32) ** 0.3 * settings.init_scale**-0.3 * lift
        share = settings.learning_rate / edge * np.random.default_rng(seed).lognormal(0, 0.1)
        losses = 0.05 + np.exp(-20 * share * np.arange(steps)) if share < 1 else 3.0 ** np.minimum(np.arange(steps), 99)
        # The opening checks run 20 steps at most.
        if steps > 20 and region.holds(settings):
            if region.kind == "crash":
                raise RuntimeError("no kernel")
            losses = np.where(np.arange(steps) < 10, losses, np.nan if region.kind == "nan" else 2.5)
        yield from losses

    return train


def nearby(settings, other):
    def within(a, b, factor):
        return max(a / b, b / a) <= factor

    clips = (settings.clip, other.clip)
    return (
        settings.batch_size == other.batch_size
        and within(settings.init_scale, other.init_scale, 1.5)
        and (within(*clips, 2) if all(clips) else not any(clips))
        and within(settings.learning_rate, other.learning_rate, 3)
    )


def judged(folder, seed):
    """The region, and for random settings: which are called safe, are planted, and are safe but only failed nearby."""
    random = np.random.default_rng(seed)
    region = random_region(random, KINDS[seed % 3])
    options = {"space": SPACE, "steps": 40, "seed": seed, "confirm_seeds": 0, "diagnose_seconds": 1e-9}
    result = sweep_in_process(loop_with(region), folder, **options)
    asked = [result.boundary.space.at(point) for point in random.random((1500, 4))]
    limits = result.boundary.max_safe_rates(asked)
    safe = np.array([s.learning_rate <= (limit or 0) for s, limit in zip(asked, limits, strict=True)])
    assert [result.check(**vars(s)).safe for s in asked[:20]] == safe[:20].tolist()

    runs = [(r.burst.settings, r.outcome.diverged or r.outcome is Outcome.ERROR) for r in records_of(result)]
    only_failed = []
    for settings in itertools.compress(asked, safe):
        near = [(other, failed) for other, failed in runs if nearby(settings, other)]
        # Failures at higher rates alone only show the edge, unless they were planted.
        telling = any(other.learning_rate <= settings.learning_rate for other, _ in near)
        only_failed.append(telling and all(failed for _, failed in near))
    planted = np.array([region.holds(s) for s in asked])
    healthy = ~planted & np.array([s.learning_rate < 0.05 for s in asked])
    return region, safe, planted, np.array(only_failed), healthy


def test_planted_failures_are_not_called_safe(tmp_path):
    useful = []
    for seed in range(SWEEPS):
        region, safe, planted, only_failed, healthy = judged(tmp_path / str(seed), seed)
        print(f"{region}: {(safe & planted).sum()} of {safe.sum()} safe settings are planted")
        assert (safe & planted).sum() <= 0.05 * safe.sum(), region
        assert not only_failed.any(), region
        useful.append(safe[healthy].mean())
    assert np.mean(useful) > 0.7  # calling nothing safe would pass the rest
