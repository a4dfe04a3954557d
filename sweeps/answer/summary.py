"""A sweep's answer in plain words."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stability import Outcome, Recommendation, Verdict
from stability.boundary import DEFAULT_RISK, Edge, describe_risk
from stability.diagnosis import counted
from stability.longer_runs import failed_though_safe
from stability.recommendation import Confirmation
from stability.settings import SETTING_NAMES, WARMUP, Arguments, round_down, show
from sweeps.answer.answer import NO_OWN_RATE, Answer
from sweeps.answer.choice import comparison_values, describe_choice
from sweeps.answer.paste import keras_lines, paste_lead, schedule_note
from sweeps.answer.remedies import describe_remedies, remedy_values
from sweeps.answer.sections import CONTROL_CHARACTERS as CONTROL_CHARACTERS
from sweeps.answer.sections import MAX_WIDTH as MAX_WIDTH
from sweeps.answer.sections import TITLE_WIDTH as TITLE_WIDTH
from sweeps.answer.sections import Section as Section
from sweeps.answer.sections import laid_out as laid_out

LISTED_WEIGHTS = 4
QUICK_LEAD = "This quick sweep"


def headline(result: Answer, recommendation: Recommendation | None) -> str:
    """The verdict in one sentence."""
    boundary = result.boundary
    if recommendation:
        verb = "Use" if recommendation.changed else "Keep your settings:"
        return f"{verb} {recommendation.settings}." + ("" if boundary.diverged else " No burst diverged.")
    if boundary.diverged == boundary.bursts:
        return "Every burst diverged, so nothing can be recommended."
    return "No settings that learn were shown to be safe, so nothing can be recommended."


def recommendation_values(
    result: Answer,
    recommendation: Recommendation | None,
    *,
    risk: float = DEFAULT_RISK,
    pinned: Mapping[str, float | str | None] | None = None,
) -> dict[str, Any]:
    """The recommendation for programs. Without one, its values are None."""
    names = (*SETTING_NAMES, WARMUP.name, "risk", "risk_upper_bound", "max_safe_learning_rate")
    arguments = dict(recommendation.optimizer) if recommendation else dict.fromkeys(result.boundary.space.optimizer)
    pins = result.read(pinned or {})
    confirmation = recommendation.confirmation if recommendation else None
    return {name: getattr(recommendation, name, None) for name in names} | {
        "optimizer": arguments,
        **Arguments(arguments).named(),
        "confirmed": confirmation is not None,
        "confirmed_runs": confirmation.runs if confirmation else 0,
        "confirmed_steps": confirmation.steps if confirmation else None,
        "changed": list(recommendation.changed) if recommendation else None,
        "schedule_note": recommendation and schedule_note(result, recommendation.settings),
        "clip_mode": result.profile.clip_mode,
        "steps": result.steps,
        **comparison_values(result, recommendation, pins),
        **remedy_values(result, risk=risk, pinned=pins),
        **(
            {}
            if recommendation
            else {"reason": describe_recommendation(result, None, risk=risk, pinned=pinned)[0].text}
        ),
    }


def summary(result: Answer) -> list[Section]:
    """Where the edge is, what to use, how sure we are, and the lines to paste."""
    sections = [
        Section("Swept", _swept(result)),
        Section("Edge", _edge(result)),
        *([Section("Drift", str(result.drift))] if result.drift else []),
        Section("Yours", _yours(result)),
        *describe_recommendation(result, result.recommend()),
    ]
    return sections + [Section("Note", note) for note in _notes(result)]


def describe_verdict(verdict: Verdict) -> str:
    if verdict.reason.startswith(NO_OWN_RATE):
        return f"Unknown. {verdict.reason}"
    if verdict.safe:
        answer = "Safe, but too slow to learn within a burst" if verdict.too_slow else "Safe"
    else:
        answer = "Not safe" if verdict.measured else "Not measured"
    return f"{answer}: {verdict.settings}. {verdict.reason}"


def describe_limit(result: Answer, verdict: Verdict) -> str | None:
    """The safe rates with a verdict's other settings."""
    if not (limit := verdict.max_safe_learning_rate):
        return None
    lowest = result.boundary.space.learning_rate.low
    start = f"from {show(lowest)} " if verdict.settings.learning_rate < lowest else ""
    return f"Rates {start}up to {show(max(round_down(limit), lowest))} are safe"


def describe_assumptions(result: Answer, given: Collection[str] = ()) -> str | None:
    """The values that stand in for settings which the workload does not state."""
    names = [name for name in result.profile.unstated(result.boundary.space) if name not in (*given, "learning_rate")]
    values = ", ".join(f"{name} {show(result.present.get(name))}" for name in names)
    return f"The workload does not state every setting, so this assumes {values}." if names else None


def _yours(result: Answer) -> str:
    if not result.knows_own_rate:
        way_out = "Give the loop's parameters defaults, or ask" if result.profile.own_loop else "Ask"
        return (
            f"Unknown: the workload states no learning rate above 0. {way_out} `stability check --learning-rate RATE`."
        )
    return " ".join(filter(None, (describe_verdict(result.check()), describe_assumptions(result))))


def describe_recommendation(
    result: Answer,
    recommendation: Recommendation | None,
    *,
    risk: float = DEFAULT_RISK,
    pinned: Mapping[str, float | str | None] | None = None,
) -> list[Section]:
    """What to use, how sure that is, and how to apply it; or why nothing can be recommended with these pins."""
    pins = result.read(pinned or {})
    remedies = describe_remedies(result, recommendation.settings if recommendation else None, risk=risk, pinned=pins)
    if recommendation is None:
        why = result.outdated or _why_not_pinned(result, pins, risk) or _why_nothing(result, bool(pinned))
        return [Section("Use", f"Nothing can be recommended. {why}"), *remedies]
    chance = describe_risk(recommendation.risk, recommendation.risk_upper_bound)
    sure = f"The risk of diverging within {result.steps:,} steps is {chance}. "
    if confirmation := recommendation.confirmation:
        how_many = {1: "One run", 2: "Both runs"}.get(confirmation.runs, f"All {confirmation.runs} runs")
        were = "were" if confirmation.runs > 1 else "was"
        ended = f"got through, {confirmation.slow} too slowly to learn" if confirmation.slow else f"{were} stable"
        sure += (
            f"{how_many} of {confirmation.steps:,} steps on fresh seeds {ended}, which alone "
            f"bounds their failure rate at {confirmation.failure_bound:.0%}. Nothing is promised past that many steps."
        )
    elif begun := sum(runs.runs for runs in result.confirmations if runs.settings == recommendation.settings):
        sure += f"Their confirmation stopped after {counted(begun, 'longer run')}, so nothing more is promised."
    else:
        sure += "No longer run has confirmed these settings, and nothing is promised past that many steps."
    # The edge is quoted at the user's own settings, where the recommended rate may well be unsafe.
    if replace(result.reference, learning_rate=recommendation.learning_rate) != recommendation.settings:
        limit = show(round_down(recommendation.max_safe_learning_rate))
        sure = f"With this {_listed(list(recommendation.settings.named())[1:])}, rates up to {limit} are safe. {sure}"
    use = f"{recommendation.settings}" if recommendation.changed else f"Keep yours: {recommendation.settings}"
    why = describe_choice(result, recommendation, risk=risk, pinned=pins)
    sections = [Section("Use", use), Section("Why", why), Section("How sure", sure)]
    if recommendation.changed and result.profile.has_paste:
        sections += [Section("Note", note) for note in [schedule_note(result, recommendation.settings)] if note]
        lines = "\n".join(keras_lines(result, recommendation))
        sections.append(Section("Paste", lines, code=True, lead=paste_lead(result)))
    return sections + remedies


def _listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}"


def _swept(result: Answer) -> str:
    outcomes = result.outcomes | {Outcome.ERROR: result.outcomes[Outcome.ERROR] - result.long_run_errors}
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items() if count)
    trained = result.steps_trained and (
        f"In all it trained {result.steps_trained:,} steps on {result.examples_trained:,} examples."
    )
    short = f", {result.short_bursts} of them cut short," if result.short_bursts else ""
    swept = f"{result.bursts} bursts of {result.steps:,} steps{short} on {result.profile.hardware}: {counts}."
    return " ".join(filter(None, (swept, result.failure_pattern, trained or "")))


def _edge(result: Answer) -> str:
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
    where = "At " + _listed([f"{name} {show(at.get(name))}" for name in boundary.space.slice_names])
    limit = describe_limit(result, replace(verdict, settings=result.present))
    safe = f"{limit} there." if limit else "No swept rate is safe there."
    if (edge := verdict.edge) is None:
        return f"{where}, no edge was found. {safe}"
    return f"{where}, {describe_edge(edge)}. {safe}"


def describe_edge(edge: Edge) -> str:
    return f"half the runs diverge at rate {edge.rate:.3g} (90% interval {edge.low:.3g} to {edge.high:.3g})"


def _why_not_pinned(result: Answer, pinned: Mapping[str, Any], risk: float) -> str | None:
    """The reason, where it lies in one pinned value."""
    boundary = result.boundary.part_for(asked := result.present.changed(pinned))
    for name in (name for name in boundary.space.outside(asked) if name in pinned):
        swept = boundary.space.axes.get(name, "only your own")
        way_out = "Sweep again with a config file that lists it."
        return f"{name} {show(pinned[name])} is outside what was swept ({swept}). {way_out}"
    if "batch_size" in pinned and (exclusion := boundary.exclusion(pinned["batch_size"])):
        return f"Batch size {exclusion.batch_size} is ruled out: {exclusion.reason}."
    others = {name: value for name, value in pinned.items() if name != "learning_rate"}
    if "learning_rate" in pinned and (freed := result.recommend(risk=risk, **others)):
        settings = replace(freed.settings, learning_rate=pinned["learning_rate"])
        if not boundary.of_bursts.check(settings, risk=risk).safe:
            fault = "is not safe"
        elif not boundary.check(settings, risk=risk).safe:
            fault = "is safe for a burst, but longer runs failed"
        else:
            fault = "is safe, but too slow to learn within a burst"
        return f"learning_rate {show(pinned['learning_rate'])} {fault}. Unpinned, it would be {freed.settings}."
    return None


def _why_nothing(result: Answer, pinned: bool) -> str:
    boundary = result.boundary
    if result.fault:
        return result.fault
    if boundary.diverged == boundary.bursts:
        return "Every burst diverged. Lower the range of rates, or look for another cause with `stability diagnose`."
    if not result.outcomes[Outcome.STABLE]:
        return f"No burst learned within {result.steps:,} steps. Try more, with `stability sweep --steps N`."
    if failed := [runs for runs, _ in failed_though_safe(boundary, result.long_runs)]:
        what = result.dead_end or next(failed_confirmations(failed[-1:]))
        return f"{what.rstrip('.')}. {_after_long_failures(failed)}"
    if result.drift and result.drift.failures == result.drift.runs:
        return (
            f"Every run of {result.drift.steps:,} steps failed. Seek their edge further down with "
            f"`stability resume --drift-runs {2 * result.drift.runs}`, "
            "or lengthen the bursts with `stability sweep --steps N`."
        )
    way_out = "Pin fewer settings, run more bursts" if pinned else "Run more bursts (`stability resume --bursts N`)"
    return (
        f"No settings that learn are safe with 95% confidence. {way_out}, "
        "or allow more risk with `stability recommend --risk CHANCE`."
    )


def failed_confirmations(confirmations: Iterable[Confirmation]) -> Iterator[str]:
    for failed in confirmations:
        if failed.failed:
            yield f"{failed.ending} at {failed.settings}{failed.cause}"


def crash_traceback(result: Answer) -> str | None:
    """That of the long runs, if they crashed."""
    return next((runs.traceback for runs in result.long_runs if runs.failed and runs.traceback), None)


def _after_long_failures(failed: Sequence[Confirmation]) -> str:
    if not any(runs.failures for runs in failed):
        return "That is a crash, not divergence: mend it, and sweep again."
    if len(failed) > 1 and len({runs.failure_step for runs in failed if runs.failures}) == 1:
        return "The step is the same at every setting, so look at what the data or the code does there."
    return "Let bursts reach the failure with `stability sweep --steps N`, or seek its cause with `stability diagnose`."


def _notes(result: Answer) -> Iterator[str]:
    for finding in result.diagnosis.findings:
        yield f"[{finding.code}] {finding.message} {finding.remedy}"
    for exclusion in result.boundary.exclusions:
        if exclusion.batch_size in result.boundary.space.batch_size.points:
            yield f"Batch size {exclusion.batch_size} is ruled out: {exclusion.reason}."
    if not result.dead_end:
        yield from failed_confirmations(runs for runs, _ in failed_though_safe(result.boundary, result.long_runs))
    if (scaled := result.profile.scaled) and result.boundary.space.init_scale.points != (1,):
        more = (
            f" and {len(scaled) - LISTED_WEIGHTS} more (boundary.json lists all)"
            if len(scaled) > LISTED_WEIGHTS
            else ""
        )
        yield f"init_scale multiplies {', '.join(weight.path for weight in scaled[:LISTED_WEIGHTS])}{more}."
    yield from (_with_folder(note, result) for note in result.notes)


def quick_note(result: Answer) -> str | None:
    """What a quick sweep leaves open; None for any other."""
    return next((_with_folder(note, result) for note in result.notes if note.startswith(QUICK_LEAD)), None)


def _with_folder(note: str, result: Answer) -> str:
    return note.replace("`stability recommend --confirm`", f"`stability recommend {as_typed(result.folder)} --confirm`")


def as_typed(folder: Path) -> str:
    """A path as a command that runs here would name it."""
    return shlex.quote(str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder))
