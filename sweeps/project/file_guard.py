"""Keep the user's files as they are while their code runs for us: it gets private copies of those it would change.

This guards against a script's habits, such as emptying its log folder or saving a checkpoint. It is no sandbox:
what native code or another process writes is not seen.
"""

import atexit
import builtins
import contextlib
import functools
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from unittest import mock

# A file's time stamp comes from a clock that lags the precise one by up to this long.
CLOCK_LAG_SECONDS = 0.02


class FileGuard(contextlib.ExitStack):
    """New files are written where the code says, since downloads and caches need that, unless `new_files_too`."""

    def __init__(self, *, new_files_too: bool = False) -> None:
        super().__init__()
        self.kept: dict[Path, None] = {}  # the user's files and folders that would have changed
        self._new_files_too = new_files_too
        self._emptied: set[Path] = set()

    def __enter__(self) -> Self:
        time.sleep(CLOCK_LAG_SECONDS)
        self._started = time.time() - CLOCK_LAG_SECONDS
        for owner, name in ((builtins, "open"), (io, "open")):
            self.wrap(owner, name, self._open)
        for module, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
            self.wrap(module, name, self.remove)
        self.wrap(os, "rename", self._rename)
        self.wrap(os, "replace", self._rename)
        self.wrap(os, "mkdir", self._mkdir)
        return self

    def wrap(self, owner: Any, name: str, guard: Callable[..., Any]) -> None:
        """While this guard lasts, calls of `owner.name` go to `guard`, with the original as their first argument."""
        original, active = getattr(owner, name), [True]

        def guarded(*args: Any, **kwargs: Any) -> Any:  # A module that imports it by name keeps it for good.
            return guard(original, *args, **kwargs) if active else original(*args, **kwargs)

        self.callback(active.clear)
        self.enter_context(mock.patch.object(owner, name, functools.wraps(original)(guarded)))

    @functools.cached_property
    def _private(self) -> Path:
        folder = tempfile.mkdtemp(prefix="stability-copies-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def to_write(self, file: Any) -> str:
        """The private place of a file."""
        copy = self._private / Path(file).absolute().relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        return str(copy)

    def to_read(self, file: Any) -> Any:
        """The private copy if there is one, else the file. A TensorFlow checkpoint is named without its suffix."""
        if "_private" not in vars(self) or not isinstance(file, str | os.PathLike):
            return file
        copy = self._private / Path(file).absolute().relative_to("/")
        return (
            str(copy)
            if copy.is_file() or any(map(os.path.exists, (f"{copy}.index", f"{copy}/saved_model.pb")))
            else file
        )

    def remove(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None and self._is_users(path):
            self._emptied.add(Path(path).absolute())
            return None
        return original(path, *args, **kwargs)

    def _is_users(self, name: Any) -> bool:
        """Whether this is, or holds, a file from before the guard. Hidden folders at home are libraries' caches."""
        if not isinstance(name, str | os.PathLike) or not os.path.exists(name):  # noqa: PTH110 - takes any text
            return False
        path = Path(name).absolute()
        if str(path).startswith(("/dev/", "/proc/", f"{Path.home()}/.")) and not path.is_relative_to(Path.cwd()):
            return False
        files = path.rglob("*") if path.is_dir() else [path]
        if found := any(file.is_file() and file.stat().st_ctime < self._started for file in files):
            self.kept[path] = None
        return found

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if (copy := self.to_read(file)) is not file or not set(mode) & set("wax+"):
            return original(copy, mode, *args, **kwargs)
        named = isinstance(file, str | os.PathLike) and not str(file).startswith("/dev/") and "opener" not in kwargs
        if named and (self._is_users(file) or self._new_files_too):
            copy = self.to_write(file)
            if set(mode) & set("ar") and Path(file).is_file():
                with original(file, "rb") as source, original(copy, "wb") as target:
                    shutil.copyfileobj(source, target)
        return original(copy, mode, *args, **kwargs)

    def _rename(self, original: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> Any:
        if not (self._is_users(src) or self._is_users(dst)):
            return original(src, dst, **kwargs)
        if Path(src).is_file():
            shutil.copyfile(src, self.to_write(dst))
            return self.remove(os.remove, src)
        return self._emptied.add(Path(src).absolute())

    def _mkdir(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        """A folder that the code believes it has removed is still there."""
        there = bool(self._emptied) and Path(os.fsdecode(path)).is_dir()
        if not (there and any(Path(os.fsdecode(path)).absolute().is_relative_to(gone) for gone in self._emptied)):
            original(path, *args, **kwargs)
