"""`incident.html`, which needs no network, and the incident's picture."""

import numpy as np

from sweeps.answer.incident import FAULTS, post_mortem
from sweeps.folder import write_whole
from sweeps.folder.incident import Incident, IncidentFolder
from sweeps.report.chart import Chart, Point, Shape, lines
from sweeps.report.curves import LARGEST, loss_scale
from sweeps.report.lead_up import HEADROOM, lead_up_picture
from sweeps.report.rendering import render


def write_incident_report(folder: IncidentFolder, incident: Incident) -> None:
    folder.picture.write_bytes(lead_up_picture(incident))
    ending = "was stopped" if incident.stopped else "went on"
    page = render(
        "incident.html",
        name=folder.path.name,
        incident=incident,
        title=f"Training broke at step {incident.failure_step:,}, and {ending}.",
        fault=FAULTS[incident.fault],
        sections=post_mortem(incident),
        charts=[_chart(incident, "loss", incident.losses), _chart(incident, "gradient norm", incident.norms)],
    )
    write_whole(folder.report, page)


def _chart(incident: Incident, name: str, series: tuple[float | None, ...]) -> Chart:
    marked = {"collapsed": incident.failure_step, "error": incident.state_step}
    steps = [*incident.steps, *(step for step in marked.values() if step is not None)]
    first, span = min(steps), max(steps) - min(steps) or 1
    known = np.array([value for value in series if value is not None])
    top = HEADROOM * float(np.median(np.abs(known))) if len(known) else 0.0
    top = min(top or LARGEST, LARGEST)
    scale, ticks = loss_scale(np.clip(known, -top, top))
    points: list[Point | None] = [
        None if value is None else ((step - first) / span, scale(min(max(value, -top), top)))
        for step, value in zip(incident.steps, series, strict=True)
    ]
    uprights = [
        Shape(
            kind="line" if colour == "collapsed" else "dashed",
            colour=colour,
            points=[((step - first) / span, y) for y in (0, 1)],
        )
        for colour, step in marked.items()
        if step is not None
    ]
    return Chart(
        title=f"the {name} up to the failure",
        across_name="step",
        up_name=name,
        across=[(at / span, f"{first + at:,}") for at in sorted({0, span // 2, span})],
        up=ticks if len(known) else [],
        shapes=[*lines("stable", points), *uprights],
        note="" if len(known) else "not measured",
    )
