"""`report.html`, one page that needs no network, and the same pictures as PNG files."""

import base64
import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from sweeps import folders, ledger
from sweeps.folders import PICTURES, REPORT
from sweeps.reporting import palette, pictures
from sweeps.reporting.atlas import NEAR, Atlas, atlas_of
from sweeps.reporting.curves import curve_panels
from sweeps.reporting.effects import effects_at
from sweeps.reporting.map_picture import map_picture
from sweeps.reporting.zones import RISK_LEVELS
from sweeps.result import Result
from sweeps.summary import headline, summary
from sweeps.tasks import Phase

MAP, CURVES, EFFECTS, CALIBRATION, DIAGNOSIS = PICTURES
LISTED_ERRORS = 5
# The characters of a sweep's name that fit in a picture's title.
TITLE_NAME = 32

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sweeps.reporting", "page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["data_uri"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
_TEMPLATES.policies["json.dumps_function"] = lambda value, **_: json.dumps(
    value, default=_fields, allow_nan=False, separators=(",", ":")
)


def write_report(folder: Path) -> None:
    """Draw the pictures and `report.html` into the folder. Needs no MLflow store."""
    result = Result.load(folder)
    recommendation, calibration = result.recommend(), result.boundary.calibration
    with ledger.Ledger(folder) as opened:
        records = opened.settled_records()
        panels = curve_panels(opened, records)
    bursts = [record for record in records if record.burst.phase is not Phase.CONFIRM]
    atlas = atlas_of(result, recommendation, records)
    held: dict[str, Any] = {s.name: s.values[at] for s, at in zip(atlas.settings, atlas.start, strict=True)}
    effects = effects_at(result.boundary, dataclasses.replace(result.present, **held))
    drawn = {
        MAP: _map(result, atlas),
        CURVES: pictures.curves_picture(panels),
        EFFECTS: pictures.effects_picture(effects) if effects else None,
        CALIBRATION: pictures.calibration_picture(calibration) if calibration else None,
        DIAGNOSIS: pictures.diagnosis_picture(result.diagnosis, bursts, result.steps),
    }
    for name, picture in drawn.items():
        if picture:
            (folder / name).write_bytes(picture)
        else:
            (folder / name).unlink(missing_ok=True)
    page = _TEMPLATES.get_template(REPORT).render(
        result=result,
        headline=headline(result, recommendation),
        sections=summary(result),
        recommendation=recommendation,
        atlas=atlas,
        effects=effects,
        calibration=calibration,
        errors=Counter(r.failure.message for r in records if r.failure).most_common(LISTED_ERRORS),
        pictures=drawn,
        palette=palette,
        levels=RISK_LEVELS,
        plots={"atlas": atlas, "views": atlas.views, "curves": panels, "near": NEAR, "shapes": palette.OUTCOME_SHAPES},
    )
    folders.write_whole(folder / REPORT, page)


def notebook_view(result: Result) -> str:
    """The answer and the maps as HTML without scripts, which every notebook shows."""
    records = []
    if (result.folder / ledger.FILE_NAME).is_file():
        with ledger.Ledger(result.folder) as opened:
            records = opened.settled_records()
    recommendation = result.recommend()
    return _TEMPLATES.get_template("notebook.html").render(
        headline=headline(result, recommendation),
        sections=summary(result),
        picture=_map(result, atlas_of(result, recommendation, records)),
    )


def _map(result: Result, atlas: Atlas) -> bytes:
    name = " ".join(result.name.split())
    name = name if len(name) <= TITLE_NAME else f"{name[: TITLE_NAME - 3]}..."
    return map_picture(atlas, f"{name}: where training diverges within {result.steps:,} steps")


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
