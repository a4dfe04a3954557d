"""A fork of the publishing process that draws the report while that process writes to MLflow."""

import contextlib
import multiprocessing
import os
import traceback
from collections.abc import Iterable
from functools import cached_property

from sweeps.folder import SweepFolder


class Drawing:
    """Make it before the process has threads. The fork ends when its parent does."""

    def __init__(self, folder: SweepFolder, *, closing: Iterable[int]) -> None:
        """The fork closes the file descriptors in `closing`, whose other ends wait for the parent to go."""
        self._folder = folder
        self._channel, theirs = multiprocessing.Pipe()
        if not os.fork():
            try:
                for descriptor in (self._channel.fileno(), *closing):
                    os.close(descriptor)
                import sweeps.report.page  # noqa: F401 - Matplotlib loads while the sweep runs

                theirs.recv()
                theirs.send(self._draw())
            finally:
                os._exit(0)
        theirs.close()

    def begin(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(None)

    @cached_property
    def error(self) -> str | None:
        """Waits for the report, and says why it could not be written."""
        try:
            found: str | None = self._channel.recv()
        except (EOFError, OSError):  # The fork was killed.
            return self._draw()
        return found

    def _draw(self) -> str | None:
        try:
            from sweeps.report.page import write_report

            write_report(self._folder)
        except Exception as error:
            traceback.print_exc()
            return str(error) or type(error).__name__
        return None
