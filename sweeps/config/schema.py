"""Every key of a config, and the values that it takes."""

import difflib
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    PlainValidator,
    ValidationError,
    model_validator,
)

from stability.comparison import MIN_SEEDS
from stability.settings import (
    OPTIMIZER,
    SETTING_NAMES,
    ClipMode,
)
from sweeps import values
from sweeps.config.document import Mistake
from sweeps.config.space import ConfigSection, Range, SpaceConfig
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
# A quick sweep has this many bursts, and its opening checks train for at most this many steps at rate 0. With the usual
# steps that makes under 4,000.
QUICK_BURSTS, QUICK_CHECK_STEPS = 18, 150
# Unless the bursts or their steps are given, there are up to this many, and most are short, with this patience.
MIXED_BURSTS, SHORT_STEPS = 256, 70
# Such a search and the opening checks make at most the steps of this many full bursts.
SEARCH_WORTH = 55
# Unless their seeds are given, all long runs together get the steps of this many full bursts.
LONG_RUNS_WORTH = 20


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
Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Word = BeforeValidator(_word)


def _children(value: Any) -> int | Literal["all"]:
    return "all" if _word(value) == "all" else values.whole(value, low=0, high=MAX_BURSTS)


def _enough_to_compare(seeds: int) -> int:
    if 0 < seeds < MIN_SEEDS:
        raise ValueError(f"fewer than {MIN_SEEDS} seeds cannot show a difference; give more, or 0 to compare nothing")
    return seeds


def _above_one(factor: float) -> float:
    if factor <= 1:
        raise ValueError("expected a factor above 1, such as 1.1 for an edge that is known within a tenth")
    return factor


class MlflowConfig(ConfigSection):
    """Where and how much to log. The server itself comes from MLFLOW_TRACKING_URI."""

    experiment: str | None = None
    children: Annotated[int | Literal["all"], PlainValidator(_children)] = 200
    register_as: str | None = None


class Config(ConfigSection):
    """A checked config. docs/config.md describes each key."""

    workload: str
    args: Annotated[tuple[str, ...], BeforeValidator(_arguments)] = ()
    fit: Annotated[int | None, _whole(1, 1000)] = None
    allow_writes: bool = False
    data: str | None = None
    name: str | None = None
    space: SpaceConfig = SpaceConfig()
    clip_mode: Annotated[ClipMode | None, Word] = None
    init_weights: Texts | None = None
    constant_loss: Annotated[float | None, BeforeValidator(values.number)] = None

    quick: bool = False
    bursts: Annotated[int, _whole(1, MAX_BURSTS)] = 128
    steps: Annotated[int, _whole(MIN_STEPS, MAX_STEPS)] = 200
    short_steps: Annotated[int, _whole(0, MAX_STEPS)] = 0
    precision: Annotated[Positive, AfterValidator(_above_one)] = 1.1
    seed: Annotated[int, _whole(0, MAX_SEED)] = 0
    confirm_seeds: Annotated[int, _whole(0, MAX_CONFIRM_SEEDS)] = 8
    compare_seeds: Annotated[int, _whole(0, MAX_CONFIRM_SEEDS), AfterValidator(_enough_to_compare)] = 4
    long_run_steps: Annotated[int, _whole(0, MAX_STEPS * MAX_CONFIRM_SEEDS)] = 0
    remedies: bool = False
    drift_runs: Annotated[int, _whole(0, MAX_CONFIRM_SEEDS)] = 0
    jit: Annotated[Literal["auto", "xla", "graph"], Word] = "auto"
    trainer: Annotated[Literal["auto", "plain"], Word] = "auto"
    sampler: Annotated[Literal["edge", "sobol"], Word] = "edge"

    diagnose_seconds: Positive = 60.0
    ignore_findings: bool = False

    workers: Annotated[int | None, _whole(1, MAX_WORKERS)] = None
    workers_per_gpu: Annotated[int, _whole(0, 64)] = 1
    autoscale: bool = False
    burst_timeout_seconds: Positive = 1800.0
    time_budget_seconds: Positive | None = None
    requirements: Annotated[Texts, AfterValidator(without_login)] = ()
    mlflow: MlflowConfig = MlflowConfig()

    @model_validator(mode="wrap")
    @classmethod
    def _spending(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        """A number that was asked for is kept to. Where none was, the sweep spends by what a run can tell."""
        config = validate(given)
        asked, chosen = config.model_fields_set, dict[str, int]()
        # A few full bursts could not follow further settings, and after a warm-up a blow-up takes long to show.
        is_usual = config.sampler == "edge" and not config.quick and config.space.axes.keys() <= set(SETTING_NAMES)
        if is_usual and asked.isdisjoint(("bursts", "steps")) and (config.short_steps or "short_steps" not in asked):
            chosen |= {"short_steps": SHORT_STEPS, "bursts": MIXED_BURSTS}
        if asked.isdisjoint(("confirm_seeds", "compare_seeds")):
            chosen["long_run_steps"] = LONG_RUNS_WORTH * config.steps
        if config.short_steps and not MIN_STEPS <= config.short_steps < config.steps:
            raise ValueError(f"`short_steps` must be 0, or at least {MIN_STEPS} and fewer than `steps`")
        open_keys = {name: value for name, value in chosen.items() if name not in asked}
        vars(config).update(open_keys | (config._only_the_rate() if config.quick else {}))
        return config

    def _only_the_rate(self) -> dict[str, Any]:
        usual = {name: v for name, v in (("bursts", QUICK_BURSTS), ("workers", 1)) if name not in self.model_fields_set}
        kept = {name: axis for name, axis in self.space.axes.items() if axis.pinned or name == "learning_rate"}
        fixed = {"confirm_seeds": 0, "remedies": False, "short_steps": 0, "space": SpaceConfig.model_validate(kept)}
        return usual | fixed

    @property
    def bursts_worth(self) -> int:
        """How many full bursts have the steps that the search may make."""
        return min(SEARCH_WORTH, self.bursts) if self.short_steps else self.bursts

    def as_typed(self) -> dict[str, Any]:
        """Plain JSON values that read back as this config."""
        return self.model_dump(mode="json", exclude_none=True)


def with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    """A config with other values for some keys. None leaves a key as it is. Further `bursts` are all full ones."""
    given = {key: value for key, value in changes.items() if value is not None}
    try:
        return Config.model_validate(config.as_typed() | ({"short_steps": 0} if "bursts" in given else {}) | given)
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


def problems_of(error: ValidationError) -> list[Mistake]:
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
        problems.append(Mistake(location, message))
    return problems


def _unknown_key(location: tuple[str | int, ...]) -> str:
    section, key = ".".join(map(str, location[:-1])), str(location[-1])
    known = list(_SECTIONS.get(section, Range).model_fields)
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
