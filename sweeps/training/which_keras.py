"""Which Keras made the user's model. An environment may hold Keras 3 and, as `tf_keras`, Keras 2."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from sweeps.errors import InputError

MODULES = ("keras", "tf_keras")
# `compat` imports this one. It is settled before that, by the first model that this process meets.
chosen = "keras"


def adopt_for(build: Callable[[], Any]) -> None:
    """Where there are two, only a call of the workload function shows its Keras. Its errors are told later."""
    if importlib.util.find_spec("tf_keras") and "sweeps.training.compat" not in sys.modules:
        with contextlib.suppress(Exception):
            adopt(build()[0])


def adopt(model: Any) -> None:
    global chosen
    own = "tf_keras" if isinstance(model, getattr(sys.modules.get("tf_keras"), "Model", ())) else "keras"
    if own != chosen and "sweeps.training.compat" in sys.modules:
        raise InputError(f"This process has worked on a model of `{chosen}`. Use another process for one of `{own}`.")
    chosen = own
