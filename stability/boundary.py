"""The fitted stability boundary, and the answer to "are these settings safe?"."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from stability import short_bursts, weak_spots
from stability.calibration import Calibration
from stability.ceiling import Ceiling, Ceilings
from stability.edge import FLOOR, WEAK_SPOT, Basis, Posterior, link
from stability.evidence import Evidence
from stability.evidence_limits import FailuresNearby, Holes, Survivors
from stability.exclusion import Exclusion, RuledOutSizes, failing_batch_sizes
from stability.fitted_risk import CONFIDENCE, NO_SURVIVOR, FittedRisk, mean_risks
from stability.inference import EdgeFitter
from stability.limit import Cap, Limit, Region, objection
from stability.loss_model import LossModel
from stability.observation import Observation, finite
from stability.outcome import Outcome
from stability.settings import WARMUP, Settings
from stability.space import ROUNDING, Floats, Space
from stability.stored import Stored
from stability.swept_range import SweptRange

DEFAULT_RISK = 0.05
# The share of the posterior that the edge's band holds.
BAND = 0.9
# Cross-validation on fewer bursts than this would report noise.
MIN_CALIBRATION_BURSTS = 20
# In natural logs of the rate, how far a real edge strays from its linear trend.
TREND_WIDTH = 0.7


@dataclass(frozen=True, kw_only=True)
class Edge:
    """The rate at which half the bursts diverge, with its 90% interval."""

    rate: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Whether settings are safe. A number is None where the sweep cannot know it."""

    settings: Settings
    safe: bool
    reason: str
    risk: float | None = None
    risk_upper_bound: float | None = None
    edge: Edge | None = None
    max_safe_learning_rate: float | None = None
    too_slow: bool = False
    measured: bool = True  # False outside what was swept, which is neither safe nor known to be unsafe

    @property
    def edge_learning_rate(self) -> float | None:
        return self.edge.rate if self.edge else None


@dataclass(frozen=True, kw_only=True, eq=False)
class Boundary(Stored):
    """The chance that a burst diverges, anywhere in a swept space."""

    posterior: Posterior
    bursts: int
    diverged: int
    highest_survivor: float | None  # nothing above this rate is safe, whatever the fit says
    progress: LossModel | None = None
    calibration: Calibration | None = None
    exclusions: tuple[Exclusion, ...] = ()
    measured: Space | None = None  # where bursts ran, in the first MLflow models, which have no `evidence`
    evidence: Evidence | None = None
    ceilings: tuple[Ceiling, ...] = ()
    caveat: str = ""  # what every "safe" must add
    loss_may_rise: bool = False  # as a GAN's may, so that nothing is known of how well any settings learn
    warmed: "Boundary | None" = None  # of one slice with a warm-up, where the space itself has none

    @classmethod
    def fit(
        cls,
        space: Space,
        observations: Sequence[Observation],
        *,
        exclusions: Sequence[Exclusion] = (),
        seed: int = 0,
    ) -> "Boundary":
        """Fit to observations, leaving out errors and the batch sizes that fail at every rate."""
        excluded = {e.batch_size: e for e in (*failing_batch_sizes(observations), *exclusions)}
        measured = [o for o in observations if o.outcome is not Outcome.ERROR]
        if not measured:
            raise ValueError("A boundary needs at least one burst that did not end in an error.")
        used = [o for o in measured if o.settings.batch_size not in excluded] or measured
        fitter = EdgeFitter(space, seed=seed)
        posterior = fitter.fit(used)
        if short_bursts.mislead(fitter, posterior, used):
            posterior = fitter.fit(used := short_bursts.full_ones(used))
            observations = short_bursts.full_ones(observations)
        diverged = np.array([o.outcome.diverged for o in used], dtype=float)
        as_full = short_bursts.as_risky(fitter, used)
        risks = mean_risks(posterior, [o.settings for o in as_full])
        both_sides, calibration = 0 < diverged.sum() < len(used), None
        if len(used) >= MIN_CALIBRATION_BURSTS and both_sides:
            calibration = Calibration.of(fitter.held_out_risks(used), diverged)
        survived = (o.settings.learning_rate for o in as_full if not o.outcome.diverged)
        return cls(
            posterior=posterior,
            bursts=len(used),
            diverged=int(diverged.sum()),
            highest_survivor=max(survived, default=None),
            progress=LossModel.fit(
                space, *short_bursts.as_far(used, risks), posterior.weights.mean(axis=0) if both_sides else None
            ),
            calibration=calibration,
            exclusions=tuple(excluded[size] for size in sorted(excluded)),
            evidence=_evidence(
                posterior,
                short_bursts.as_risky(fitter, [o for o in observations if o.settings.batch_size not in excluded]),
            ),
        )

    def limits(self, risk: float) -> list[Limit]:
        """Everything that can make settings unsafe. `check`, the advice, the maps and the MLflow model read this."""
        evidence = self.evidence
        return [
            *self._scope_limits,
            FittedRisk(self.posterior, risk, self.highest_survivor or 0.0),
            *([Survivors(evidence), FailuresNearby(evidence), Holes(evidence)] if evidence else []),
            Ceilings(self.ceilings),
        ]

    @property
    def _scope_limits(self) -> list[Limit]:
        """The limits outside which the fit says nothing."""
        return [self._swept, RuledOutSizes(self.exclusions, self.space.batch_size.points)]

    @property
    def _swept(self) -> SweptRange:
        return SweptRange(self.measured or self.space)

    @property
    def of_bursts(self) -> "Boundary":
        """What the bursts alone allow."""
        return replace(self, ceilings=())

    @property
    def space(self) -> Space:
        return self.posterior.space

    @property
    def has_edge(self) -> bool:
        """Whether the sweep saw both sides of an edge."""
        return 0 < self.diverged < self.bursts and not self.space.learning_rate.pinned

    def part_for(self, settings: Settings) -> "Boundary":
        """The boundary that answers for these settings: this one, or the one that was fitted with a warm-up."""
        if self.warmed and not self.space.axis(WARMUP.name).contains(settings.warmup_steps):
            return replace(self.warmed, ceilings=self.ceilings, caveat=self.caveat, loss_may_rise=self.loss_may_rise)
        return self

    def exclusion(self, batch_size: int) -> Exclusion | None:
        return RuledOutSizes(self.exclusions, self.space.batch_size.points).of(batch_size)

    def covers(self, settings: Settings) -> bool:
        """Whether the slice of `settings` was swept, and its batch size is not ruled out."""
        return self._beyond_fit(settings) is None

    def _beyond_fit(self, settings: Settings) -> Cap | None:
        (caps,) = _caps(self._scope_limits, [Region.at(settings)])
        return next((cap for cap in caps if cap.risk is not None), None)

    def risk(self, settings: Sequence[Settings]) -> Floats:
        """The posterior mean chance that each settings diverge within a burst; NaN where that is unknown."""
        risks = mean_risks(self.posterior, settings)
        for index, one in enumerate(settings):
            if (part := self.part_for(one)) is not self:
                risks[index] = part.risk([one])[0]
            elif self._swept.why_outside(one):
                risks[index] = np.nan
            elif cap := self._beyond_fit(one):
                risks[index] = cap.risk
        return risks

    def edge(self, settings: Settings) -> Edge | None:
        """The edge in the slice of `settings`. None unless the sweep found one inside its range of rates."""
        if (part := self.part_for(settings)) is not self:
            return part.edge(settings)
        if not self.has_edge or not self.covers(settings):
            return None
        rates = self.space.learning_rate
        low, high = math.log(rates.low), math.log(rates.high)
        for _ in range(3):
            grid = np.linspace(low, high, 17)
            risks = self.posterior.risks([replace(settings, learning_rate=math.exp(x)) for x in grid]).mean(axis=0)
            crossing = int(np.searchsorted(risks, 0.5))
            if crossing in (0, len(grid)):
                return None
            low, high = grid[crossing - 1], grid[crossing]
        draws = np.exp(self.posterior.log_rates_at(0.5, [settings])[:, 0])
        band = np.quantile(draws, [(1 - BAND) / 2, (1 + BAND) / 2])
        return Edge(rate=math.exp(np.interp(0.5, risks, grid)), low=float(band[0]), high=float(band[1]))

    def max_safe_rates(self, slices: Sequence[Settings], *, risk: float = DEFAULT_RISK) -> list[float | None]:
        """The highest safe rate in the slice of each settings; None where no swept rate is safe."""
        return self.max_safe_throughout([Region.at(settings) for settings in slices], risk=risk)

    def max_safe_throughout(self, regions: Sequence[Region], *, risk: float = DEFAULT_RISK) -> list[float | None]:
        """For each region, a rate up to which all of its slices are safe; None where there is no swept one."""
        found = [self._highest(caps) for caps in _caps(self.limits(risk), regions)]
        for index, region in enumerate(regions):
            if (part := self.part_for(region.low)) is not self:
                (found[index],) = part.max_safe_throughout([region], risk=risk)
        return found

    def _highest(self, caps: Sequence[Cap]) -> float | None:
        rate = min(cap.rate for cap in caps)
        return rate if rate >= self.space.learning_rate.low * (1 - ROUNDING) else None

    def check(self, settings: Settings, *, risk: float = DEFAULT_RISK) -> Verdict:
        """Safe means inside the swept ranges, and under every limit."""
        if (part := self.part_for(settings)) is not self:
            return part.check(settings, risk=risk)
        (caps,) = _caps(self.limits(risk), [Region.at(settings)])
        highest, against = self._highest(caps), objection(caps, settings.learning_rate)
        verdict = Verdict(
            settings=settings, safe=False, reason=against, edge=self.edge(settings), max_safe_learning_rate=highest
        )
        if outside := self._swept.why_outside(settings):
            return replace(verdict, reason=outside, measured=False)
        if cap := self._beyond_fit(settings):
            return replace(verdict, reason=cap.reason, risk=finite(cap.risk))

        draws = self.posterior.risks([settings])[:, 0]
        mean = float(draws.mean())
        bound = max(float(np.quantile(draws, CONFIDENCE, method="higher")), mean)
        safe = highest is not None and not any(cap.forbids(settings.learning_rate) for cap in caps)
        if not safe and bound <= risk:
            # The fit's low risk is contradicted, so it is not quoted.
            return replace(verdict, reason=against or NO_SURVIVOR)
        chance = f"{mean:.1%}" if mean > risk else describe_risk(mean, bound)
        reason = f"The risk is {chance}; the limit is {risk * 100:g}%."
        learns = self.progress and self.progress.likely_gains([settings])[0] >= self.progress.learned_gain
        return replace(
            verdict,
            safe=safe,
            reason=f"{reason} {self.caveat if safe else against}".strip(),
            risk=mean,
            risk_upper_bound=bound,
            too_slow=bool(mean < 0.5 and not (learns or self.loss_may_rise)),
        )

    def rate_free_failures(self) -> str | None:
        """Where bursts seem to fail whatever the rate, which contradicts a single edge; None if nowhere."""
        shapes = self.posterior.shapes
        if not self.has_edge:
            return None
        if np.quantile(np.exp(shapes[:, FLOOR]), CONFIDENCE) > DEFAULT_RISK:
            return "with any settings"
        if np.mean(shapes[:, WEAK_SPOT].any(axis=1)) > 0.5:
            return f"with {weak_spots.likeliest(shapes[:, WEAK_SPOT], self.space)}"
        return None

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values from which `from_dict` gives the same answers, bit for bit."""
        own = {name: getattr(self, name) for name in ("evidence", "progress", "warmed")}
        stored = asdict(replace(self, evidence=None, progress=None, warmed=None))
        fit: dict[str, Any] = stored.pop("posterior")
        fit |= {name: fit[name].tolist() for name in ("weights", "shapes")}
        return fit | stored | {name: part and part.to_dict() for name, part in own.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        rest = dict(stored)
        space = Space.from_dict(rest.pop("space"))
        weights, shapes = (np.array(rest.pop(name), dtype=float) for name in ("weights", "shapes"))
        columns = Basis(space)([space.at([0.5] * len(space.names))]).shape[1]
        if weights.shape != (len(shapes), columns) or shapes.shape[1:] != (WEAK_SPOT.stop + space.extras,):
            raise ValueError("The stored posterior does not fit the stored space.")
        if not (np.isfinite(weights).all() and np.isfinite(shapes).all()):
            raise ValueError("The stored posterior holds numbers that are not finite.")
        rest["evidence"] = rest.get("evidence") and Evidence.from_dict(space, rest["evidence"])
        rest["progress"] = rest["progress"] and LossModel.from_dict(space, rest["progress"])
        warmed = rest.pop("warmed", None)
        boundary = super().from_dict(rest | {"posterior": Posterior(space=space, weights=weights, shapes=shapes)})
        return replace(boundary, warmed=cls.from_dict(warmed)) if warmed else boundary


def _caps(limits: Sequence[Limit], regions: Sequence[Region]) -> list[tuple[Cap, ...]]:
    """For each region, the cap of every limit."""
    allowed, found = np.full(len(regions), np.inf), []
    for limit in limits if regions else ():
        found.append(limit.caps(regions, allowed))
        allowed = np.minimum(allowed, [cap.rate for cap in found[-1]])
    return list(zip(*found, strict=True))


def _evidence(posterior: Posterior, observations: Sequence[Observation]) -> Evidence | None:
    if not observations:
        return None
    settings, basis = [o.settings for o in observations], Basis(posterior.space)
    trend = basis(settings)[:, : basis.trends] @ posterior.weights[:, : basis.trends].mean(axis=0)
    stiff = link((np.log([one.learning_rate for one in settings]) - trend) / TREND_WIDTH)
    return Evidence.of(posterior.space, observations, mean_risks(posterior, settings), stiff)


def describe_risk(mean: float, bound: float) -> str:
    """A risk and its upper bound, which is not said twice if both round alike."""
    at_most = f"at most {bound:.1%} with 95% confidence"
    return at_most if f"{mean:.1%}" == f"{bound:.1%}" else f"{mean:.1%}, and {at_most}"
