"""Fill a page's template. Every value is escaped, so a user's text stays text."""

import base64
import dataclasses
import json
from typing import Any

import jinja2

from sweeps.report import palette


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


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


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(palette=palette, **values)
