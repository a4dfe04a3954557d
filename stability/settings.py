"""The table of settings. Flags, config keys, columns, axes and MLflow's parameters are all drawn from it."""

import math
from dataclasses import dataclass
from typing import Literal

ClipMode = Literal["global_norm", "norm", "value"]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What one setting is. Each is positive, and is swept on a log scale."""

    name: str
    meaning: str
    metavar: str  # stands for its value in a command's help
    whole: bool = False
    can_be_off: bool = False
    usual: tuple[float, ...] = ()  # the values or range that a sweep takes by default; without any it measures them


LEARNING_RATE, BATCH_SIZE, INIT_SCALE, CLIP = SETTINGS = (
    Setting(name="learning_rate", meaning="The learning rate, or a schedule's peak.", metavar="RATE"),
    Setting(name="batch_size", meaning="Examples per step.", metavar="N", whole=True, usual=(8, 32, 128)),
    Setting(name="init_scale", meaning="Multiplies the random initial weights.", metavar="FACTOR", usual=(0.25, 4.0)),
    Setting(name="clip", meaning="The gradient clipping threshold, or off.", metavar="THRESHOLD", can_be_off=True),
)
SETTING_NAMES = tuple(setting.name for setting in SETTINGS)
# A slice is one choice of these. Within a slice only the learning rate varies.
SLICE_NAMES = SETTING_NAMES[1:]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One choice of the four settings. A `clip` of None means that clipping is off."""

    learning_rate: float
    batch_size: int
    init_scale: float = 1.0
    clip: float | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name} {show(getattr(self, name))}" for name in SETTING_NAMES)


def show(value: float | None) -> str:
    """A setting as a person would type it."""
    if value is None:
        return "off"
    return str(value) if isinstance(value, int) else f"{value:.3g}"


def round_down(value: float) -> float:
    """The largest number of two significant digits that is at most `value`."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.floor(value / unit + 1e-9) * unit:.2g}")
