"""Numbers and settings as people type them, in a config, a flag or a keyword."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from stability.settings import FIXED_SETTINGS, OPTIMIZER, WARMUP, Scale, Setting, setting_named
from sweeps.errors import InputError

OFF_WORDS = ("off", "none", "null", "no", "false", "~")
MAX_WHOLE_SETTING = 2**24
# Every run makes its whole warm-up, so a longer one is more likely a slip than a plan.
MAX_WARMUP_STEPS = 100_000
# Settings become float32 tensors, in which anything outside this range is zero or infinite.
SMALLEST, LARGEST = 1e-30, 1e30


def quoted(value: Any) -> str:
    """A user's value for a message, cut to one short line."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError(f"expected a number, got {quoted(value)}")
    if isinstance(value, str):
        value = value.strip().replace("\N{MINUS SIGN}", "-")
        if re.fullmatch(r"[-+]?\d*,[\d,]+([eE][-+]?\d+)?", value):
            raise ValueError(
                f"{quoted(value)} has a comma; write a decimal point, no thousands separator, and a space between items"
            )
    try:
        result = float(value.lower().replace(".nan", "nan").replace(".inf", "inf") if isinstance(value, str) else value)
    except (ValueError, OverflowError):
        raise ValueError(f"expected a number such as 0.001 or 1e-3, got {quoted(value)}") from None
    if not math.isfinite(result):
        raise ValueError(f"expected a finite number, got {quoted(value)}")
    return result


def positive(value: Any) -> float:
    result = number(value)
    if result <= 0:
        raise ValueError(f"expected a number above 0, got {quoted(value)}")
    if not SMALLEST <= result <= LARGEST:
        raise ValueError(f"expected a number from {SMALLEST:g} to {LARGEST:g}, got {quoted(value)}")
    return result


def whole(value: Any, *, low: int, high: int) -> int:
    result = number(value)
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value.strip()):
        raise ValueError(f"{quoted(value)} is ambiguous; write a whole number without separators")
    if not result.is_integer() or not low <= result <= high:
        raise ValueError(f"expected a whole number from {low:,} to {high:,}, got {quoted(value)}")
    return int(result)


def setting_value(setting: Setting, value: Any) -> float | None:
    if setting is WARMUP:
        return whole(value, low=0, high=MAX_WARMUP_STEPS)
    if setting.scale is Scale.COMPLEMENT:
        if not setting.scale.allows(result := number(value)):
            raise ValueError(f"expected a number from 0 up to, but not including, 1; got {quoted(value)}")
        return result
    if setting.scale is Scale.FROM_ZERO and number(value) <= 0:
        if number(value) < 0:
            raise ValueError(f"expected 0 or a number above it, got {quoted(value)}")
        return 0.0
    if not setting.can_be_off:
        return whole(value, low=1, high=MAX_WHOLE_SETTING) if setting.whole else positive(value)
    if value is None or value is False or (isinstance(value, str) and value.strip().lower() in OFF_WORDS):
        return None
    try:
        return positive(value)
    except ValueError as error:
        raise ValueError(f"{error}; for no clipping write `off`") from None


def risk(value: Any) -> float:
    if not 0 < (result := number(value)) < 1:
        raise ValueError(f"expected a chance between 0 and 1, such as 0.05 for 5%, got {quoted(value)}")
    return result


def read_named(given: Mapping[str, Any]) -> dict[str, Any]:
    """Read settings (and `risk`) by name; an InputError names the one that is wrong.

    `optimizer={"momentum": 0.9}` stands for `optimizer.momentum`, which is no Python name.
    """
    flat = dict(given)
    if isinstance(flat.get("optimizer"), Mapping):
        flat.update({OPTIMIZER + name: value for name, value in flat.pop("optimizer").items()})
    read = {}
    for name, value in flat.items():
        try:
            read[name] = risk(value) if name == "risk" else setting_value(setting_named(name), value)
        except KeyError:
            choices = ", ".join([*(setting.name for setting in FIXED_SETTINGS), f"{OPTIMIZER}NAME", "risk"])
            raise InputError(f"There is no setting `{name}`; the choices are {choices}.") from None
        except ValueError as error:
            raise InputError(f"{name}: {error}.") from None
    return read
