"""`report.html`, one page that needs no network, and the same pictures as PNG files."""

import base64
import dataclasses
import json
from collections import Counter
from typing import Any

import jinja2

from stability.settings import SETTING_NAMES
from sweeps.answer.answer import Answer
from sweeps.answer.summary import headline, summary
from sweeps.folder import Ledger, SweepFolder, write_whole
from sweeps.folder.paths import PICTURES
from sweeps.report import palette, pictures
from sweeps.report.curves import curve_panels
from sweeps.report.effects import effects_at
from sweeps.report.map_picture import map_picture
from sweeps.report.maps import NEAR, Maps, maps_of
from sweeps.report.zones import RISK_LEVELS
from sweeps.tasks import Phase

MAP, CURVES, EFFECTS, CALIBRATION, DIAGNOSIS = PICTURES
LISTED_ERRORS = 5
# The characters of a sweep's name that fit in a picture's title.
TITLE_NAME = 32

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sweeps.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["data_uri"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
_TEMPLATES.policies["json.dumps_function"] = lambda value, **_: json.dumps(
    value, default=_fields, allow_nan=False, separators=(",", ":")
)


def write_report(folder: SweepFolder) -> None:
    """Draw the pictures and `report.html` into the folder. Needs no MLflow store."""
    result = Answer.load(folder)
    recommendation, calibration = result.recommend(), result.boundary.calibration
    with Ledger(folder) as opened:
        records = opened.settled_records()
        panels = curve_panels(opened, records)
    bursts = [record for record in records if record.burst.phase is not Phase.CONFIRM]
    maps = maps_of(result, recommendation, records)
    held: dict[str, Any] = {s.name: s.values[at] for s, at in zip(maps.settings, maps.start, strict=True)}
    effects = effects_at(result.boundary, dataclasses.replace(result.present, **held))
    drawn = {
        MAP: _map(result, maps),
        CURVES: pictures.curves_picture(panels),
        EFFECTS: pictures.effects_picture(effects) if effects else None,
        CALIBRATION: pictures.calibration_picture(calibration) if calibration else None,
        DIAGNOSIS: pictures.diagnosis_picture(result.diagnosis, bursts, result.steps),
    }
    for name, picture in drawn.items():
        if picture:
            (folder.path / name).write_bytes(picture)
        else:
            (folder.path / name).unlink(missing_ok=True)
    page = _TEMPLATES.get_template("report.html").render(
        result=result,
        headline=headline(result, recommendation),
        sections=summary(result),
        recommendation=recommendation,
        maps=maps,
        effects=effects,
        calibration=calibration,
        errors=Counter(r.failure.message for r in records if r.failure).most_common(LISTED_ERRORS),
        pictures=drawn,
        palette=palette,
        setting_names=SETTING_NAMES,
        levels=RISK_LEVELS,
        plots={"maps": maps, "views": maps.views, "curves": panels, "near": NEAR, "shapes": palette.OUTCOME_SHAPES},
    )
    write_whole(folder.report, page)


def notebook_view(result: Answer) -> str:
    """The answer and the maps as HTML without scripts, which every notebook shows."""
    records = []
    if SweepFolder(result.folder).ledger.is_file():
        with Ledger(result.folder) as opened:
            records = opened.settled_records()
    recommendation = result.recommend()
    return _TEMPLATES.get_template("notebook.html").render(
        headline=headline(result, recommendation),
        sections=summary(result),
        picture=_map(result, maps_of(result, recommendation, records)),
    )


def _map(result: Answer, maps: Maps) -> bytes:
    name = " ".join(result.name.split())
    name = name if len(name) <= TITLE_NAME else f"{name[: TITLE_NAME - 3]}..."
    return map_picture(maps, f"{name}: where training diverges within {result.steps:,} steps")


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
