"""What `check` and `recommend` say about the sweep that answered, and what `--strict` makes of it."""

import logging
from pathlib import Path
from typing import Any

from sweeps.answering import open_sweep
from sweeps.summary import Section

_log = logging.getLogger(__name__)


class AnsweringSweep:
    """A sweep's `result`, with the `values` for JSON and the `section` of text that name it."""

    def __init__(self, sweep: str | None, *, strict: bool) -> None:
        self.result, changes = open_sweep(sweep)
        folder = self.result.folder
        self.refused = strict and changes.changed is not False
        self.values: dict[str, Any] = {
            "folder": str(folder),
            "workload_changed": changes.changed,
            "changed_files": changes.files,
        }
        shown = folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder
        since = f", made before {', '.join(changes.files)} changed" if changes.files else ""
        self.section = Section("Sweep", f"{shown}{since}")
        if strict and changes.unknown_because:
            _log.warning("--strict cannot tell whether the workload has changed: %s.", changes.unknown_because)
