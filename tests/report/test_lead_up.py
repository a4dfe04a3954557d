from stability import Outcome
from stability.diagnosis import Code, Finding
from sweeps.folder.incident import Fault, Incident
from sweeps.report import lead_up


def test_a_blow_up_has_readable_ticks_and_does_not_flatten_what_led_to_it(monkeypatch):
    def drawn(figure):
        figure.draw_without_rendering()
        return figure.axes

    monkeypatch.setattr(lead_up, "png", drawn)
    finding = Finding(code=Code.RATE_TOO_HIGH, message="", evidence="", remedy="", curable=True)
    steps = {"failure_step": 5, "noticed_step": 5, "state_step": 0, "epoch": 0, "steps": tuple(range(5))}
    curves = {"losses": (1, 1, 1, 50, 1e30), "norms": (None,) * 5}
    incident = Incident(outcome=Outcome.NON_FINITE, fault=Fault.SETTINGS, findings=(finding,), **steps, **curves)
    loss, norm = lead_up.lead_up_picture(incident)
    assert {"1", "10", "100"} <= {label.get_text() for label in loss.get_yticklabels()}
    assert loss.get_ylim()[1] < 1e5 and norm.texts[0].get_text() == "not measured"
