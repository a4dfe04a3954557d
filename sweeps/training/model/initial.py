"""Tell freshly drawn weights from constant and loaded ones, and draw them again for each seed.

A loaded weight still names its initializer, and a `build` may fix its own seed. So each weight is watched
from its creation: it is fresh if it still holds what its initializer gave it.
"""

import contextlib
import copy
import fnmatch
import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, wraps
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from sweeps.errors import InputError
from sweeps.tasks import ScaledWeight
from sweeps.training import internals


def fingerprint(values: Any) -> bytes:
    return hashlib.blake2b(np.asarray(values).tobytes(), digest_size=16).digest()


class Origins:
    """The initializer and first values of each weight that was created while recording."""

    def __init__(self) -> None:
        self._created: dict[int, tuple[Any, Any, bytes | None]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        original = keras.layers.Layer.add_weight

        @wraps(original)
        def add_weight(layer: Any, *args: Any, **kwargs: Any) -> Any:
            given = args[1] if len(args) > 1 else kwargs.get("initializer")
            initializer = None if given is None else keras.initializers.get(given)
            if initializer is not None:
                args, kwargs = (
                    ((args[0], initializer, *args[2:]), kwargs)
                    if len(args) > 1
                    else (args, kwargs | {"initializer": initializer})
                )
            weight = original(layer, *args, **kwargs)
            # While a step is traced the value comes later, but an initializer with a fixed seed can say it again.
            repeats = _is_seedable(initializer) and isinstance(getattr(initializer, "seed", None), int)
            with tf.init_scope():
                first = None if repeats else fingerprint(weight.numpy())
            self._created[id(weight)] = (weight, initializer, first)
            return weight

        with mock.patch.object(keras.layers.Layer, "add_weight", add_weight):
            yield

    def random_initializer(self, weight: Any) -> Any | None:
        """The initializer of a trainable weight that still holds a random draw; None for any other."""
        if id(weight) not in self._created or not weight.trainable or "float" not in weight.dtype:
            return None
        _, initializer, first = self._created[id(weight)]
        if initializer is None:
            initializer = keras.initializers.GlorotUniform()  # what `add_weight` uses by default
        if fingerprint(weight.numpy()) != (first or fingerprint(initializer(weight.shape, dtype=weight.dtype))):
            return None
        if _is_builtin(initializer):
            return initializer if _is_seedable(initializer) else None
        return None if np.array_equal(draw(initializer, weight, 1), draw(initializer, weight, 2)) else initializer


def _is_builtin(initializer: Any) -> bool:
    return isinstance(initializer, keras.Initializer) and type(initializer).__module__.startswith("keras.")


def _is_seedable(initializer: Any) -> bool:
    return _is_builtin(initializer) and hasattr(initializer, "seed")


def _seeded(initializer: Any, seed: Any) -> Any:
    if hasattr(initializer, "seed"):
        initializer = copy.copy(initializer)
        initializer.seed = seed
    return initializer


def draw(initializer: Any, weight: Any, seed: int) -> Any:
    """One draw of any initializer. The user's own may take its randomness from any global generator."""
    if _is_seedable(initializer):
        return _seeded(initializer, seed)(weight.shape, dtype=weight.dtype)
    states = random.getstate(), np.random.get_state()
    keras.utils.set_random_seed(seed)
    try:
        return tf.cast(_seeded(initializer, seed)(weight.shape, dtype=weight.dtype), weight.dtype)
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def random_weights(model: keras.Model, origins: Origins) -> dict[int, Any]:
    """The initializers of the model's freshly drawn, trainable weights, by place in `model.weights`."""
    found = {index: origins.random_initializer(weight) for index, weight in enumerate(model.weights)}
    return {index: initializer for index, initializer in found.items() if initializer is not None}


def select_scaled(model: keras.Model, drawn: Sequence[int], patterns: Sequence[str] | None) -> tuple[ScaledWeight, ...]:
    """The weights that the init scale multiplies: the drawn ones, or the trainable ones that `patterns` name."""
    weights = model.weights
    chosen = set(drawn) if patterns is None else set()
    for pattern in patterns or ():
        forms = (pattern, f"*/{pattern}", f"{pattern}/*", f"*/{pattern}/*")
        matches = {
            i for i, w in enumerate(weights) if w.trainable and any(fnmatch.fnmatchcase(w.path, f) for f in forms)
        }
        if not matches:
            paths = [weight.path for weight in model.trainable_weights]
            raise InputError(
                f"init_weights: `{pattern}` matches no trainable weight. Choose among {', '.join(paths[-12:])}."
            )
        # Naming a layer means its drawn weights, or its kernels if it was loaded: not its bias or norm scale.
        kernels = {index for index in matches if len(weights[index].shape) > 1}
        chosen |= (matches & set(drawn)) | kernels or matches
    return tuple(ScaledWeight(index=i, path=weights[i].path, shape=tuple(weights[i].shape)) for i in sorted(chosen))


def mirrors(model: keras.Model, weight: Any) -> list[Any]:
    """Optimizer slots that start as a copy of `weight`, as in schedule-free optimizers, and must follow it."""
    values = weight.numpy()
    alike = (
        slot
        for slot in model.optimizer.variables
        if slot.shape == weight.shape and weight.path.replace("/", "_") in slot.path
    )
    return [slot for slot in alike if values.any() and np.array_equal(slot.numpy(), values)]


def seed_states(model: keras.Model) -> list[Any]:
    """The variables that drive dropout and other random layers."""
    weights = {id(weight) for weight in model.weights}
    return list({id(variable): variable for variable in model.variables if id(variable) not in weights}.values())


def draws(model: keras.Model, drawn: Iterable[int]) -> set[bytes]:
    """Fingerprints of the drawn weights and the dropout seeds. Two builds share some if `build` fixes its own seed."""
    weights = model.weights
    return {fingerprint(variable.numpy()) for variable in (*(weights[i] for i in drawn), *seed_states(model))}


def carried_states(model: keras.Model) -> list[Any]:
    """What stateful RNNs carry from batch to batch. Keras does not list it among a model's variables."""
    stateful = (layer for layer in internals.all_layers(model) if getattr(layer, "stateful", False))
    return [state for layer in stateful for state in keras.tree.flatten(getattr(layer, "states", None) or [])]


def plain_variables(model: keras.Model) -> list[Any]:
    """The `tf.Variable`s that layers hold, such as a step counter. Keras does not list these either."""
    return [v for layer in internals.all_layers(model) for v in vars(layer).values() if isinstance(v, tf.Variable)]


def redraw(model: keras.Model, initializers: dict[int, Any], seed: int) -> None:
    """Give a model whose `build` fixes its own seed the weights and dropout of another."""
    seeds = iter(np.random.default_rng(seed).integers(1, 2**31 - 1, len(initializers) + len(model.variables)))
    weights = model.weights
    for index, initializer in initializers.items():
        values = draw(initializer, weights[index], int(next(seeds)))
        for variable in (*mirrors(model, weights[index]), weights[index]):
            variable.assign(values)
    for state in seed_states(model):
        state.assign([next(seeds), 0])


class Restart:
    """Puts a model and its optimizer back to the start of training, with new draws, in one compiled call.

    The `scaled` weights are multiplied by the variable `scale`. The `kept` variables hold settings, and are left alone.
    """

    def __init__(
        self,
        model: keras.Model,
        initializers: dict[int, Any],
        scaled: Sequence[ScaledWeight],
        *,
        scale: tf.Variable,
        kept: Sequence[tf.Variable],
    ) -> None:
        self._scale = scale
        self._weights = model.weights
        self._trainable = model.trainable_weights
        self._initializers = initializers
        self._scaled = {weight.index for weight in scaled}
        self._mirrors = {index: mirrors(model, self._weights[index]) for index in {*initializers, *self._scaled}}
        self._states = seed_states(model)
        self._generator = keras.random.SeedGenerator(0)
        variables = (*self._weights, *carried_states(model), *plain_variables(model), *model.optimizer.variables)
        reset = (v for v in variables if not any(getattr(v, "value", None) is one for one in kept))
        self._saved = {id(variable): (variable, tf.identity(variable)) for variable in reset}
        self._own = [index for index, initializer in initializers.items() if not _is_seedable(initializer)]

    def __call__(self, seed: int) -> list[tf.Tensor]:
        """Returns the trainable weights' first values."""
        first: list[tf.Tensor] = self.function(tf.constant(seed, tf.int64), *self.own_draws(seed))
        return first

    def own_draws(self, seed: int) -> list[tf.Tensor]:
        """The draws of the user's own initializers, which cannot be traced."""
        return [draw(self._initializers[index], self._weights[index], (seed + index) % 2**31) for index in self._own]

    @cached_property
    def function(self) -> Any:
        """The restart as a graph. It takes the seed and the own draws."""
        own = (tf.TensorSpec(self._weights[index].shape, self._weights[index].dtype) for index in self._own)
        function = tf.function(self._assign_all, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([], tf.int64), *own)

    def _assign_all(self, seed: tf.Tensor, *drawn: tf.Tensor) -> list[tf.Tensor]:
        own = dict(zip(self._own, drawn, strict=True))
        for number, state in enumerate([self._generator.state, *self._states]):
            state.assign(tf.cast(tf.stack([(seed * 1009 + number) % (2**31 - 2), 0]), state.dtype))
        values = {key: saved for key, (_, saved) in self._saved.items()}
        for index, slots in self._mirrors.items():
            weight = self._weights[index]
            value = own.get(index, values[id(weight)])
            if index in self._initializers and index not in own:
                value = _seeded(self._initializers[index], self._generator)(weight.shape, dtype=weight.dtype)
            if index in self._scaled:
                value = value * tf.cast(self._scale, value.dtype)
            values |= {id(variable): value for variable in (weight, *slots)}
        for key, (variable, _) in self._saved.items():
            variable.assign(values[key])
        return [values[id(weight)] for weight in self._trainable]
