"""A saved .keras model with an .npz of data, as a workload."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sweeps.errors import InputError
from sweeps.training.compat import keras

# The names that an .npz may give its arrays. `x_train` is how Keras's own data sets are saved.
ARRAY_NAMES = {"x": ("x", "x_train"), "y": ("y", "y_train"), "sample_weight": ("sample_weight",)}


def saved_model_workload(model_file: Path, data_file: Path) -> Callable[[], tuple[keras.Model, dict[str, Any]]]:
    data = _read_arrays(data_file)

    def build() -> tuple[keras.Model, dict[str, Any]]:
        try:
            return keras.saving.load_model(model_file, safe_mode=True), data
        except Exception as error:
            cause = str(error).strip().split(". ")[0][:300]
            raise InputError(
                f"{model_file} does not load in Keras's safe mode ({type(error).__name__}: {cause}). "
                "If it holds custom code that you trust, load it in a `build` function and sweep that."
            ) from error

    return build


def _read_arrays(path: Path) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except Exception as error:
        raise InputError(
            f"{path} is not an .npz of plain arrays ({type(error).__name__}). Save it with `np.savez(path, x=x, y=y)`."
        ) from None
    data: dict[str, Any] = {}
    for role, names in ARRAY_NAMES.items():
        whole = [array for key, array in arrays.items() if key.lower() in names]
        parts = {key.partition("/")[2]: array for key, array in arrays.items() if key.lower().startswith(f"{role}/")}
        if len(whole) + bool(parts) > 1:
            raise InputError(f"{path} holds more than one `{role}` among {', '.join(arrays)}. Keep one.")
        if whole or parts:
            data[role] = whole[0] if whole else parts
    if "x" not in data:
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'nothing'}. Name the arrays `x` and `y`, "
            "or `x/NAME` and `y/NAME` for a model with several inputs or outputs."
        )
    return data
