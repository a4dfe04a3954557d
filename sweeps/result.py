"""A finished sweep's answers, and their file `boundary.json`. Reading it needs only NumPy and SciPy."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stability import Boundary, Outcome, Recommendation, Settings, Verdict
from stability.boundary import DEFAULT_RISK
from stability.diagnosis import Diagnosis
from stability.drift import Drift
from stability.longer_runs import with_longer_runs
from stability.recommendation import Confirmation, recommend
from stability.space import SETTING_NAMES
from sweeps import folders, ledger
from sweeps.errors import InputError
from sweeps.tasks import Profile
from sweeps.values import read_named

FORMAT = 1
FILE_NAME = "boundary.json"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """What a sweep found. Settings go by name, as numbers or as typed: `check(learning_rate=0.1, clip="off")`."""

    folder: Path
    name: str
    steps: int
    profile: Profile
    boundary: Boundary
    outcomes: dict[Outcome, int]  # without confirmations
    confirmations: tuple[Confirmation, ...] = ()
    diagnosis: Diagnosis = Diagnosis()  # noqa: RUF009 - it is frozen
    failure_pattern: str = ""
    notes: tuple[str, ...] = ()
    drift: Drift | None = None  # measured only with `drift_runs`

    @property
    def mlflow_run_id(self) -> str | None:
        return folders.mlflow_link(self.folder).get("run_id")

    def recommend(self, *, risk: float = DEFAULT_RISK, **pinned: float | str | None) -> Recommendation | None:
        """The safe settings that learn best, with any given setting pinned. None if no safe settings learn."""
        given = read_named({"risk": risk, **pinned})
        if (question := frozenset(given.items())) not in self._answers:
            limit = given.pop("risk")
            self._answers[question] = recommend(
                self.boundary,
                own=self.profile.own,
                risk=limit,
                pinned=given,
                confirmations=self.confirmations,
                drift=self.drift,
            )
        return self._answers[question]

    @cached_property
    def _answers(self) -> dict[frozenset[tuple[str, Any]], Recommendation | None]:
        """The summary, the map and the report all ask for the same recommendation."""
        return {}

    def check(self, *, risk: float = DEFAULT_RISK, **settings: float | str | None) -> Verdict:
        """Whether settings are safe. One that is left out is the sweep's pinned value, else the workload's own."""
        given = read_named({"risk": risk, **settings})
        limit = given.pop("risk")
        verdict = self.boundary.check(replace(self.present, **given), risk=limit)
        return with_longer_runs(verdict, self.confirmations, self.drift)

    @property
    def present(self) -> Settings:
        """The user's own settings, with those that the config pinned."""
        axes = {name: getattr(self.boundary.space, name) for name in SETTING_NAMES}
        return replace(self.profile.own, **{name: axis.grid()[0] for name, axis in axes.items() if axis.pinned})

    @property
    def reference(self) -> Settings:
        """Where the edge is quoted: the present settings, with the nearest swept value for any that was not swept."""
        space, present = self.boundary.space, self.present
        nearest = space.nearest(present)
        return replace(present, **{name: getattr(nearest, name) for name in space.outside(present)})

    def __repr__(self) -> str:
        return f"<Result of {self.name!r} in {self.folder}>"

    def __str__(self) -> str:
        from sweeps.summary import laid_out, summary

        return laid_out(summary(self))

    def _repr_html_(self) -> str:
        """What a notebook shows: the answer and the maps."""
        from sweeps.reporting.report import notebook_view

        return notebook_view(self)

    def save(self) -> None:
        stored = {
            "format": FORMAT,
            "name": self.name,
            "steps": self.steps,
            "outcomes": self.outcomes,
            "notes": self.notes,
            "failure_pattern": self.failure_pattern,
            "profile": asdict(self.profile),
            "diagnosis": asdict(self.diagnosis),
            "confirmations": [asdict(confirmation) for confirmation in self.confirmations],
            "drift": asdict(self.drift) if self.drift else None,
            "boundary": self.boundary.to_dict(),
        }
        folders.write_whole(self.folder / FILE_NAME, json.dumps(stored, allow_nan=False, separators=(",", ":")))

    @classmethod
    def load(cls, folder: Path) -> "Result":
        path = folder / FILE_NAME
        if not path.is_file():
            if (folder / ledger.FILE_NAME).is_file():
                raise InputError(
                    f"The sweep in {folder} has no answer yet. See `stability status`, or `stability resume` it."
                )
            raise InputError(f"{folder} is not a sweep's folder: it has no {FILE_NAME}. Check the path.")
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            if stored["format"] <= FORMAT:
                return cls._from_dict(folder, stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise InputError(
                f"{path} is damaged ({type(error).__name__}: {error}). `stability resume` rebuilds it from the ledger."
            ) from error
        raise InputError(
            f"{path} has format {stored['format']}, and this version reads {FORMAT}. Upgrade stability-sweep."
        )

    @classmethod
    def _from_dict(cls, folder: Path, stored: dict[str, Any]) -> "Result":
        return cls(
            folder=folder,
            name=stored["name"],
            steps=stored["steps"],
            profile=Profile.from_dict(stored["profile"]),
            boundary=Boundary.from_dict(stored["boundary"]),
            outcomes={Outcome(name): count for name, count in stored["outcomes"].items()},
            confirmations=tuple(
                Confirmation(**c | {"settings": Settings(**c["settings"])}) for c in stored["confirmations"]
            ),
            diagnosis=Diagnosis.from_dict(stored["diagnosis"]),
            failure_pattern=stored["failure_pattern"],
            notes=tuple(stored["notes"]),
            drift=Drift.from_dict(stored["drift"]) if stored.get("drift") else None,
        )
