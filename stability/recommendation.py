"""Choose safe settings that learn well, and say what their confirmation proves."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import betaincinv

from stability.boundary import CONFIDENCE, DEFAULT_RISK, Boundary
from stability.drift import Drift
from stability.outcome import LEARNED_GAIN
from stability.space import ROUNDING, SETTING_NAMES, Settings, round_down

# Longer runs fail at lower rates than bursts do, so a recommendation keeps to half of the safe limit.
HEADROOM = 0.5
# Where that drift was measured, it keeps to this share of the longer runs' limit too.
DRIFT_HEADROOM = 0.75
# After a failed confirmation the rate's share of the safe limit falls by this factor.
STEP_BACK = 0.5
# When this many settings have failed their confirmation, the trouble is not the rate, and no new ones are offered.
MAX_FAILED_CONFIRMATIONS = 4
# Candidate rates fall from the highest allowed in steps of this factor, over three decades.
RATE_STEP, RATE_CANDIDATES = 0.75, 25
# Settings whose gain is within this share of the best one's learn equally well.
TIE = 0.015
# A gain is discounted by this many standard deviations, so that an unexplored corner does not win by luck.
CAUTION = 0.5


@dataclass(frozen=True, kw_only=True)
class Confirmation:
    """Long runs of one settings on fresh seeds. A run passes only if it ends stable."""

    settings: Settings
    steps: int
    runs: int
    failures: int
    complete: bool = True

    @property
    def passed(self) -> bool:
        return self.complete and self.runs > 0 and self.failures == 0

    @property
    def failure_bound(self) -> float:
        """The exact (Clopper-Pearson) 95% upper bound on the chance that such a run fails."""
        if self.failures >= self.runs:
            return 1.0
        return float(betaincinv(self.failures + 1, self.runs - self.failures, CONFIDENCE))


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    """Settings to train with. `risk` is the modelled chance of diverging within a burst's steps."""

    settings: Settings
    risk: float
    risk_upper_bound: float
    max_safe_learning_rate: float
    confirmation: Confirmation | None = None

    @property
    def learning_rate(self) -> float:
        return self.settings.learning_rate

    @property
    def batch_size(self) -> int:
        return self.settings.batch_size

    @property
    def init_scale(self) -> float:
        return self.settings.init_scale

    @property
    def clip(self) -> float | None:
        return self.settings.clip

    @property
    def confirmed(self) -> bool:
        return self.confirmation is not None and self.confirmation.passed


def recommend(
    boundary: Boundary,
    *,
    own: Settings,
    risk: float = DEFAULT_RISK,
    pinned: Mapping[str, float | None] | None = None,
    confirmations: Sequence[Confirmation] = (),
    drift: Drift | None = None,
) -> Recommendation | None:
    """The safe settings that learn best, or None if no safe settings learn.

    `pinned` fixes settings by name. Where they do as well, the user's `own` values are kept. Settings that
    passed a confirmation stand; after one that failed, every rate keeps further below its limit. So it does
    where the edge of longer runs was found to `drift` down.
    """
    pinned = dict(pinned or {})
    failed = [confirmation.settings for confirmation in confirmations if confirmation.failures]
    headroom = min(_headroom(boundary, failed, risk), drift.safe_share * DRIFT_HEADROOM if drift else 1.0)
    hopeless = len(failed) >= MAX_FAILED_CONFIRMATIONS
    candidates = [] if hopeless else _candidates(boundary, own, pinned, risk=risk, headroom=headroom, drift=drift)
    candidates = [c for c in candidates if not any(_no_safer(c, failure) for failure in failed)]
    passed = {c.settings: c for c in confirmations if c.passed and c.settings not in failed}
    standing = [
        settings
        for settings in passed
        if all(getattr(settings, name) == value for name, value in pinned.items())
        and _allowed(boundary, settings, risk, "learning_rate" in pinned)
    ]
    settings = standing[0] if standing else _best(boundary, candidates, own)
    if settings is None:
        return None
    verdict = boundary.check(settings, risk=risk)
    if verdict.risk is None or verdict.risk_upper_bound is None or verdict.max_safe_learning_rate is None:
        return None
    return Recommendation(
        settings=settings,
        risk=verdict.risk,
        risk_upper_bound=verdict.risk_upper_bound,
        max_safe_learning_rate=verdict.max_safe_learning_rate,
        confirmation=passed.get(settings),
    )


def _no_safer(settings: Settings, failure: Settings) -> bool:
    same_slice = replace(settings, learning_rate=failure.learning_rate) == failure
    return same_slice and settings.learning_rate >= failure.learning_rate


def _headroom(boundary: Boundary, failed: Sequence[Settings], risk: float) -> float:
    limits = boundary.max_safe_rates(failed, risk=risk) if failed else []
    shares = [STEP_BACK * s.learning_rate / limit for s, limit in zip(failed, limits, strict=True) if limit]
    return min([HEADROOM, *shares])


def _ceiling(boundary: Boundary, limit: float, headroom: float) -> float:
    """The highest rate to recommend. A range that is safe to its top, and too narrow, offers its bottom."""
    rates = boundary.space.learning_rate
    return max(limit * headroom, rates.low) if limit >= rates.high else limit * headroom


def _allowed(boundary: Boundary, settings: Settings, risk: float, rate_pinned: bool) -> bool:
    (limit,) = boundary.max_safe_rates([settings], risk=risk)
    if limit is None:
        return False
    ceiling = limit if rate_pinned else _ceiling(boundary, limit, HEADROOM)
    return settings.learning_rate <= ceiling * (1 + ROUNDING)


def _candidates(
    boundary: Boundary,
    own: Settings,
    pinned: Mapping[str, float | None],
    *,
    risk: float,
    headroom: float,
    drift: Drift | None,
) -> list[Settings]:
    space = boundary.space
    options: list[list[Any]] = []
    for name in SETTING_NAMES[1:]:
        axis, own_value = getattr(space, name), getattr(own, name)
        kept = [own_value] if axis.nearest(own_value) == own_value else []
        options.append([pinned[name]] if name in pinned else list(dict.fromkeys([*kept, *axis.grid(7)])))
    slices = [
        Settings(learning_rate=space.learning_rate.low, batch_size=batch_size, init_scale=init_scale, clip=clip)
        for batch_size, init_scale, clip in itertools.product(*options)
    ]
    candidates = []
    for settings, limit in zip(slices, boundary.max_safe_rates(slices, risk=risk), strict=True):
        if limit is None:
            continue
        if pinned_rate := pinned.get("learning_rate"):
            ceiling, rates = limit * (1 + ROUNDING), {pinned_rate}
        else:
            ceiling = _ceiling(boundary, limit, headroom)
            ladder = (round_down(ceiling * RATE_STEP**step) for step in range(RATE_CANDIDATES))
            rates = {own.learning_rate, space.learning_rate.low, *ladder}
        usable = (rate for rate in sorted(rates) if rate <= ceiling and space.learning_rate.contains(rate))
        borne = (rate for rate in usable if not (drift and drift.rules_out(rate, limit)))
        candidates += [replace(settings, learning_rate=rate) for rate in borne]
    return candidates


def _best(boundary: Boundary, candidates: Sequence[Settings], own: Settings) -> Settings | None:
    if boundary.progress is None or not candidates:
        return None
    mean, spread = boundary.progress.predict(candidates)
    score = np.where(mean >= LEARNED_GAIN, mean - CAUTION * spread, -np.inf)
    if not np.isfinite(score.max()):
        return None
    tied = np.flatnonzero(score >= score.max() - TIE * abs(score.max()))

    def preference(index: int) -> tuple[int, float]:
        changes = sum(getattr(candidates[index], name) != getattr(own, name) for name in SETTING_NAMES)
        return changes, -score[index]

    return candidates[min(map(int, tied), key=preference)]
