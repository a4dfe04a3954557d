"""The driver's end of the process that writes the report and the MLflow run, so that neither holds up training."""

import subprocess
import sys
from pathlib import Path
from typing import Self

from sweeps import folders
from sweeps.environment import ONE_THREAD, child_environment


class Publisher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __enter__(self) -> Self:
        with (self._folder / folders.LOG).open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "sweeps.reporting.service", str(self._folder)],
                env=child_environment() | ONE_THREAD,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def finish(self) -> bool:
        """Publish the finished sweep, and return whether MLflow has all of it."""
        self._process.communicate(b"publish\n")
        return self._process.returncode == 0

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()
