"""How an own loop is called, and which settings its signature states."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stability import Settings
from stability.settings import OPTIMIZER, SETTING_NAMES, WARMUP
from sweeps.config import Config
from sweeps.errors import InputError

# Where bracketing starts, and what `check` assumes, unless the loop's parameters have defaults.
USUAL = Settings(learning_rate=1e-3, batch_size=32)


class LoopSettings(dict[str, Any]):
    """What a loop's `settings` parameter gets: `settings.clip` and `settings["clip"]` both work.

    `optimizer.momentum` is `settings.momentum` too. `warmup_steps` can always be read, and reading it is noted.
    """

    warmup_was_read = False

    def __getitem__(self, name: str) -> Any:
        if name == WARMUP.name:
            self.warmup_was_read = True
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


class LoopCall:
    """A loop's parameters are `(settings, seed, steps)`, or the settings by name in place of the first."""

    def __init__(self, function: Callable[..., Any], config: Config) -> None:
        self._function, self._signature = function, inspect.signature(function)
        self._parameters = parameters = self._signature.parameters
        self._by_name = any(name in parameters for name in SETTING_NAMES)
        self._given = LoopSettings()
        self.name = getattr(function, "__name__", "the loop")

        defaults = {name: one.default for name, one in parameters.items() if one.default is not one.empty}
        warmup = defaults.pop(WARMUP.name, 0)
        counts_steps = type(warmup) is int and warmup >= 0
        self._gets_warmup = WARMUP.name in config.space.axes or (WARMUP.name in parameters and counts_steps)
        others = (name for name in defaults if name not in (*SETTING_NAMES, "seed", "steps"))
        self.arguments = {name: float(defaults[name]) for name in others if type(defaults[name]) in (int, float)}
        # A swept argument that the loop gives no default starts from the lowest swept value.
        swept = {name: self.arguments.get(name, axis.low) for name, axis in (config.space.optimizer or {}).items()}
        self.usual = replace(USUAL, warmup_steps=warmup if counts_steps else 0, optimizer=swept)
        stated = {name: defaults[name] for name in SETTING_NAMES if defaults.get(name)}
        self.own = self.usual.changed(stated)
        self.stated = {*stated, WARMUP.name, *(OPTIMIZER + name for name in self.arguments)}
        self.stated |= {"clip"} if defaults.get("clip", "absent") is None else set()
        try:
            self._bind(self.usual, 0, 1)
        except TypeError as error:
            raise InputError(
                f"`{self.name}` is a loop, and cannot be called as one ({error}). "
                f"Write it as `def {self.name}(settings, seed, steps):` and yield each step's loss."
            ) from None

    def __call__(self, settings: Settings, seed: int, steps: int) -> Any:
        arguments = self._bind(settings, seed, steps)
        return self._function(*arguments.args, **arguments.kwargs)

    @property
    def takes_warmup(self) -> bool:
        """Known once the loop has run."""
        return self._gets_warmup or self._given.warmup_was_read

    def is_given(self, parameter: str) -> bool:
        """Whether a setting reaches the loop, by this name."""
        any_keyword = any(one.kind is one.VAR_KEYWORD for one in self._parameters.values())
        return not self._by_name or parameter in self._parameters or any_keyword

    def _bind(self, settings: Settings, seed: int, steps: int) -> inspect.BoundArguments:
        named = {"seed": seed, "steps": steps}
        warmup = {WARMUP.name: settings.warmup_steps} if self._gets_warmup else {}
        self._given = LoopSettings(settings.named() | warmup)
        keywords = {name.removeprefix(OPTIMIZER): value for name, value in self._given.items()}
        if self._by_name:
            return self._signature.bind(**{n: value for n, value in keywords.items() if self.is_given(n)}, **named)
        keywords = {name: value for name, value in keywords.items() if name in self._parameters}
        if named.keys() <= self._parameters.keys():
            return self._signature.bind(self._given, **named, **keywords)
        return self._signature.bind(self._given, seed, steps, **keywords)
