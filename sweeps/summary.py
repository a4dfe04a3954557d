"""A sweep's answer in plain words."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stability import Outcome, Recommendation, Verdict
from stability.boundary import DEFAULT_RISK, Edge
from stability.longer_runs import with_longer_runs
from stability.recommendation import Confirmation
from stability.space import SETTING_NAMES, round_down, show
from sweeps.paste import keras_lines
from sweeps.result import Result
from sweeps.values import read_named

LISTED_WEIGHTS = 4
PASTE_WHERE = "After you build and compile a fresh model:"
TITLE_WIDTH = 10
MIN_WIDTH, MAX_WIDTH = 40, 110
# In a user's name or message these would move the cursor or recolour the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    code: bool = False


def laid_out(sections: Iterable[Section], width: int = MAX_WIDTH) -> str:
    """Titles on the left and wrapped text beside them. Code stands alone and unindented, ready to paste."""
    lines = []
    for section in sections:
        text = CONTROL_CHARACTERS.sub("?", section.text)
        if section.code:
            lines += [f"{section.title.ljust(TITLE_WIDTH)}{PASTE_WHERE}", "", text, ""]
            continue
        room = max(min(width, MAX_WIDTH), MIN_WIDTH) - TITLE_WIDTH
        wrapped = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
        lines.append(f"{section.title} ".ljust(TITLE_WIDTH) + f"\n{' ' * TITLE_WIDTH}".join(wrapped))
    return "\n".join(lines)


def headline(result: Result, recommendation: Recommendation | None) -> str:
    """The verdict in one sentence."""
    boundary = result.boundary
    if recommendation:
        return f"Use {recommendation.settings}." + ("" if boundary.diverged else " No burst diverged.")
    if boundary.diverged == boundary.bursts:
        return "Every burst diverged, so nothing can be recommended."
    return "No settings that learn were shown to be safe, so nothing can be recommended."


def recommendation_values(result: Result, recommendation: Recommendation | None) -> dict[str, Any]:
    """The recommendation for programs. Without one, its values are None."""
    names = (*SETTING_NAMES, "risk", "risk_upper_bound", "max_safe_learning_rate")
    confirmation = recommendation.confirmation if recommendation else None
    return {name: getattr(recommendation, name, None) for name in names} | {
        "confirmed": confirmation is not None,
        "confirmed_runs": confirmation.runs if confirmation else 0,
        "confirmed_steps": confirmation.steps if confirmation else None,
        "clip_mode": result.profile.clip_mode,
        "steps": result.steps,
    }


def summary(result: Result) -> list[Section]:
    """Where the edge is, what to use, how sure we are, and the lines to paste."""
    sections = [
        Section("Swept", _swept(result)),
        Section("Edge", _edge(result)),
        *([Section("Drift", str(result.drift))] if result.drift else []),
        Section("Yours", describe_verdict(result.check())),
        *describe_recommendation(result, result.recommend()),
    ]
    return sections + [Section("Note", note) for note in _notes(result)]


def describe_verdict(verdict: Verdict) -> str:
    answer = (
        "Not safe" if not verdict.safe else "Safe, but too slow to learn within a burst" if verdict.too_slow else "Safe"
    )
    return f"{answer}: {verdict.settings}. {verdict.reason}"


def describe_recommendation(
    result: Result,
    recommendation: Recommendation | None,
    *,
    risk: float = DEFAULT_RISK,
    pinned: Mapping[str, float | str | None] | None = None,
) -> list[Section]:
    """What to use, how sure that is, and how to apply it; or why nothing can be recommended with these pins."""
    if recommendation is None:
        why = _why_not_pinned(result, read_named(pinned or {}), risk) or _why_nothing(result, bool(pinned))
        return [Section("Use", f"Nothing can be recommended. {why}")]
    sure = (
        f"The risk of diverging within {result.steps:,} steps is {recommendation.risk:.1%}, "
        f"and at most {recommendation.risk_upper_bound:.1%} with 95% confidence. "
    )
    if confirmation := recommendation.confirmation:
        sure += (
            f"All {confirmation.runs} runs of {confirmation.steps:,} steps on fresh seeds were stable, which alone "
            f"bounds their failure rate at {confirmation.failure_bound:.0%}. Nothing is promised past that many steps."
        )
    else:
        sure += "No longer run has confirmed these settings, and nothing is promised past that many steps."
    # The edge is quoted at the user's own settings, where the recommended rate may well be unsafe.
    if replace(result.reference, learning_rate=recommendation.learning_rate) != recommendation.settings:
        limit = show(round_down(recommendation.max_safe_learning_rate))
        sure = f"With this batch_size, init_scale and clip, rates up to {limit} are safe. {sure}"
    sections = [Section("Use", str(recommendation.settings)), Section("How sure", sure)]
    if not result.profile.own_loop:
        sections.append(Section("Paste", "\n".join(keras_lines(result, recommendation)), code=True))
    return sections


def _swept(result: Result) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in result.outcomes.items() if count)
    return (
        f"{sum(result.outcomes.values())} bursts of {result.steps:,} steps: {counts}. {result.failure_pattern}".strip()
    )


def _edge(result: Result) -> str:
    boundary, rates = result.boundary, result.boundary.space.learning_rate
    if not boundary.diverged:
        return f"No burst diverged, so no edge was found at learning rates {rates}. Higher rates were not tried."
    if boundary.diverged == boundary.bursts:
        return f"Every burst diverged, so no edge was found at learning rates {rates}."
    if rates.pinned:
        return f"The learning rate is pinned at {rates}, so there is no edge in it."
    at = result.reference
    if boundary.exclusion(at.batch_size):
        if (recommendation := result.recommend()) is None:
            return f"Batch size {at.batch_size} is ruled out, so it has no edge."
        at = replace(at, batch_size=recommendation.batch_size)
    verdict = boundary.check(at)
    where = f"At batch_size {at.batch_size}, init_scale {show(at.init_scale)} and clip {show(at.clip)}"
    limit = verdict.max_safe_learning_rate
    safe = f"Rates up to {show(round_down(limit))} are safe there." if limit else "No swept rate is safe there."
    if (edge := verdict.edge) is None:
        return f"{where}, no edge lies within learning rates {rates}. {safe}"
    return f"{where}, {describe_edge(edge)}. {safe}"


def describe_edge(edge: Edge) -> str:
    return f"half the runs diverge at rate {edge.rate:.3g} (90% interval {edge.low:.3g} to {edge.high:.3g})"


def _why_not_pinned(result: Result, pinned: Mapping[str, Any], risk: float) -> str | None:
    """The reason, where it lies in one pinned value."""
    boundary = result.boundary
    for name, value in pinned.items():
        if not (axis := getattr(boundary.space, name)).contains(value):
            return f"{name} {show(value)} is outside what was swept ({axis}). Sweep again with it in `space`."
    if "batch_size" in pinned and (exclusion := boundary.exclusion(pinned["batch_size"])):
        return f"Batch size {exclusion.batch_size} is ruled out: {exclusion.reason}."
    others = {name: value for name, value in pinned.items() if name != "learning_rate"}
    if "learning_rate" in pinned and (freed := result.recommend(risk=risk, **others)):
        verdict = boundary.check(replace(freed.settings, learning_rate=pinned["learning_rate"]), risk=risk)
        if not verdict.safe:
            fault = "is not safe"
        elif with_longer_runs(verdict, result.confirmations, result.drift) != verdict:
            fault = "is safe for a burst, but longer runs failed"
        else:
            fault = "is safe, but too slow to learn within a burst"
        return f"learning_rate {show(pinned['learning_rate'])} {fault}. Unpinned, it would be {freed.settings}."
    return None


def _why_nothing(result: Result, pinned: bool) -> str:
    boundary = result.boundary
    if boundary.diverged == boundary.bursts:
        return "Every burst diverged. Lower the range of rates, or look for another cause with `stability diagnose`."
    if not result.outcomes[Outcome.STABLE]:
        return f"No burst learned within {result.steps:,} steps. Raise `steps`, or widen the range of rates."
    if failed := [confirmation for confirmation in result.confirmations if confirmation.failures]:
        return f"{len(failed)} safe settings failed in runs of {failed[0].steps:,} steps. Sweep with more `steps`."
    if result.drift and result.drift.failures == result.drift.runs:
        return (
            f"Every run of {result.drift.steps:,} steps failed. Seek their edge further down with "
            f"`stability resume --drift-runs {2 * result.drift.runs}`, or sweep with more `steps`."
        )
    way_out = "Pin fewer settings, run more bursts" if pinned else "Run more bursts (`stability resume --bursts N`)"
    return f"No settings that learn are safe with 95% confidence. {way_out}, or raise --risk."


def failed_confirmations(confirmations: Iterable[Confirmation]) -> Iterator[str]:
    for failed in confirmations:
        if failed.failures:
            runs = f"{failed.failures} of {failed.runs} runs of {failed.steps:,} steps"
            yield f"{runs} failed at {failed.settings}, so those settings are not recommended."


def _notes(result: Result) -> Iterator[str]:
    for finding in result.diagnosis.findings:
        yield f"[{finding.code}] {finding.message} {finding.remedy}"
    for exclusion in result.boundary.exclusions:
        if exclusion.batch_size in result.boundary.space.batch_size.points:
            yield f"Batch size {exclusion.batch_size} is ruled out: {exclusion.reason}."
    yield from failed_confirmations(result.confirmations)
    if (scaled := result.profile.scaled) and result.boundary.space.init_scale.points != (1,):
        more = (
            f" and {len(scaled) - LISTED_WEIGHTS} more (boundary.json lists all)"
            if len(scaled) > LISTED_WEIGHTS
            else ""
        )
        yield f"init_scale multiplies {', '.join(weight.path for weight in scaled[:LISTED_WEIGHTS])}{more}."
    yield from result.notes
