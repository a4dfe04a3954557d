"""Which sweep answers a question. An older one never does so without a word."""

import logging
import re
import textwrap
from pathlib import Path

from sweeps import folders
from sweeps.credentials import scrub
from sweeps.errors import InputError
from sweeps.ledger import State
from sweeps.result import Result
from sweeps.workload_changes import WorkloadChanges, workload_changes

# This much of a failed sweep's error names its cause; `stability status` has the rest.
ERROR_CHARACTERS = 240
# A traceback's frames would fill the line before its cause is reached.
FRAMES = re.compile(r"Traceback \(most recent call last\):(\n[ \t].*)*")

_log = logging.getLogger(__name__)


def open_sweep(sweep: Result | folders.Location | None) -> tuple[Result, WorkloadChanges]:
    """The answer that SWEEP means, and how its workload has changed since, which is also logged."""
    result = sweep if isinstance(sweep, Result) else Result.load(answering_folder(sweep))
    if (changes := workload_changes(result.folder)).files:
        _log.warning(
            "The workload has changed since the sweep %s: %s. Its answer is about the old files, so sweep again.",
            result.folder.name,
            ", ".join(changes.files),
        )
    return result, changes


def answering_folder(sweep: folders.Location | None) -> Path:
    """The folder that SWEEP names. By default it is the newest, or while that has no answer the newest finished."""
    newest = folders.find_folder(sweep, failed_too=True)
    if sweep is not None or _has_answer(newest) or (state := folders.fact(newest, "state")) == State.FINISHED:
        return newest
    # `find_folder` brings the copy of a sweep that is driven elsewhere up to date.
    others = (folders.find_folder(folder) for folder in folders.local_sweeps() if folder != newest)
    finished = next(filter(_has_answer, others), None)
    if state == State.FAILED:
        error = scrub(folders.fact(newest, "error") or "No reason was recorded.")
        why = textwrap.shorten(FRAMES.sub("", error), ERROR_CHARACTERS)
        other = f"name the newest finished one, {folders.RUNS / finished.name}" if finished else "`stability resume` it"
        raise InputError(f"The newest sweep, {folders.RUNS / newest.name}, failed: {why}\nSweep again, or {other}.")
    if finished:
        _log.warning(
            "The newest sweep, %s, is unfinished. The newest finished one, %s, answers.", newest.name, finished.name
        )
    return finished or newest


def _has_answer(folder: Path) -> bool:
    return (folder / folders.ANSWER).exists() and folders.fact(folder, "state") != State.FAILED
