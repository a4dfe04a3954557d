"""A sweep's answer in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass

from stability import Outcome, Recommendation, Verdict
from stability.boundary import Edge
from stability.space import round_down, show
from sweeps.result import Result
from sweeps.tasks import CLIP_ATTRIBUTES

LISTED_WEIGHTS = 4


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    code: bool = False


def summary(result: Result) -> list[Section]:
    """Where the edge is, what to use, how sure we are, and the lines to paste."""
    sections = [
        Section("Swept", _swept(result)),
        Section("Edge", _edge(result)),
        Section("Yours", describe_verdict(result.check())),
        *describe_recommendation(result, result.recommend()),
    ]
    return sections + [Section("Note", note) for note in _notes(result)]


def describe_verdict(verdict: Verdict) -> str:
    answer = (
        "Not safe" if not verdict.safe else "Safe, but too slow to learn within a burst" if verdict.too_slow else "Safe"
    )
    return f"{answer}: {verdict.settings}. {verdict.reason}"


def describe_recommendation(result: Result, recommendation: Recommendation | None) -> list[Section]:
    if recommendation is None:
        return [Section("Use", f"Nothing can be recommended. {_why_nothing(result)}")]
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
    sections = [Section("Use", str(recommendation.settings)), Section("How sure", sure)]
    if not result.profile.own_loop:
        sections.append(Section("Paste", "\n".join(keras_lines(result, recommendation)), code=True))
    return sections


def keras_lines(result: Result, recommendation: Recommendation) -> list[str]:
    """Lines that give a freshly built model the recommendation: plain Keras where that is enough."""
    settings, profile = recommendation.settings, result.profile
    fit = (
        f"model.fit(x, y, batch_size={settings.batch_size})"
        if profile.rows
        else f"model.fit(data)  # batched by {settings.batch_size}"
    )
    if profile.scheduled:
        return [
            "import stability, sweeps",
            f"settings = stability.{settings!r}",
            f"sweeps.apply(model, {str(result.folder)!r}, settings=settings)",
            fit,
        ]
    clipping = ", ".join(f"optimizer.{name}" for name in CLIP_ATTRIBUTES.values())
    lines = [
        'optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)'
        if profile.loss_scaled
        else "optimizer = model.optimizer",
        f"optimizer.learning_rate = {float(settings.learning_rate)!r}",
    ]
    if profile.clips_today:
        lines.append(f"{clipping.replace(', ', ' = ')} = None")
    if settings.clip is not None:
        lines.append(f"optimizer.{CLIP_ATTRIBUTES[profile.clip_mode]} = {settings.clip!r}")
    if settings.init_scale != 1:
        lines.append(f"for i in {[weight.index for weight in profile.scaled]}:  # the randomly drawn weights")
        lines.append(f"    model.weights[i].assign(model.weights[i] * {settings.init_scale!r})")
    return [*lines, fit]


def _swept(result: Result) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in result.outcomes.items() if count)
    return (
        f"{sum(result.outcomes.values())} bursts of {result.steps:,} steps: {counts}. {result.failure_pattern}".strip()
    )


def _edge(result: Result) -> str:
    boundary, rates = result.boundary, result.boundary.space.learning_rate
    if not boundary.diverged:
        return f"No burst diverged, so no edge was found at learning rates {rates}."
    if boundary.diverged == boundary.bursts:
        return f"Every burst diverged, so no edge was found at learning rates {rates}."
    if rates.pinned:
        return f"The learning rate is pinned at {rates}, so there is no edge in it."
    at = result.present
    at = boundary.space.nearest(at) if set(boundary.space.outside(at)) - {"learning_rate"} else at
    verdict = boundary.check(at)
    where = f"At batch_size {at.batch_size}, init_scale {show(at.init_scale)} and clip {show(at.clip)}"
    limit = verdict.max_safe_learning_rate
    safe = f"Rates up to {show(round_down(limit))} are safe." if limit else "No swept rate is safe there."
    if (edge := verdict.edge) is None:
        return f"{where}, no edge lies within learning rates {rates}. {safe}"
    return f"{where}, {describe_edge(edge)}. {safe}"


def describe_edge(edge: Edge) -> str:
    return f"half the runs diverge at rate {edge.rate:.3g} (90% interval {edge.low:.2g} to {edge.high:.2g})"


def _why_nothing(result: Result) -> str:
    boundary = result.boundary
    if boundary.diverged == boundary.bursts:
        return "Every burst diverged. Lower the range of rates, or look for another cause with `stability diagnose`."
    if not result.outcomes[Outcome.STABLE]:
        return f"No burst learned within {result.steps:,} steps. Raise `steps`, or widen the range of rates."
    if failed := [confirmation for confirmation in result.confirmations if confirmation.failures]:
        return f"{len(failed)} safe settings failed in runs of {failed[0].steps:,} steps. Sweep with more `steps`."
    return "No settings that learn are safe with 95% confidence. Pin fewer, run more bursts, or raise --risk."


def _notes(result: Result) -> Iterator[str]:
    for finding in result.diagnosis.findings:
        yield f"[{finding.code}] {finding.message} {finding.remedy}"
    for exclusion in result.boundary.exclusions:
        if exclusion.batch_size in result.boundary.space.batch_size.points:
            yield f"Batch size {exclusion.batch_size} is ruled out: {exclusion.reason}."
    for failed in result.confirmations:
        if failed.failures:
            runs = f"{failed.failures} of {failed.runs} runs of {failed.steps:,} steps"
            yield f"{runs} failed at {failed.settings}, so we stepped back."
    if (scaled := result.profile.scaled) and result.boundary.space.init_scale.points != (1,):
        more = (
            f" and {len(scaled) - LISTED_WEIGHTS} more (boundary.json lists all)"
            if len(scaled) > LISTED_WEIGHTS
            else ""
        )
        yield f"init_scale multiplies {', '.join(weight.path for weight in scaled[:LISTED_WEIGHTS])}{more}."
    yield from result.notes
