"""The publishing process: copy the ledger to MLflow as the sweep goes, and publish it when the driver says so."""

import contextlib
import json
import os
import queue
import shlex
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from sweeps.errors import SweepError
from sweeps.folder import SweepFolder
from sweeps.system.credentials import public_uri, scrub, scrub_output
from sweeps.system.environment import collect_rarely
from sweeps.tracking import store
from sweeps.tracking.drawing import Drawing
from sweeps.tracking.publisher import INSIST, PARTING_SECONDS

if TYPE_CHECKING:
    from sweeps.tracking.mirror import Mirror

# A server that answers but fails gets this many tries at the end of a sweep, this far apart.
PUBLISH_ATTEMPTS = 3
RETRY_SECONDS = 1.0
# A job's folder goes with it, so a job tries for ten minutes, which outlasts a restart of the server's database.
INSIST_ATTEMPTS = 120
INSIST_SECONDS = 5.0


def main(folder: SweepFolder) -> NoReturn:
    # A cluster stops a job by signalling all its processes, and this one must still save the ledger.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    collect_rarely()
    scrub_output()
    drawing = Drawing(folder, closing=[answers.fileno()])
    orders: queue.SimpleQueue[str] = queue.SimpleQueue()
    mirrors: queue.SimpleQueue[Mirror] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(folder, orders, mirrors), daemon=True).start()

    from sweeps.tracking import mirror as mirroring

    mirrors.put(mirror := mirroring.Mirror(folder, wait_for_report=lambda: drawing.error))
    threading.Thread(target=mirror.keep_up, daemon=True).start()
    import sweeps.tracking.run_contents  # noqa: F401 - It loads while the sweep runs.

    order = orders.get()
    drawing.begin()
    unpublished = _publish(mirror, insist=order == INSIST)
    problems = (
        [f"The report could not be written ({_brief(drawing.error)}); see {folder.log}."] if drawing.error else []
    )
    print(json.dumps({"problems": problems, "unpublished": unpublished}), file=answers, flush=True)
    os._exit(0)


def _publish(mirror: "Mirror", *, insist: bool) -> str | None:
    """Why MLflow lacks some of the sweep, if it does."""
    from sweeps.tracking.connection import UnreachableError
    from sweeps.tracking.readiness import naming_missing_packages

    failures = 0
    while True:
        try:
            with naming_missing_packages():
                mirror.publish()
            return None
        except Exception as error:
            down = isinstance(error, UnreachableError)
            failures += not down
            if isinstance(error, SweepError) and not down:
                return str(error)
            if (down and not insist) or failures >= (INSIST_ATTEMPTS if insist else PUBLISH_ATTEMPTS):
                traceback.print_exc()
                where = f"MLflow at {public_uri(os.environ[store.VARIABLE])} {'is down' if down else 'failed'}"
                resume = f"`stability resume {shlex.quote(str(mirror.folder))}`"
                way_out = "" if insist else f" The folder has all of it, and {resume} uploads the rest."
                return f"{where} ({_brief(error)}), so it lacks some of this sweep.{way_out}"
            time.sleep(INSIST_SECONDS if insist else RETRY_SECONDS)


def _listen(folder: SweepFolder, orders: "queue.SimpleQueue[str]", mirrors: "queue.SimpleQueue[Mirror]") -> NoReturn:
    """Pass the driver's order on. When the driver goes, close the run if MLflow is quick about it, and go too."""
    for line in sys.stdin:
        orders.put(line.strip())
    threading.Timer(PARTING_SECONDS, os._exit, [1]).start()
    if not mirrors.empty() or folder.link:
        with contextlib.suppress(Exception):
            mirrors.get().part()
    os._exit(1)


def _brief(error: Exception | str) -> str:
    text = scrub(" ".join(str(error).split())) or type(error).__name__
    return text if len(text) <= 200 else f"{text[:197]}..."


if __name__ == "__main__":
    main(SweepFolder(Path(sys.argv[1])))
