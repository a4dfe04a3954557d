"""A finished sweep's answers. They need only NumPy and SciPy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from stability import Boundary, Outcome, Recommendation, Settings, Verdict, longer_runs
from stability.advice import Adviser
from stability.boundary import DEFAULT_RISK
from stability.ceiling import Ceiling
from stability.comparison import Comparison
from stability.diagnosis import Diagnosis
from stability.drift import Drift
from stability.recommendation import Confirmation
from stability.remedies import Remedy, edge_gain, least_change
from stability.settings import LEARNING_RATE, OPTIMIZER, WARMUP
from stability.stored import Stored
from sweeps.folder import SweepFolder
from sweeps.project.changes import WorkloadChanges
from sweeps.tasks import Profile
from sweeps.values import read_named

NO_OWN_RATE = "The workload states no learning rate above 0, so there is none to judge. Give one with --learning-rate."


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Answer(Stored):
    """All that a sweep found, and the questions that it answers."""

    folder: Path
    name: str
    steps: int
    profile: Profile
    boundary: Boundary  # its ceilings always follow from the fields below
    outcomes: dict[Outcome, int]  # of the bursts; the errors include those of long runs
    confirmations: tuple[Confirmation, ...] = ()
    diagnosis: Diagnosis = Diagnosis()  # noqa: RUF009 - it is frozen
    failure_pattern: str = ""
    notes: tuple[str, ...] = ()
    drift: Drift | None = None  # measured only with `drift_runs`
    comparisons: tuple[Comparison, ...] = ()
    compared_runs: tuple[Confirmation, ...] = ()  # how the runs of those comparisons ended
    long_run_errors: int = 0
    short_bursts: int = 0  # those of the bursts that ended once they had learned or stalled
    # All that the sweep trained, with a short batch counted as whole. None where it was not recorded.
    steps_trained: int | None = None
    examples_trained: int | None = None
    # These two are not stored. They say what has become of the user's files since the sweep.
    outdated: str | None = None  # why the sweep no longer speaks of them
    edited: Mapping[str, float | None] = field(default_factory=dict)  # the settings that they now give other values

    def __post_init__(self) -> None:
        reasons = (self.fault, self.dead_end)
        everywhere = [Ceiling(reason=reason, share=0.0) for reason in reasons if reason]
        boundary = replace(
            self.boundary,
            ceilings=(*everywhere, *self._long_run_ceilings),
            caveat=self.profile.unread_rates,
            loss_may_rise=self.profile.loss_may_rise,
        )
        object.__setattr__(self, "boundary", boundary)

    @property
    def mlflow_run_id(self) -> str | None:
        return SweepFolder(self.folder).run_id

    @property
    def bursts(self) -> int:
        return sum(self.outcomes.values()) - self.long_run_errors

    @property
    def long_runs(self) -> tuple[Confirmation, ...]:
        return (*self.compared_runs, *self.confirmations)

    @property
    def fault(self) -> str | None:
        """Why nothing is safe, whatever the bursts showed: the code has changed, or no setting cures a fault."""
        if self.outdated:
            return self.outdated
        faults = (finding for finding in self.diagnosis.findings if not finding.curable)
        return next((f"No setting cures this fault: [{fault.code}] {fault.message}" for fault in faults), None)

    @cached_property
    def dead_end(self) -> str | None:
        """Why nothing is safe, if long runs failed wherever they were tried."""
        return longer_runs.no_way_out(self.boundary, self.long_runs)

    @cached_property
    def _long_run_ceilings(self) -> tuple[Ceiling, ...]:
        return longer_runs.ceilings(self.boundary, self.long_runs, self.drift)

    def recommend(self, *, risk: float = DEFAULT_RISK, **pinned: float | str | None) -> Recommendation | None:
        """The settings to train with, with any given setting pinned. None if no safe settings learn.

        They are the user's own if those are safe, unless others were shown to be better.
        """
        given = self.read({"risk": risk, **pinned})
        if (question := frozenset(given.items())) not in self._answers:
            found = None if self.dead_end else self.next_to_confirm(given.pop("risk"), given)
            self._answers[question] = found and replace(found, changed=self._changed(found.settings))
        return self._answers[question]

    def read(self, typed: Mapping[str, Any]) -> dict[str, Any]:
        """Settings by name, without any argument of the optimizer that was not swept and has the user's own value."""
        given, own = read_named(typed), self.profile.arguments or {}
        for name in given:
            self.profile.refuse_unknown(name)
        same = {OPTIMIZER + name: value for name, value in own.items() if name not in self.boundary.space.optimizer}
        return {name: value for name, value in given.items() if name not in same or same[name] != value}

    def next_to_confirm(self, risk: float, pinned: Mapping[str, float | None]) -> Recommendation | None:
        """The recommendation, even where all long runs so far have failed."""
        return None if self.fault else self.adviser(risk=risk, pinned=pinned).recommendation()

    def adviser(self, *, risk: float, pinned: Mapping[str, float | None], compared: bool = True) -> Adviser:
        return Adviser(
            boundary=replace(self.boundary, ceilings=self._long_run_ceilings).part_for(self.present.changed(pinned)),
            own=self.present,
            own_rate_known=self.knows_own_rate,
            risk=risk,
            pinned=pinned,
            confirmations=self.confirmations,
            comparison=self.comparison(pinned) if compared else None,
        )

    def remedies(self, *, risk: float = DEFAULT_RISK) -> list[Remedy]:
        """If the user's own settings are not safe, each way to make them so by one setting. The best comes first."""
        risk = read_named({"risk": risk})["risk"]
        names = self.remedy_names if self.needs_remedy(risk) else []
        found = [remedy for name in names if (remedy := self.remedy(name, risk))]
        return sorted(found, key=lambda one: (not one.confirmed, math.inf if one.loss is None else one.loss))

    def needs_remedy(self, risk: float) -> bool:
        """Whether the user's settings were measured and are not safe, for a reason that settings may cure."""
        verdict, space = self.check(risk=risk), self.boundary.space
        too_high = self.present.learning_rate > space.learning_rate.high and self.boundary.covers(self.present)
        curable = self.knows_own_rate and not (self.fault or self.dead_end)
        return curable and not verdict.safe and (verdict.measured or too_high)

    @property
    def remedy_names(self) -> list[str]:
        return list(dict.fromkeys([*self.boundary.space.names, WARMUP.name]))

    def remedy(self, name: str, risk: float) -> Remedy | None:
        if (name, risk) not in self._remedies:
            self._remedies[name, risk] = None
            if (settings := self._cured_by(name, risk)) is None:
                return None
            self._remedies[name, risk] = Remedy(
                setting=name,
                settings=settings,
                confirmation=next((one for one in self.confirmations if one.passed and one.settings == settings), None),
                loss=self._first_loss(settings),
                edge_gain=None if name == LEARNING_RATE.name else edge_gain(self.boundary, self.present, settings),
            )
        return self._remedies[name, risk]

    def _cured_by(self, name: str, risk: float) -> Settings | None:
        own = self.present
        if name != LEARNING_RATE.name:
            return least_change(self.boundary, own, name, long_runs=self.long_runs, risk=risk)
        others = {other: own.get(other) for other in self.boundary.space.slice_names}
        for pins in ({}, others):
            found = self.recommend(risk=risk, **pins)
            lower = found and found.settings.differences(own) == [name] and found.learning_rate < own.learning_rate
            if found and lower and self.check(risk=risk, learning_rate=found.learning_rate).safe:
                return found.settings
        return None

    def _first_loss(self, settings: Settings) -> float | None:
        """The best loss on the first seed, in the sweep's own comparison or in a run of these settings alone."""
        alike = (one.first_round for one in self.comparisons if one.pinned in ({}, settings.named()))
        return next((run.best for one in alike for run in one.of(settings) if run.losses), None)

    @cached_property
    def _remedies(self) -> dict[tuple[str, float], Remedy | None]:
        return {}

    def comparison(self, pinned: Mapping[str, float | None]) -> Comparison | None:
        """The comparison that was made with these pins, else the sweep's own."""
        return next((one for pins in (pinned, {}) for one in self.comparisons if one.pinned == pins), None)

    def _changed(self, settings: Settings) -> tuple[str, ...]:
        unstated = ["learning_rate"] if "learning_rate" in self.profile.assumed else []
        return tuple(dict.fromkeys([*unstated, *settings.differences(self.profile.own)]))

    @cached_property
    def _answers(self) -> dict[frozenset[tuple[str, Any]], Recommendation | None]:
        """The summary, the map and the report all ask for the same recommendation."""
        return {}

    def check(self, *, risk: float = DEFAULT_RISK, **settings: float | str | None) -> Verdict:
        """Whether settings are safe. One that is left out is the sweep's pinned value, else the workload's own."""
        given = self.read({"risk": risk, **settings})
        limit = given.pop("risk")
        verdict = self.boundary.check(self.present.changed(given), risk=limit)
        if self.outdated:
            unknown: dict[str, Any] = dict.fromkeys(("risk", "risk_upper_bound", "max_safe_learning_rate", "edge"))
            return replace(verdict, safe=False, reason=self.outdated, measured=False, too_slow=False, **unknown)
        if "learning_rate" not in given and not self.knows_own_rate:
            ruled_out = (
                not self.boundary.part_for(verdict.settings).covers(verdict.settings) or self.fault or self.dead_end
            )
            reason = f"{NO_OWN_RATE} {verdict.reason}" if ruled_out else NO_OWN_RATE
            return replace(verdict, safe=False, reason=reason, risk=None, risk_upper_bound=None, measured=False)
        return verdict

    @property
    def knows_own_rate(self) -> bool:
        return "learning_rate" not in self.profile.unstated(self.boundary.space)

    @property
    def present(self) -> Settings:
        """The user's own settings, with those that the config pinned, unless they were edited since."""
        return self.profile.within(self.boundary.space).changed(self.edited)

    @property
    def reference(self) -> Settings:
        """Where the edge is quoted: the present settings, with the nearest swept value for any that was not swept."""
        space, present = self.boundary.space, self.present
        nearest = space.nearest(present)
        return present.changed({name: nearest.get(name) for name in space.outside(present)})

    def as_of_now(self, changes: WorkloadChanges) -> Self:
        """The answer about the user's files as they are, and not as they were swept."""
        if changes.files:
            why = f"{', '.join(changes.files)} changed after the sweep, which so says nothing of today's code."
            return replace(self, outdated=f"{why} Sweep again, or ask about the old code with --ignore-changes.")
        if not (edited := self.read({name: "off" if v is None else v for name, v in changes.settings.items()})):
            return self
        assumed = tuple(name for name in self.profile.assumed if name not in edited)
        own, peak = self.profile.own.changed(edited), self.profile.own_peak
        profile = replace(self.profile, own=own, assumed=assumed, unscaled_peak=peak)
        return replace(self, profile=profile, edited=edited)


AnyAnswer = TypeVar("AnyAnswer", bound=Answer)
