"""Loads a stability boundary as an MLflow model.

This file is copied into the model together with the `stability` package. It must import nothing of `sweeps`, so that
the model loads where only MLflow, pandas, NumPy and SciPy are installed.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException

from stability import Boundary, Settings
from stability.boundary import DEFAULT_RISK
from stability.longer_runs import with_longer_runs
from stability.recommendation import Confirmation
from stability.settings import SETTING_NAMES

NUMBERS = ("risk", "risk_upper_bound", "edge_learning_rate", "max_safe_learning_rate")
ANSWERS = ("safe", *NUMBERS, "too_slow", "reason")


class BoundaryModel:
    """Answers as `stability check` does. A setting that is left out is the workload's own; a null clip is off."""

    def __init__(self, boundary: Boundary, present: Settings, failed: Sequence[Confirmation]) -> None:
        self._boundary, self._present, self._failed = boundary, present, failed

    def predict(self, model_input: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        risk = (params or {}).get("risk", DEFAULT_RISK)
        if not 0 < risk < 1:
            raise MlflowException.invalid_parameter_value(
                f"risk: expected a chance between 0 and 1, such as 0.05, got {risk}."
            )
        verdicts = [self._boundary.check(self._settings(row), risk=risk) for row in model_input.to_dict("records")]
        verdicts = [with_longer_runs(verdict, self._failed) if verdict.safe else verdict for verdict in verdicts]
        # As objects, unknown numbers stay None, and are served as null and not as NaN, which is not JSON.
        # MLflow drops a misspelt column before it gets here, so the answer says which settings were judged.
        rows = [[*(getattr(verdict, name) for name in ANSWERS), str(verdict.settings)] for verdict in verdicts]
        answers = pd.DataFrame(rows, columns=[*ANSWERS, "settings"], index=model_input.index, dtype=object)
        known = {name: float for name in NUMBERS if answers[name].notna().all()}
        return answers.astype({"safe": bool, "too_slow": bool} | known)

    def _settings(self, row: Mapping[str, Any]) -> Settings:
        given: dict[str, Any] = {name: row[name] for name in SETTING_NAMES if not pd.isna(row.get(name))}
        given.setdefault("learning_rate", math.nan)
        for name, value in given.items():
            if not 0 < value < math.inf:
                raise MlflowException.invalid_parameter_value(f"{name}: expected a finite number above 0, got {value}.")
        if "batch_size" in given:
            given["batch_size"] = int(given["batch_size"])
        if "clip" in row:
            given.setdefault("clip", None)
        return replace(self._present, **given)


def _load_pyfunc(path: str) -> BoundaryModel:
    """The function that MLflow calls in a model's loader module."""
    stored = json.loads(Path(path).read_text(encoding="utf-8"))
    failed = [Confirmation.from_dict(one) for one in stored["failed"]]
    return BoundaryModel(Boundary.from_dict(stored["boundary"]), Settings(**stored["present"]), failed)
