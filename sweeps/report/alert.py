"""What a reviewer must see before all else: that the user's own settings are not known to be safe."""

from dataclasses import dataclass

from sweeps.answer.answer import Answer
from sweeps.answer.summary import describe_assumptions


@dataclass(frozen=True, kw_only=True)
class Alert:
    status: str  # "not safe", or "not measured"
    title: str
    text: str


def alert_of(result: Answer) -> Alert | None:
    """None if the user's settings are safe, or if the workload states none."""
    if not result.knows_own_rate or (verdict := result.check()).safe:
        return None
    status = "not safe" if verdict.measured else "not measured"
    text = " ".join(filter(None, (f"{verdict.settings}.", verdict.reason, describe_assumptions(result))))
    return Alert(status=status, title=f"Your settings are {status}.", text=text)
