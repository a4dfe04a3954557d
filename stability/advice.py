"""Which settings to train with: the user's own if they are safe, else the least change that is safe and learns.

Bursts only draw up a shortlist, since the best training loss after a few steps favours large batches and overfitting.
A rival takes over only when a comparison shows it to be better.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from stability.boundary import DEFAULT_RISK, Boundary
from stability.ceiling import same_slice
from stability.comparison import Comparison
from stability.recommendation import (
    DRIFT_HEADROOM,
    MAX_FAILED_CONFIRMATIONS,
    Confirmation,
    Recommendation,
    burst_scores,
    ladder,
    rate_ceiling,
    slices_to_try,
)
from stability.settings import Settings, round_down
from stability.space import ROUNDING

# Settings learn well enough to be preferred for changing little if a burst gains this share of what the best one does.
GOOD_SHARE = 0.5
# Rates on a shortlist lie about this factor apart, and there are at most this many in one slice.
RATE_FACTOR, MAX_RATES = 3.0, 3
# This many rivals get the further seeds that can show them to be better.
FINALISTS = 2
# Where no loss shows how well settings learn, a lowered rate is this share of the highest that could be recommended.
# A GAN trains badly well before it shows a sign of divergence.
BLIND_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Adviser:
    """Answers one question: what to train with, at this `risk`, with the settings in `pinned` fixed."""

    boundary: Boundary
    own: Settings
    own_rate_known: bool = True
    risk: float = DEFAULT_RISK
    pinned: Mapping[str, float | None] = field(default_factory=dict)
    confirmations: Sequence[Confirmation] = ()
    comparison: Comparison | None = None

    def recommendation(self) -> Recommendation | None:
        """None if no safe settings learn."""
        if (settings := self.choice) is None:
            return None
        return Recommendation.of(self.boundary.check(settings, risk=self.risk), self._passed.get(settings))

    @cached_property
    def choice(self) -> Settings | None:
        holder = self._holder
        if holder is None or (comparison := self.comparison) is None:
            return holder
        rivals = [settings for settings in self._compared if settings != holder]
        while winners := [rival for rival in rivals if comparison.shows_better(rival, holder)]:
            leads = {rival: comparison.advantage(rival, holder) or 0.0 for rival in winners}
            holder = min(winners, key=lambda rival: (self._distance(rival), -leads[rival]))
            rivals.remove(holder)
        return holder

    def shortlist(self, *, other_slices: bool, other_batch_sizes: bool) -> list[Settings]:
        """The settings worth comparing, first those that would be chosen without a comparison."""
        if (holder := self._holder) is None:
            return []
        rivals = [replace(holder, learning_rate=rate) for rate in self._rates_around(holder)]
        others = [one for one in self._scores if other_batch_sizes or one.batch_size == holder.batch_size]
        if other_slices and others:
            rivals.append(max(others, key=self._scores.__getitem__))
        return list(dict.fromkeys([holder, *self._usable(rivals)]))

    def finalists(self) -> list[Settings]:
        """The holder and the rivals that led it on the first seed; none if no rival did."""
        if (holder := self._holder) is None or (comparison := self.comparison) is None:
            return []
        first = comparison.first_round
        leading = sorted((one for one in self._compared if first.advantage(one, holder)), key=first.outlook)
        # Of the rivals that change least, the best always gets its chance.
        ranked = dict.fromkeys([*sorted(leading, key=self._distance)[:1], *leading])
        return [holder, *itertools.islice(ranked, FINALISTS)] if leading else []

    @cached_property
    def _baseline(self) -> Settings:
        return self.own.changed(self.pinned)

    @cached_property
    def _passed(self) -> dict[Settings, Confirmation]:
        return {confirmation.settings: confirmation for confirmation in self.confirmations if confirmation.passed}

    @cached_property
    def _holder(self) -> Settings | None:
        """The settings that stand until others are shown to be better."""
        if self.boundary.progress is None and not self.boundary.loss_may_rise:
            return None
        if self._keeps_baseline:
            return self._baseline
        if self._compared and (comparison := self.comparison):
            first, least = comparison.first_round, min(map(self._distance, self._compared))
            nearest = sorted((one for one in self._compared if self._distance(one) == least), key=first.outlook)
            as_good = [one for one in nearest if not first.advantage(nearest[0], one)]
            return min(as_good, key=self._rate_change) if self.own_rate_known else nearest[0]
        if standing := self._usable(self._passed):
            return min(standing, key=self._distance)
        if sum(confirmation.failed for confirmation in self.confirmations) >= MAX_FAILED_CONFIRMATIONS:
            return None
        best = max(self._scores.values(), default=0.0)
        good = (one for one, score in self._scores.items() if score >= best - (1 - GOOD_SHARE) * abs(best))
        return min(good, key=lambda one: (self._distance(one), -self._scores[one]), default=None)

    @cached_property
    def _keeps_baseline(self) -> bool:
        verdict = self.boundary.check(self._baseline, risk=self.risk)
        if not verdict.safe:
            return False
        if self.own_rate_known and self._baseline.learning_rate == self.own.learning_rate:
            return True
        return "learning_rate" in self.pinned and not verdict.too_slow

    @cached_property
    def _compared(self) -> list[Settings]:
        return self._usable(self.comparison.settings) if self.comparison else []

    @cached_property
    def _scores(self) -> dict[Settings, float]:
        """What bursts are expected to gain, for the safe settings that learn."""
        slices, candidates = slices_to_try(self.boundary.space, self.own, self.pinned), []
        for settings, top in zip(slices, self._highest_rates(slices), strict=True):
            rates = [self._baseline.learning_rate, *self._rates_under(top)]
            usable = (rate for rate in rates if rate <= top and self.boundary.space.learning_rate.contains(rate))
            candidates += [replace(settings, learning_rate=rate) for rate in usable]
        scores = burst_scores(self.boundary, candidates)
        return {one: float(score) for one, score in zip(candidates, scores, strict=True) if math.isfinite(score)}

    def _rates_under(self, top: float) -> list[float]:
        lowest = self.boundary.space.learning_rate.low
        if "learning_rate" in self.pinned or not top:
            return []
        return [max(round_down(BLIND_SHARE * top), lowest)] if self.boundary.loss_may_rise else [*ladder(top), lowest]

    def _highest_rates(self, slices: Sequence[Settings]) -> list[float]:
        """The highest rate to recommend in each slice; 0 where there is none."""
        limits = [limit or 0.0 for limit in self.boundary.max_safe_rates(slices, risk=self.risk)]
        if "learning_rate" in self.pinned:
            return [limit * (1 + ROUNDING) for limit in limits]
        of_bursts = self.boundary.of_bursts.max_safe_rates(slices, risk=self.risk) if self.boundary.ceilings else limits
        return [
            min(rate_ceiling(self.boundary, burst), limit * DRIFT_HEADROOM if limit < burst else math.inf)
            if burst
            else 0.0
            for limit, burst in zip(limits, of_bursts, strict=True)
        ]

    def _usable(self, candidates: Iterable[Settings]) -> list[Settings]:
        """Those that fit the pins and are safe, with headroom unless they passed their long runs."""
        fitting = [one for one in candidates if one.changed(self.pinned) == one]
        return [
            one
            for one, top in zip(fitting, self._highest_rates(fitting) if fitting else [], strict=True)
            if (one.learning_rate <= top or one in self._passed) and self.boundary.check(one, risk=self.risk).safe
        ]

    def _distance(self, settings: Settings) -> tuple[int, bool]:
        """How much settings change. The rate is the smallest change, as every optimizer takes another."""
        changed = set(settings.differences(self._baseline))
        return len(changed - {"learning_rate"}), "learning_rate" in changed and self.own_rate_known

    def _rate_change(self, settings: Settings) -> float:
        return abs(math.log(settings.learning_rate / self._baseline.learning_rate))

    def _rates_around(self, holder: Settings) -> list[float]:
        """Rates from the one whose bursts learn best down to the holder's, and below it if those are few."""
        alike = [one for one in self._scores if same_slice(one, holder)]
        if "learning_rate" in self.pinned or not alike:
            return []
        rate, top = holder.learning_rate, max(alike, key=self._scores.__getitem__).learning_rate
        count = min(round(math.log(max(top / rate, 1), RATE_FACTOR)), MAX_RATES)
        higher = [rate * (top / rate) ** (step / count) for step in range(1, count + 1)]
        lower = [rate / RATE_FACTOR**step for step in range(1, MAX_RATES - count)]
        return [round_down(value) for value in (*higher, *lower)]
