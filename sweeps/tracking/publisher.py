"""The driver's end of the process that writes the report and the MLflow run, so that neither holds up training."""

import contextlib
import json
import shlex
import subprocess
import sys

from sweeps.errors import SweepError
from sweeps.folder import Ledger, SweepFolder
from sweeps.tracking import remote, store

PUBLISH = "publish"
INSIST = "insist"  # publish, and wait for MLflow however long it is down
# When a sweep is stopped, or its driver dies, MLflow gets this long to hear of it.
PARTING_SECONDS = 8.0


class Publisher:
    """With `must_succeed`, `finish` waits for MLflow and raises if that fails: the folder goes with its job."""

    def __init__(self, folder: SweepFolder, *, must_succeed: bool = False) -> None:
        self._folder = folder
        self._order = INSIST if must_succeed else PUBLISH
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> None:
        """Raises if a sweep that is yet to begin could never be published."""
        with Ledger(self._folder) as ledger:
            begun = self._folder.link or ledger.bursts_done()
        if not begun:
            remote.check_store(self._folder)
        with self._folder.log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "sweeps.tracking.publisher_process", str(self._folder)],
                env=store.environment(store.tracking_uri(self._folder)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def finish(self) -> list[str]:
        """Write the report, publish the finished sweep, and return what went wrong."""
        problems, unpublished = self._outcome()
        if unpublished and self._order == INSIST:
            run_id = self._folder.run_id or "RUN_ID"
            raise SweepError(f"{unpublished} `stability resume {run_id}` goes on from the bursts that MLflow has.")
        return [*problems, unpublished] if unpublished else problems

    def _outcome(self) -> tuple[list[str], str | None]:
        """The report's problems, and why MLflow lacks some of the sweep."""
        for _ in range(2):  # the first process may have been killed while the sweep ran
            if self._process is None or self._process.poll() is not None:
                self.start()
            with contextlib.suppress(BrokenPipeError, ValueError):
                return self._ask()
            self.close()
        died = "The process that writes the report and the MLflow run died"
        if self._order == INSIST:
            return [], f"{died}."
        resume = f"`stability resume {shlex.quote(str(self._folder))}`"
        return [], f"{died}; see {self._folder.log}. {resume} tries again."

    def _ask(self) -> tuple[list[str], str | None]:
        process = self._process
        if process is None or process.stdin is None or process.stdout is None:
            raise ValueError("The publishing process is not running.")
        print(self._order, file=process.stdin, flush=True)
        answer = json.loads(process.stdout.readline())
        return answer["problems"], answer["unpublished"]

    def abandon(self) -> None:
        """End at once if the sweep has no MLflow run to close."""
        if self._process and not self._folder.link:
            self._process.kill()

    def close(self) -> None:
        """The end of its input, which the driver's death causes too, tells the process to close the run and go."""
        if (process := self._process) is None:
            return
        self._process = None
        try:
            process.communicate(timeout=PARTING_SECONDS + 1)
        except subprocess.TimeoutExpired:
            pass
        finally:
            process.kill()
            process.wait()
