"""Every key of a config, and the values that it takes."""

import difflib
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    create_model,
    model_validator,
)

from stability.comparison import MIN_SEEDS
from stability.settings import (
    FIXED_SETTINGS,
    LEARNING_RATE,
    OPTIMIZER,
    WARMUP,
    Arguments,
    ClipMode,
    Setting,
    as_fields,
    setting_named,
)
from stability.space import Axis
from sweeps import values
from sweeps.config.document import Problem
from sweeps.errors import InputError
from sweeps.system.credentials import public_uri

# Past these a sweep outgrows the driver's memory, and the number is more likely a slip than a plan.
MAX_BURSTS = 100_000
MAX_STEPS = 100_000
MAX_CONFIRM_SEEDS = 1_000
MAX_WORKERS = 1_024
MAX_SEED = 2**31 - 1
# Under this many steps a burst has no end to compare with its start.
MIN_STEPS = 5
# Each length of warm-up is compiled by itself, so a range stands for its ends and a few lengths this factor apart.
WARMUP_FACTOR, MIN_WARMUP_STEPS = 4, 8
# The bursts of a sweep cannot map more of the optimizer's arguments at once.
MAX_ARGUMENTS = 4


def _whole(low: int, high: int) -> BeforeValidator:
    return BeforeValidator(lambda value: values.whole(value, low=low, high=high))


def _word(value: Any) -> Any:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _arguments(value: Any) -> Any:
    """A script's arguments: one line as a shell would split it, or a list."""
    return (
        shlex.split(value)
        if isinstance(value, str)
        else [str(one) for one in value]
        if isinstance(value, list | tuple)
        else value
    )


def without_login(requirements: tuple[str, ...]) -> tuple[str, ...]:
    """Requirements are stored, and every user of a cluster can read them."""
    for requirement in requirements:
        literal = re.sub(r"://(git|([\w.-]+:)?\$\{\w+\}(:\$\{\w+\})?)@", "://", requirement)
        if public_uri(literal) != literal.rstrip("?&"):
            raise ValueError("a URL holds a password or token; write ${NAME} in its place, and set NAME on each node")
    return requirements


Positive = Annotated[float, BeforeValidator(values.positive)]
Number = Annotated[float, BeforeValidator(values.number)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Word = BeforeValidator(_word)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_default(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {k: v for k, v in given.items() if v is not None or k == "clip" or k not in cls.model_fields}


class _Range(_Section):
    low: Number
    high: Number
    off: bool = False

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"the range is reversed: low {self.low:g} is above high {self.high:g}; swap them")
        return self


def _axis(setting: Setting, given: Any) -> Axis:
    read = partial(values.setting_value, setting)
    if isinstance(given, Axis):
        return given
    if isinstance(given, Mapping):
        ends: Any = Annotated[float, BeforeValidator(values.positive if setting.can_be_off else read)]
        span = create_model("Range", __base__=_Range, low=(ends, ...), high=(ends, ...)).model_validate(given)
        if span.off and not setting.can_be_off:
            raise ValueError("only clip can be off; remove `off`")
        axis = Axis.between(read(span.low) or span.low, read(span.high) or span.high, off=span.off)
        if setting is WARMUP:
            shorter = (int(axis.high) // WARMUP_FACTOR**power for power in range(1, 4))
            return Axis.of(*map(int, axis.points), *(n for n in shorter if n > axis.low and n >= MIN_WARMUP_STEPS))
        # A range of whole numbers stands for its ends and the powers of two between them.
        powers = (2**power for power in range(32) if axis.low < 2**power < axis.high)
        return Axis.of(*axis.points, *powers) if setting.whole else axis
    if not isinstance(given, list | tuple):
        return Axis.of(read(given))
    if not given:
        raise ValueError("the list is empty; give at least one value, or leave the key out")
    if setting is LEARNING_RATE and len(given) > 1:
        raise ValueError("a list of rates cannot hold an edge; write a range such as {low: 1e-4, high: 10}")
    one: Any = Annotated[Any, PlainValidator(lambda value: read(value))]
    return Axis.of(*TypeAdapter(list[one]).validate_python(given))


def _typed_axis(axis: Axis) -> Any:
    return {"low": axis.low, "high": axis.high, "off": axis.off} if axis.continuous else axis.grid()


def _axis_field(setting: Setting) -> Any:
    read, write = (
        PlainValidator(lambda given: _axis(setting, given)),
        PlainSerializer(_typed_axis, when_used="unless-none"),
    )
    return Annotated[Axis | None, read, write], None


def _argument_axes(given: Any) -> Arguments | None:
    if not isinstance(given, Mapping) or not all(str(name).isidentifier() for name in given):
        raise ValueError("expected arguments of the optimizer, such as `optimizer.momentum: {low: 0, high: 0.99}`")
    if len(given) > MAX_ARGUMENTS:
        raise ValueError(f"at most {MAX_ARGUMENTS} of the optimizer's arguments fit into one sweep; remove some")
    axes: dict[str, Axis] = {}
    for name, typed in given.items():  # As an entry of a mapping, each one's problems are reported under its name.
        kind, _ = _axis_field(setting_named(OPTIMIZER + name))
        axes |= TypeAdapter(dict[str, kind]).validate_python({name: typed})  # type: ignore[valid-type]
    return Arguments(axes) or None


class _Space(_Section):
    """The ranges that the user chose, one key for each setting. None leaves a range to the sweep."""

    optimizer: Annotated[
        dict[str, Axis] | None,
        PlainValidator(_argument_axes),
        PlainSerializer(lambda axes: {name: _typed_axis(axis) for name, axis in axes.items()}, when_used="unless-none"),
    ] = None

    @model_validator(mode="before")
    @classmethod
    def _dotted_is_nested(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or not isinstance(nested := given.get("optimizer") or {}, Mapping):
            return given
        folded = as_fields({str(name): value for name, value in given.items()}, nested)
        return folded | {"optimizer": {name: one for name, one in folded["optimizer"].items() if one is not None}}

    @property
    def axes(self) -> dict[str, Axis]:
        fixed = {setting.name: axis for setting in FIXED_SETTINGS if (axis := getattr(self, setting.name))}
        return fixed | Arguments(self.optimizer or {}).named()

    def with_axes(self, axes: Mapping[str, Axis]) -> Self:
        return self.model_validate(self.axes | dict(axes))


SpaceConfig: Any = create_model("SpaceConfig", __base__=_Space, **{s.name: _axis_field(s) for s in FIXED_SETTINGS})


def _children(value: Any) -> int | Literal["all"]:
    return "all" if _word(value) == "all" else values.whole(value, low=0, high=MAX_BURSTS)


def _enough_to_compare(seeds: int) -> int:
    if 0 < seeds < MIN_SEEDS:
        raise ValueError(f"fewer than {MIN_SEEDS} seeds cannot show a difference; give more, or 0 to compare nothing")
    return seeds


class MlflowConfig(_Section):
    """Where and how much to log. The server itself comes from MLFLOW_TRACKING_URI."""

    experiment: str | None = None
    children: Annotated[int | Literal["all"], PlainValidator(_children)] = 200
    register_as: str | None = None


class Config(_Section):
    """A checked config. docs/config.md describes each key."""

    workload: str
    args: Annotated[tuple[str, ...], BeforeValidator(_arguments)] = ()
    fit: Annotated[int, _whole(1, 1000)] = 1
    data: str | None = None
    name: str | None = None
    space: SpaceConfig = SpaceConfig()
    clip_mode: Annotated[ClipMode | None, Word] = None
    init_weights: Texts | None = None
    constant_loss: Annotated[float | None, BeforeValidator(values.number)] = None

    bursts: Annotated[int, _whole(1, MAX_BURSTS)] = 128
    steps: Annotated[int, _whole(MIN_STEPS, MAX_STEPS)] = 200
    seed: Annotated[int, _whole(0, MAX_SEED)] = 0
    confirm_seeds: Annotated[int, _whole(0, MAX_CONFIRM_SEEDS)] = 8
    compare_seeds: Annotated[int, _whole(0, MAX_CONFIRM_SEEDS), AfterValidator(_enough_to_compare)] = 4
    remedies: bool = True
    drift_runs: Annotated[int, _whole(0, MAX_CONFIRM_SEEDS)] = 0
    jit: Annotated[Literal["auto", "xla", "graph"], Word] = "auto"
    trainer: Annotated[Literal["auto", "plain"], Word] = "auto"
    sampler: Annotated[Literal["edge", "sobol"], Word] = "edge"

    diagnose_seconds: Positive = 60.0
    ignore_findings: bool = False

    workers: Annotated[int | None, _whole(1, MAX_WORKERS)] = None
    workers_per_gpu: Annotated[int, _whole(0, 64)] = 1
    burst_timeout_seconds: Positive = 1800.0
    time_budget_seconds: Positive | None = None
    requirements: Annotated[Texts, AfterValidator(without_login)] = ()
    mlflow: MlflowConfig = MlflowConfig()

    def as_typed(self) -> dict[str, Any]:
        """Plain JSON values that read back as this config."""
        return self.model_dump(mode="json", exclude_none=True)


def with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    """A config with other values for some keys. None leaves a key as it is."""
    try:
        return Config.model_validate(config.as_typed() | {k: v for k, v in changes.items() if v is not None})
    except ValidationError as error:
        raise InputError(" ".join(f"{p.location[0]}: {p.message}." for p in problems_of(error))) from None


_SECTIONS: dict[str, type[BaseModel]] = {"": Config, "space": SpaceConfig, "mlflow": MlflowConfig}
# What people call a key, where that is too unlike its name for a spelling match.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "rate": "learning_rate",
    "min": "low",
    "max": "high",
    "trials": "bursts",
    "warmup": "warmup_steps",
}

_USUAL_ARGUMENTS = ("momentum", "beta_1", "beta_2", "epsilon", "rho", "weight_decay")


def problems_of(error: ValidationError) -> list[Problem]:
    """Pydantic's errors in our words."""
    problems = []
    for found in error.errors():
        location, kind = tuple(found["loc"]), found["type"]
        if kind == "extra_forbidden":
            message = _unknown_key(location)
        elif kind == "missing":
            message = "is missing" + ("; add `workload: train.py:build`" if location == ("workload",) else "; add it")
        elif kind == "value_error":
            message = str(found["ctx"]["error"])
        elif kind == "model_type":
            message = f"expected `key: value` entries, got {values.quoted(found['input'])}"
        else:
            message = f"{found['msg'].replace('Input should be', 'expected')}, got {values.quoted(found['input'])}"
        problems.append(Problem(location, message))
    return problems


def _unknown_key(location: tuple[str | int, ...]) -> str:
    section, key = ".".join(map(str, location[:-1])), str(location[-1])
    known = list(_SECTIONS.get(section, _Range).model_fields)
    key = _OTHER_NAMES.get(key, key)
    for name, model in _SECTIONS.items():
        if key in model.model_fields and key not in known:
            return f"unknown key here; did you mean `{key}` " + (f"under `{name}:`?" if name else "at the top level?")
    if section == "space" and key in _USUAL_ARGUMENTS:
        return f"unknown key; did you mean `{OPTIMIZER}{key}`?"
    return f"unknown key; {did_you_mean(key, known)}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(word, known, n=1)
    return f"did you mean `{close[0]}`?" if close else f"the choices are {', '.join(known)}."
