"""The optimizer's numeric arguments, and a stand-in for one that changes between bursts without a new trace."""

import inspect
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from stability.settings import OPTIMIZER, setting_named
from sweeps.errors import InputError
from sweeps.training import internals
from sweeps.training.compat import KERAS_2, keras

# These are settings of their own, or count something.
OTHERS = re.compile(r"^(learning_rate|lr|loss_scale_factor|(global_)?clip(norm|value))$|_(steps|frequency)$")


def numeric_arguments(optimizer: Any) -> dict[str, float]:
    """The arguments of its constructor that can be swept, with their values."""
    constructors = (kind.__init__ for kind in type(optimizer).__mro__ if "__init__" in vars(kind))  # type: ignore[misc]
    found = {}
    for name in dict.fromkeys(name for one in constructors for name in inspect.signature(one).parameters):
        if OTHERS.search(name) or (name.startswith("ema_") and not getattr(optimizer, "use_ema", False)):
            continue
        value: Any = getattr(optimizer, name, "absent")
        if isinstance(value, tf.Variable):  # of a legacy optimizer
            value = float(f"{value.numpy():.7g}")
        elif isinstance(value, Live):
            value = value.value
        value = 0.0 if name == "weight_decay" and value is None else value
        if type(value) in (int, float) and setting_named(OPTIMIZER + name).scale.allows(value):
            found[name] = float(value)
    if KERAS_2 and isinstance(optimizer, keras.optimizers.legacy.Optimizer) and not found.get("momentum"):
        found.pop("momentum", None)  # Its constructor has already decided that there is none.
    return found


def refuse_unknown(optimizer: Any, names: Iterable[str]) -> None:
    for name in names:
        if name not in (known := numeric_arguments(optimizer)):
            raise InputError(
                f"{OPTIMIZER}{name}: {type(optimizer).__name__} has no numeric argument `{name}` that can be set. "
                f"It has {', '.join(OPTIMIZER + one for one in known)}."
            )


def set_argument(model: keras.Model, name: str, value: "float | Live") -> None:
    """It takes effect only if the step is traced afterwards."""
    optimizer = internals.inner_optimizer(model)
    # Keras makes no state for a momentum of 0.
    lacks_state = name == "momentum" and value != 0 and internals.is_built(optimizer) and optimizer.momentum == 0
    setattr(optimizer, name, value)
    if lacks_state:
        internals.build_again(optimizer, model.trainable_variables)


def make_live(model: keras.Model, name: str) -> "Live":
    optimizer = internals.inner_optimizer(model)
    value, held = numeric_arguments(optimizer)[name], getattr(optimizer, name)
    if isinstance(held, tf.Variable):
        live = Live(held, value)
        live.was_read = True
    else:
        live = Live(tf.Variable(value, dtype=tf.float64), value)
        set_argument(model, name, live)
    return live


def _arithmetic(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: "Formula", other: Any) -> Any:
        def applied(own: Any, another: Any) -> Any:
            return operation(another, own) if reflected else operation(own, another)

        if isinstance(other, Formula):
            return Formula(lambda: applied(self.tensor(), other.tensor()), lambda: applied(float(self), float(other)))
        if isinstance(other, int | float):
            return Formula(lambda: applied(self.tensor(), float(other)), lambda: applied(float(self), other))
        return applied(tf.cast(self.tensor(), other.dtype), other)

    return method


def _comparison(operation: Callable[[Any, Any], bool]) -> Any:
    return lambda self, other: operation(self.compared_with(other), other)


class Formula:
    """Acts as a Python float does in an optimizer's code, but enters the graph as a function of variables.

    Arithmetic stays in float64 until it meets a tensor, since `1 - beta_2` would lose its digits in float32.
    """

    dtype = "float32"  # Keras asks for it, and would take a float for this.

    def __init__(self, tensor: Callable[[], tf.Tensor], number: Callable[[], float]) -> None:
        self.tensor, self._number = tensor, number

    def __float__(self) -> float:
        return self._number()

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def compared_with(self, other: Any) -> float:
        return float(self)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, reflected=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = object.__hash__


class Live(Formula):
    """One argument, whose `value` the `variable` holds too. It notes if a trace takes the plain number."""

    def __init__(self, variable: tf.Variable, value: float) -> None:
        super().__init__(self._read, self._take)
        self.variable, self.value, self.was_read = variable, value, False
        self._taken: set[float] = set()

    def compared_with(self, other: Any) -> float:
        """Optimizers compare with 0 only to skip a term that would be 0, so the term is always kept."""
        return 1.0 if isinstance(other, int | float) and other == 0 else float(self)

    def choose(self, value: float) -> bool:
        """Set the plain number. Returns whether a trace holds another, and the caller must drop its traces."""
        self.value, stale = value, bool(self._taken - {value})
        self._taken &= {value}
        return stale

    def _read(self) -> tf.Tensor:
        self.was_read = True
        return self.variable.read_value()

    def _take(self) -> float:
        self.was_read = True
        if not tf.executing_eagerly():
            self._taken.add(self.value)
        return self.value


tf.register_tensor_conversion_function(
    Formula, lambda formula, dtype=None, name=None, as_ref=False: tf.cast(formula.tensor(), dtype or tf.float32)
)
