"""What commands print: words for people, or one strict JSON object."""

import json
import math
import shutil
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, NoReturn

import typer

from stability import Recommendation
from stability.space import SETTING_NAMES
from sweeps.errors import IncurableError, SweepError
from sweeps.result import Result
from sweeps.summary import Section, summary

TITLE_WIDTH = 10
MAX_WIDTH = 110


def print_json(values: dict[str, Any]) -> None:
    typer.echo(json.dumps(_strict(values), allow_nan=False))


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_sections(sections: Iterable[Section]) -> None:
    width = min(shutil.get_terminal_size((MAX_WIDTH, 0)).columns, MAX_WIDTH) - TITLE_WIDTH
    for section in sections:
        if section.code:
            typer.echo(f"\n{section.text}\n")
            continue
        lines = textwrap.wrap(section.text, max(width, 30), break_long_words=False, break_on_hyphens=False)
        typer.echo(section.title.ljust(TITLE_WIDTH) + f"\n{' ' * TITLE_WIDTH}".join(lines))


def recommendation_json(result: Result, recommendation: Recommendation | None) -> dict[str, Any]:
    names = (*SETTING_NAMES, "risk", "risk_upper_bound", "max_safe_learning_rate")
    confirmation = recommendation.confirmation if recommendation else None
    return {name: getattr(recommendation, name, None) for name in names} | {
        "confirmed": confirmation is not None,
        "confirmed_runs": confirmation.runs if confirmation else 0,
        "confirmed_steps": confirmation.steps if confirmation else None,
        "clip_mode": result.profile.clip_mode,
        "steps": result.steps,
        "folder": str(result.folder),
    }


def finish_sweep(result: Result, *, as_json: bool, problems: Iterable[str] = ()) -> NoReturn:
    """Print a finished sweep, with any `problems` of this run, and exit with its status."""
    recommendation = result.recommend()
    if as_json:
        more = {
            "mlflow_run_id": result.mlflow_run_id,
            "edge_learning_rate": result.check().edge_learning_rate,
            "outcomes": result.outcomes,
            "findings": asdict(result.diagnosis)["findings"],
            "notes": [*result.notes, *problems],
        }
        print_json(recommendation_json(result, recommendation) | more)
    else:
        warnings = [Section("Warning", problem) for problem in problems]
        print_sections([*summary(result), *warnings, Section("Saved", str(result.folder))])
    raise typer.Exit(0 if recommendation or not result.boundary.diverged else 1)


def fail(error: SweepError, *, as_json: bool) -> NoReturn:
    incurable = isinstance(error, IncurableError)
    typer.echo(str(error) if incurable else f"Error: {error}", err=True)
    if as_json:
        found = {"curable": False, **asdict(error.diagnosis)} if isinstance(error, IncurableError) else {}
        print_json({"error": str(error), **found})
    sys.exit(error.exit_status)
