"""`sweeps.Watch`. Importing this imports Keras."""

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeps.answer.summary import laid_out
from sweeps.folder import Location
from sweeps.folder.incident import Incident, Launch
from sweeps.project.workload import is_users_file
from sweeps.training import which_keras

if TYPE_CHECKING:
    from sweeps.training.watch.vigil import Vigil
    from sweeps.watching.recorder import Recorder

# Keras 3 takes a callback of Keras 2, but not the other way round.
_legacy = "tf_keras" in sys.modules or os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
_Callback: Any = importlib.import_module("tf_keras" if _legacy else "keras").callbacks.Callback


class Watch(_Callback):  # type: ignore[misc]
    """A Keras callback that stops and explains a `fit` that breaks, or with `recover` lets it go on.

    An incident's files go to `out`, by default a new folder in ./stability-runs. After `fit`, `incident` says what
    happened and `folder` where its files are; both are None after a healthy run.
    """

    def __init__(self, out: Location | None = None, recover: bool = False) -> None:
        super().__init__()
        self.out, self.recover = out and Path(out).expanduser().absolute(), recover
        self.incident: Incident | None = None
        self.folder: Path | None = None
        self.launch = _main_script()  # the way to the next `fit`
        self.watched = False  # whether the last `fit` was watched to its end
        self._vigil: Vigil | None = None
        self._recorder: Recorder | None = None
        self._data: dict[str, Any] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        self.incident, self.folder, self._recorder, self.watched = None, None, None, False
        earlier, self._vigil = self._vigil, None
        with self._safely():
            which_keras.adopt(self.model)
            from sweeps.training.compat import keras
            from sweeps.training.watch.vigil import Vigil
            from sweeps.watching.recorder import Recorder

            if keras.backend.backend() != "tensorflow":
                raise RuntimeError(f"Keras runs on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
            if isinstance(self.model.train_function, Vigil):
                if self.model.train_function.is_on:
                    return  # Another Watch has this `fit`.
                self.model.train_function.step_aside()
            launch = self.launch
            self.launch = launch and replace(launch, fit=launch.fit + 1)
            self._data = _arguments_of_fit(self.model)
            recorder = Recorder(self.model, out=self.out, launch=launch, say=say)
            vigil = Vigil(self.model, say=say, keep=recorder.keep, recover=self.recover, earlier=earlier)
            vigil.begin()
            self._vigil, self._recorder = vigil, recorder

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        with self._safely():
            if self._vigil:
                self._vigil.new_epoch(epoch)

    def on_train_end(self, logs: Any = None) -> None:
        data, self._data = self._data, {}
        with self._safely():
            if self._vigil and self._recorder:
                self._vigil.end()
                self.watched = not self._vigil.gave_out
                if finished := self._recorder.finish(self._vigil, data):
                    folder = self._recorder.folder
                    self.incident, self.folder = finished[0], folder.path if folder else None
                    _print(f"\n{laid_out(finished[1])}")

    @contextlib.contextmanager
    def _safely(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"Watching failed, and training goes on without it. {type(error).__name__}: {error}")
            if self._vigil:
                self._vigil.step_aside()
            self._vigil, self.watched = None, False


def say(text: str) -> None:
    _print(f"\nstability: {text}")  # The line before it is often Keras's progress bar.


def _print(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # A log on a full disk must not end the run.
        sys.stdout.flush()
        print(text, file=sys.stderr, flush=True)


def _main_script() -> Launch | None:
    """None in a notebook, and under a launcher such as pytest."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    if not file or not is_users_file(script := os.path.abspath(file)) or not script.endswith(".py"):  # noqa: PTH100
        return None
    return Launch(script=script, args=tuple(sys.argv[1:]), folder=str(Path.cwd()), fit=1)


def _arguments_of_fit(model: Any) -> dict[str, Any]:
    """Keras tells a callback nothing of the data, so it is read from the call of `fit` that is under way."""
    frames = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "fit")
    found = next((names for names in frames if names.get("self") is model), {})
    return {name: found.get(name) for name in ("x", "y")}
