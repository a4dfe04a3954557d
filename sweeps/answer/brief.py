"""A sweep's answer for a first look: the verdict, the change, how sure that is, and the next command."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence

from stability import Outcome, Recommendation
from stability.boundary import DEFAULT_RISK
from stability.diagnosis import counted
from stability.longer_runs import failed_though_safe
from stability.settings import CLIP, INIT_SCALE, LEARNING_RATE, OPTIMIZER, WARMUP, Settings, show
from sweeps.answer.answer import Answer
from sweeps.answer.paste import keras_lines, paste_lead, schedule_note
from sweeps.answer.sections import TITLE_WIDTH, Section, laid_out
from sweeps.answer.summary import as_typed, describe_limit, quick_note
from sweeps.folder import SweepFolder

# All that a command prints of an answer fits a terminal of this many columns, in this many lines and words.
COLUMNS, MAX_LINES, MAX_WORDS = 100, 20, 170
# The answer is printed before the last warnings are known, so it leaves this much room for them.
WARNING_LINES, WARNING_WORDS = 2, 22
# A message that is not ours to word is cut to this many words. The report has all of it.
QUOTED_WORDS = 16
NAMED_FINDINGS = 2
# The note of a sweep that its time budget cut short begins so.
CUT_SHORT_LEAD = "The time budget ended"
PLAIN_NAMES = {INIT_SCALE.name: "initial weights times", CLIP.name: "gradient clipping", WARMUP.name: "warm-up steps"}


def brief(result: Answer, name: str | None = None) -> list[Section]:
    """The fullest wording that leaves room for the closing lines. `name` is what commands call the sweep."""
    name = name or as_typed(result.folder)
    closing = "\n".join([_report_line(result), _next_line(result, name, published=False)])
    for wording in _wordings(result, name):
        sections = [*_problem(result), *wording]
        lines, words = size_of(f"{laid_out(sections, COLUMNS)}\n{closing}")
        if lines + WARNING_LINES <= MAX_LINES and words + WARNING_WORDS <= MAX_WORDS:
            break
    return sections


def closing_lines(result: Answer, name: str | None = None) -> list[str]:
    """These are not wrapped, so that a path or a command can be copied. A sweep with a `name` lies elsewhere."""
    has_report = name is None and SweepFolder(result.folder).report.is_file()
    following = _next_line(result, name or as_typed(result.folder), published=bool(result.mlflow_run_id))
    return [*([_report_line(result)] if has_report else []), following]


def brief_warnings(problems: Sequence[str]) -> list[Section]:
    """Each was printed in full when it arose. A fall-back to the CPU comes first: a GPU may answer otherwise."""
    if not problems:
        return []
    fell_back = any("run on the CPU" in problem for problem in problems)
    first = "Trials ran on the CPU, because a GPU could not be used." if fell_back else problems[0]
    more = f" ({len(problems) - 1} more above.)" if len(problems) > 1 else ""
    return [Section("Warning", _quoted(first) + more)]


def size_of(text: str) -> tuple[int, int]:
    """The lines that a text takes on the screen, and its words."""
    return sum(math.ceil(len(line) / COLUMNS) or 1 for line in text.split("\n")), len(text.split())


def _wordings(result: Answer, name: str) -> Iterator[list[Section]]:
    """Ever shorter ones. Code gives way first, whole, and then the last of the caveats."""
    recommendation, caveats = result.recommend(), list(_caveats(result))
    yours, sure = Section("Yours", _verdict(result)), Section("How sure", _how_sure(result, recommendation))
    advice, code = _advice(result, recommendation), []
    if recommendation and recommendation.changed and result.profile.has_paste:
        code = [Section("", "\n".join(keras_lines(result, recommendation)), code=True, lead=paste_lead(result))]
    yield [yours, advice, *code, sure, *_mind(caveats)]
    if code:
        advice = Section(advice.title, f"{advice.text} `stability recommend {name}` prints the code.")
    yield [yours, advice, sure, *_mind(caveats)]
    yours = Section("Yours", _verdict(result).partition(":")[0].rstrip(".") + ".")
    for kept in range(len(caveats), -1, -1):
        yield [yours, advice, sure, *_mind([*caveats[:kept], *(["The report has more."] if caveats[kept:] else [])])]


def _problem(result: Answer) -> list[Section]:
    """A model that learns nothing matters more than whether it diverges."""
    if result.diagnosis.learns is not False:
        return []
    return [
        Section("Problem", f"No learning rate made the model learn. {_quoted(result.diagnosis.findings[0].message)}")
    ]


def _mind(caveats: Sequence[str]) -> list[Section]:
    return [Section("Note", " ".join(caveats))] if caveats else []


def _verdict(result: Answer) -> str:
    if not result.knows_own_rate:
        return "Unknown: your code states no learning rate above 0."
    verdict, own = result.check(), result.present
    rate = f"learning rate {show(own.learning_rate)}"
    limit = f" {found}." if (found := describe_limit(result, verdict)) else ""
    if limit and (advice := result.recommend()) and set(advice.changed) - {LEARNING_RATE.name}:
        limit = f" With your other settings,{limit.lower()}"  # The recommended rate may lie above it.
    if verdict.safe:
        if verdict.too_slow:
            return f"Safe, but slow: {rate} learns little in {result.steps:,} steps.{limit}"
        return f"Safe: training is unlikely to diverge at {rate}.{limit}"
    if not verdict.measured:
        outside = result.boundary.space.outside(own)
        return f"Not measured: the sweep did not try your {_plain(own, outside) or 'settings'}."
    if result.fault:
        return "Not safe: the checks found a fault."
    if exclusion := result.boundary.exclusion(own.batch_size):
        return f"Not safe: batch size {own.batch_size} is ruled out. {_quoted(exclusion.reason)}"
    if result.boundary.of_bursts.check(own).safe:
        return f"Not safe: {rate} passes short trials, but longer runs failed.{limit}"
    if verdict.risk is None or verdict.risk <= DEFAULT_RISK:
        return f"Not safe: the trials leave too much doubt about {rate}.{limit}"
    share = min(verdict.risk, 0.99)
    return f"Not safe: at {rate}, about {share:.0%} of runs diverge (the loss turns NaN, blows up or stalls).{limit}"


def _advice(result: Answer, recommendation: Recommendation | None) -> Section:
    if recommendation is None:
        return Section("Use", f"Nothing can be recommended. {_dead_end(result)[0]}")
    comparison, settings = result.comparison({}), recommendation.settings
    if not recommendation.changed:
        rivals = {run.settings for run in comparison.runs} - {settings} if comparison else ()
        compared = f"Of {counted(len(rivals), 'other')} tried, none was clearly better." if rivals else ""
        return Section("Use", f"Keep your settings. {compared or 'No others were compared with them.'}")
    won = comparison and result.check().safe and comparison.shows_better(settings, result.present)
    change = _plain(settings, recommendation.changed)
    return Section("Use", f"{change[0].upper()}{change[1:]}{', which did better than yours' if won else ''}.")


def _plain(settings: Settings, names: Sequence[str]) -> str:
    return ", ".join(f"{_plain_name(name)} {show(settings.get(name))}" for name in names)


def _plain_name(name: str) -> str:
    if name.startswith(OPTIMIZER):
        return name.removeprefix(OPTIMIZER)
    return PLAIN_NAMES.get(name, name.replace("_", " "))


def _dead_end(result: Answer) -> tuple[str, str]:
    """Why nothing can be recommended, and the command that may help, with {} for the sweep."""
    boundary, details = result.boundary, "resume {} --verbose  # says more"
    longer = f"sweep TARGET --steps {5 * result.steps}  # tries longer"
    if faults := [finding for finding in result.diagnosis.findings if not finding.curable]:
        return f"No setting cures this: {_quoted(faults[0].message)}", details
    if result.outdated:
        return "Your code has changed since the sweep.", "sweep TARGET"
    if boundary.diverged == boundary.bursts:
        return f"Every trial diverged, at learning rates {boundary.space.learning_rate}.", details
    if not result.outcomes[Outcome.STABLE]:
        return f"No trial learned within {result.steps:,} steps.", longer
    if failed := [runs for runs, _ in failed_though_safe(boundary, result.long_runs)]:
        return f"{failed[-1].ending}{'.' if failed[-1].failures else ' in your code.'}", details
    if result.drift and result.drift.failures == result.drift.runs:
        return f"Every run of {result.drift.steps:,} steps failed.", longer
    return "No settings that learn were shown to be safe.", f"resume {{}} --bursts {2 * result.bursts}  # more trials"


def _how_sure(result: Answer, recommendation: Recommendation | None) -> str:
    most = "up to " if result.short_bursts else ""
    trials = f"{counted(result.bursts, 'trial')} of {most}{result.steps:,} steps ran on {result.profile.hardware}."
    if recommendation is None:
        return trials
    whose = "With this change" if recommendation.changed else "With yours"
    bound = math.ceil(1000 * recommendation.risk_upper_bound) / 1000
    risk = f"{whose}, the risk of diverging within {result.steps:,} steps is at most {bound:.1%} (95% confidence)."
    if not (recommendation.confirmed and (runs := recommendation.confirmation)):
        return f"{trials} {risk} Longer runs have not confirmed that."
    slow = f", but {runs.slow} learned nothing" if runs.slow else ""
    passed = f"{counted(runs.runs, 'more run')} of {runs.steps:,} steps got through{slow}"
    return f"{trials} {risk} {passed}; nothing longer is promised."


def _caveats(result: Answer) -> Iterator[str]:
    """What limits the truth of a "safe", the gravest first."""
    profile, recommendation = result.profile, result.recommend()
    if profile.rates_read is not None:
        yield f"Rates set after step {profile.rates_read:,} are not judged."
    if profile.loss_may_rise:
        yield "How well a GAN or agent learns is not judged."
    if _was_cut_short(result):
        yield "The time budget cut the sweep short."
    if quick_note(result):
        yield "A quick sweep can miss late failures."
    warnings = result.diagnosis.findings[len(_problem(result)) :]
    if codes := list(dict.fromkeys(one.code.replace("_", " ") for one in warnings if one.curable)):
        yield f"The checks warn: {', '.join(codes[:NAMED_FINDINGS])}{' and more' if codes[NAMED_FINDINGS:] else ''}."
    if any("--allow-writes" in note for note in profile.notes):
        yield "Runs may have loaded each other's checkpoints."
    if where := result.boundary.rate_free_failures():
        yield f"Even low rates may fail {' '.join(map(_plain_name, where.split()))}."
    if profile.ends_rising:
        yield "Your rate still rises at the end, so more epochs are not judged."
    if assumed := [name for name in profile.unstated(result.boundary.space) if name != LEARNING_RATE.name]:
        yield f"This assumes {_plain(result.present, assumed)}."
    if recommendation and schedule_note(result, recommendation.settings):
        yield "Another batch size shifts your rate's schedule."
    if crashes := result.outcomes[Outcome.ERROR]:
        yield f"{counted(crashes, 'run')} crashed."


def _was_cut_short(result: Answer) -> bool:
    return any(note.startswith(CUT_SHORT_LEAD) for note in result.notes)


def _report_line(result: Answer) -> str:
    return f"{'Report'.ljust(TITLE_WIDTH)}{as_typed(SweepFolder(result.folder).report)}"


def _next_line(result: Answer, name: str, *, published: bool) -> str:
    if _was_cut_short(result):
        command = "resume {}  # runs the rest"
    elif _problem(result):
        command = "resume {} --verbose  # gives the evidence and a remedy"
    elif (recommendation := result.recommend()) is None:
        command = _dead_end(result)[1]
    elif not recommendation.confirmed:
        command = "recommend {} --confirm  # tries longer runs"
    else:
        command = "ui {}  # shows the maps" if published else "resume {} --verbose  # shows a map"
    return f"{'Next'.ljust(TITLE_WIDTH)}stability {command.format(name)}"


def _quoted(message: str) -> str:
    """Its first sentence, as far as that fits in a line and a half."""
    sentence = re.split(r"(?<=\.)\s", message.strip(), maxsplit=1)[0].split()
    words = " ".join([*sentence[:QUOTED_WORDS], *(["..."] if sentence[QUOTED_WORDS:] else [])])
    text = textwrap.shorten(words, COLUMNS + 2 * TITLE_WIDTH, placeholder=" ...")
    return f"{text[:1].upper()}{text[1:]}{'' if text.endswith('.') else '.'}"
