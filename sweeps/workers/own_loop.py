"""Sweep a hand-written loop: a generator that takes settings, a seed and a step count, and yields losses."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stability import Settings, Trace
from stability.diagnosis import Diagnosis
from stability.outcome import above
from stability.settings import OPTIMIZER, SETTING_NAMES, WARMUP, Scale, setting_named
from stability.space import Floats
from sweeps.config import Config
from sweeps.errors import InputError
from sweeps.project.numeric_guards import reports_non_finite
from sweeps.project.workload import users_code
from sweeps.tasks import STOP_RULE_STEPS, WARMUP_RULE, Burst, Diagnose, Profile, StopRule
from sweeps.workers.loop_checks import diagnose_loop

# Where bracketing starts, and what `check` assumes, unless the loop's parameters have defaults.
USUAL = Settings(learning_rate=1e-3, batch_size=32)
# Whether a setting takes effect shows within a few steps, even behind a warm-up that starts at zero.
EFFECT_STEPS = 20
# A threshold that any gradient exceeds.
TINY_CLIP = 1e-12
# A loop that crashes at its own rate is tried at this share of it before it is refused.
GENTLE_SHARE = 1e-3
# A loop that exits after its loss has grown this many times has noticed a blow-up.
BLOWN_UP_FACTOR = 2.0


class LoopExited(RuntimeError):
    """A loop called `sys.exit`, for a reason that its losses do not show."""


class LoopSettings(dict[str, Any]):
    """What a loop's `settings` parameter gets: `settings.clip` and `settings["clip"]` both work.

    `optimizer.momentum` is `settings.momentum` too. `warmup_steps` can always be read, and reading it is noted.
    """

    _reads_warmup = False

    def __getitem__(self, name: str) -> Any:
        if name == WARMUP.name:
            self._reads_warmup = True
            return super().get(name, 0)
        if name == "optimizer":
            return LoopSettings({n.removeprefix(OPTIMIZER): v for n, v in self.items() if n.startswith(OPTIMIZER)})
        return super().__getitem__(OPTIMIZER + name if OPTIMIZER + name in self else name)

    def get(self, name: str, default: Any = None) -> Any:
        if name == WARMUP.name and name not in self and default:
            return default  # The loop has a warm-up of its own, which is no setting unless the config lists it.
        try:
            return self[name]
        except KeyError:
            return default

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"There is no setting `{name}`; the choices are {', '.join(self)}.") from None


def is_own_loop(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    return inspect.isgeneratorfunction(function) or {"seed", "steps"} <= required


def _another(name: str, value: float) -> float:
    """A value of an extra setting that should change the first losses."""
    scale = setting_named(name).scale
    if scale is Scale.COMPLEMENT:
        return 0.5 if abs(value - 0.5) > 0.2 else 0.0
    return 2 * value + EFFECT_STEPS if scale is Scale.STEPS else 2 * value + 0.1


class LoopTrainer:
    """Runs an own loop. Its parameters are `(settings, seed, steps)`, or the settings by name in place of the first."""

    def __init__(self, function: Callable[..., Any], config: Config, stop_rule: StopRule | None = None) -> None:
        self._function, self._config, self._stop_rule = function, config, stop_rule
        self._parameters = inspect.signature(function).parameters
        self._by_name = any(name in self._parameters for name in SETTING_NAMES)
        self._name = getattr(function, "__name__", "the loop")
        numbers = {n: p.default for n, p in self._parameters.items() if type(p.default) in (int, float)}
        own_warmup = numbers.pop(WARMUP.name, None)
        self._takes_warmup = WARMUP.name in config.space.axes or (isinstance(own_warmup, int) and own_warmup >= 0)
        self._takes_warmup |= WARMUP.name in self._parameters and self._is_required(WARMUP.name)
        self._arguments = {n: float(v) for n, v in numbers.items() if n not in (*SETTING_NAMES, "seed", "steps")}
        # A swept argument that the loop gives no default starts from the lowest swept value.
        swept = {n: self._arguments.get(n, axis.low) for n, axis in (config.space.optimizer or {}).items()}
        self._usual = replace(USUAL, warmup_steps=own_warmup if isinstance(own_warmup, int) else 0, optimizer=swept)
        self._given = LoopSettings()
        try:
            self._bind(self._usual, 0, 1)
        except TypeError as error:
            raise InputError(
                f"`{self._name}` is a loop, and cannot be called as one ({error}). "
                f"Write it as `def {self._name}(settings, seed, steps):` and yield each step's loss."
            ) from None

    def find_files(self) -> None:
        """Run a step, and raise only if that misses a file: then another working directory may be the right one."""
        try:
            with users_code(f"`{self._name}`"):
                self._losses(self._usual, 1)
        except InputError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise

    def inspect(self, workers: int) -> Profile:
        defaults = {
            n: p.default for n, p in self._parameters.items() if n in SETTING_NAMES and p.default is not p.empty
        }
        own = replace(self._usual, **{name: value for name, value in defaults.items() if value})
        axes = self._config.space.axes
        base = own.changed({name: axis.nearest(own.get(name)) for name, axis in axes.items()})
        steps = min(EFFECT_STEPS, self._config.steps)
        base, losses = self._first_run(base, steps)
        # A changed batch size is smaller, which shows even where the usual one holds all the data.
        changes: dict[str, Any] = {
            **{name: 2 * (getattr(base, name) or 1) for name in SETTING_NAMES},
            "learning_rate": base.learning_rate * 1e3,
            "batch_size": base.batch_size // 4 or 2,
            "clip": TINY_CLIP,
            **{name: _another(name, base.get(name)) for name in axes if name not in SETTING_NAMES},
        }
        arguments = {n: value for n, value in own.optimizer.items() if self._is_given(n)} | self._arguments
        inert, notes = {}, ["This is an own loop, so only its losses are checked."]
        with users_code(f"`{self._name}`"):
            if not np.array_equal(losses, self._losses(base, steps), equal_nan=True):
                notes.append("The loop ignores its seed, so replays differ and an unused setting would go unnoticed.")
            for name, value in changes.items():
                unnamed = not self._is_given(name.removeprefix(OPTIMIZER))
                unchanged = unnamed or self._repeats(losses, base.changed({name: value}))
                if unchanged and name in axes and axes[name].pinned and not unnamed:
                    notes.append(f"{name} is pinned, but `{self._name}` gives the same losses whatever its value.")
                elif unchanged:
                    inert[name] = f"`{self._name}` gives the same losses whatever its value; use it in the loop"
        stated = {name for name, value in defaults.items() if value or (name == "clip" and value is None)}
        stated |= {WARMUP.name, *(OPTIMIZER + name for name in self._arguments)}
        assumed = tuple(name for name in own.named() if name not in stated and name not in inert)
        return Profile(
            own=own,
            mode="eager",
            own_loop=True,
            inert=inert,
            notes=tuple(notes),
            assumed=assumed,
            arguments=arguments,
            takes_warmup=self._takes_warmup or self._given._reads_warmup,
        )

    def _first_run(self, settings: Settings, steps: int) -> tuple[Settings, Floats]:
        """Settings at which the loop runs, and its losses there. Its own may be the very ones that crash."""
        gentle = replace(settings, learning_rate=settings.learning_rate * GENTLE_SHARE)
        try:
            with users_code(f"`{self._name}`"):
                return settings, self._losses(settings, steps)
        except InputError:
            with contextlib.suppress(Exception):
                return gentle, self._losses(gentle, steps)
            raise

    def explain(self, burst: Burst) -> Diagnosis:
        """An own loop's steps cannot be run again one by one."""
        return Diagnosis()

    def diagnose(self, task: Diagnose) -> Diagnosis:
        def train(settings: Settings, seed: int, steps: int) -> Trace:
            extras = {"warmup_steps": self._usual.warmup_steps, "optimizer": self._usual.optimizer}
            return self._train(replace(settings, **extras), seed, steps)  # type: ignore[arg-type]

        return diagnose_loop(train, self._config, task)

    def position(self, burst: Burst) -> int:
        return 0

    def seek(self, burst: Burst, position: int) -> None:
        """A loop reads its own data, so there is no stream to move."""

    def burst(self, burst: Burst) -> Trace:
        return self._run(burst, self._stop_rule)

    def confirm(self, burst: Burst) -> Trace:
        return self._run(burst)

    def compare(self, burst: Burst) -> tuple[Trace, tuple[float, ...]]:
        return self.confirm(burst), ()

    def _run(self, burst: Burst, stop_rule: StopRule | None = None) -> Trace:
        # An earlier sweep did not know of the loop's own warm-up, and left it at its default.
        settings = burst.settings
        given = settings if burst.rule >= WARMUP_RULE else replace(settings, warmup_steps=self._usual.warmup_steps)
        return replace(self._train(given, burst.seed, burst.steps, stop_rule), warmup_steps=settings.warmup_steps)

    def _is_required(self, name: str) -> bool:
        return self._parameters[name].default is inspect.Parameter.empty

    def _is_given(self, parameter: str) -> bool:
        """Whether a setting reaches the loop, by this name."""
        return not self._by_name or parameter in self._parameters or self._takes_any_keyword

    @property
    def _takes_any_keyword(self) -> bool:
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())

    def _losses(self, settings: Settings, steps: int) -> Floats:
        return self._train(settings, self._config.seed, steps).losses

    def _repeats(self, losses: Floats, settings: Settings) -> bool:
        """Whether other settings give these same finite losses. If they make the loop raise, they took effect."""
        with contextlib.suppress(Exception):
            steps = min(EFFECT_STEPS, self._config.steps)
            return bool(np.isfinite(losses).all()) and np.array_equal(losses, self._losses(settings, steps))
        return False

    def _bind(self, settings: Settings, seed: int, steps: int) -> Any:
        signature = inspect.signature(self._function)
        named = {"seed": seed, "steps": steps}
        self._given = LoopSettings(
            settings.named() | ({WARMUP.name: settings.warmup_steps} if self._takes_warmup else {})
        )
        keywords = {name.removeprefix(OPTIMIZER): value for name, value in self._given.items()}
        if self._by_name:
            return signature.bind(**{n: v for n, v in keywords.items() if self._is_given(n)}, **named)
        keywords = {name: value for name, value in keywords.items() if name in self._parameters}
        if named.keys() <= self._parameters.keys():
            return signature.bind(self._given, **named, **keywords)
        return signature.bind(self._given, seed, steps, **keywords)

    def _train(self, settings: Settings, seed: int, steps: int, stop_rule: StopRule | None = None) -> Trace:
        arguments = self._bind(settings, seed, steps)
        rows: list[tuple[float, ...]] = []
        with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
            try:
                loop = iter(self._function(*arguments.args, **arguments.kwargs))
                stack.callback(getattr(loop, "close", lambda: None))
                for yielded in itertools.islice(loop, steps):
                    rows.append(self._numbers(yielded))
                    if not all(map(math.isfinite, rows[-1])):
                        break
                    if stop_rule and len(rows) % STOP_RULE_STEPS == 0 and stop_rule(np.array([row[0] for row in rows])):
                        break
                else:
                    if len(rows) < steps:
                        raise InputError(
                            f"`{self._name}` yielded {len(rows)} losses, and {steps} steps were asked for. "
                            "Yield once per step, and repeat the data until `steps` are done."
                        )
            except (OverflowError, FloatingPointError):
                rows.append((math.inf,))  # how plain Python numbers diverge
            except SystemExit as stop:
                grew = bool(rows) and above(rows[-1][0], min(row[0] for row in rows[:2]), BLOWN_UP_FACTOR)
                if not (stop.code and (grew or reports_non_finite(ValueError(stop.code)))):
                    raise LoopExited(f"`{self._name}` called sys.exit({stop.code!r}) at step {len(rows)}.") from stop
                rows.append((math.inf,))
            except Exception as error:
                if not reports_non_finite(error):
                    raise
                rows.append((math.nan,))
        losses = np.array([row[0] for row in rows])
        if any(len(row) == 1 for row in rows):
            return Trace(losses=losses)
        norms = np.array([row[1] for row in rows])
        return Trace(losses=losses, gradient_norms=norms, clip_size=float(np.median(norms)))

    def _numbers(self, yielded: Any) -> tuple[float, ...]:
        try:
            return tuple(map(float, yielded[:2] if isinstance(yielded, tuple) and yielded else [yielded]))
        except (TypeError, ValueError):
            raise InputError(
                f"`{self._name}` yielded a {type(yielded).__name__}. Yield one number per step, the loss, "
                "or the pair (loss, gradient norm)."
            ) from None
