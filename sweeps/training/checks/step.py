"""The user's own `train_step` at rate 0: gradients reach the optimizer, which measures them and changes nothing."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from stability.outcome import SPENT_LOSS_SCALE
from stability.space import Floats
from sweeps.errors import InputError
from sweeps.project.workload import users_code
from sweeps.tasks import Mode
from sweeps.training import internals
from sweeps.training.burst.loop import step_loss
from sweeps.training.checks import gauges, graphs, unreachable
from sweeps.training.checks.gauges import Gauge, LossCall
from sweeps.training.checks.graphs import Names
from sweeps.training.compat import KERAS_2, call_as_fit, keras, raw
from sweeps.training.data import batches
from sweeps.training.data.batches import Batch
from sweeps.training.model.initial import draw, layer_statistics, random_weights, seed_states
from sweeps.training.model.origins import Origins
from sweeps.training.model.snapshot import values_of

# Loss scaling backs off until gradients fit float16, so they count as non-finite only at each of these scales.
LOSS_SCALES = (1.0, 2.0**-7, 2 * SPENT_LOSS_SCALE)
TRAINING = "Training the model"


@dataclass(frozen=True, kw_only=True, eq=False)
class Reading:
    """What one step gave, or the error that it raised."""

    loss: float = math.nan
    norm: float = math.nan  # of the gradient
    broken: str | None = None  # in words, the first result that is not finite
    statistics: tuple[str, ...] = ()  # the layer statistics that are not finite
    gauges: dict[Gauge, float] = field(default_factory=dict)
    squares: Floats = field(default_factory=lambda: np.zeros(0))  # of each trainable weight's gradient, summed
    error: BaseException | None = None

    @property
    def failed(self) -> bool:
        return self.broken is not None or self.error is not None


@dataclass(frozen=True, kw_only=True, eq=False)
class Traced:
    """The parts of one trace of the step. In an eager step they are values, and there are no operations."""

    inputs: list[Any]
    targets: list[Any]  # the operations of those inputs that are `y`
    ops: list[Any]
    calls: list[LossCall]
    results: list[Any]  # the loss, the sum of squares of each weight's gradient, then the layer statistics
    gauges: list[Gauge]
    gradients: dict[int, Any]  # what the optimizer got, by place among the trainable weights; None is no gradient


class Step:
    """Runs steps on a model of its own. The same batch and seed give the same reading, dropout included."""

    def __init__(self, model: keras.Model, spec: Batch, origins: Origins, names: Names) -> None:
        self.model, self.names, self.spec = model, names, spec
        self.statistics = layer_statistics(model)
        drawn = random_weights(model, origins)
        self._drawn = [model.weights[index] for index in drawn]
        self._initializers = dict(zip(map(id, self._drawn), drawn.values(), strict=True))
        self._trainable, self._states = model.trainable_weights, seed_states(model)
        self._saved = list(zip(model.variables, values_of(model.variables), strict=True))
        self._squares = tf.Variable(tf.zeros(len(self._trainable) + 1))  # the last is for variables outside the model
        self._scale = tf.Variable(1.0)
        self._loss_scaled = internals.inner_optimizer(model) is not model.optimizer
        self._functions: dict[tuple[Mode, str | None], tuple[Any, Traced]] = {}
        self._replays: dict[bool, tuple[Any, Traced]] = {}
        self._gradients: dict[int, Any] = {}
        self._has_run = False
        self.sizes: list[int] = []  # the rows of each step that ran
        self.latest: Traced  # of the last trace or eager step
        # The loss scale that training starts with, if there is one. A fixed one also holds in every step here.
        optimizer = model.optimizer
        self.scales_loss = False  # whether the step has called `scale_loss`
        self._patches = contextlib.ExitStack()
        if KERAS_2:  # It unscales gradients before the optimizer gets them, so their scale is not checked.
            self.loss_scale: float | None = None
            self._scales: tuple[float, ...] = LOSS_SCALES if self._loss_scaled else (1.0,)
            self._stand_in(
                optimizer,
                apply_gradients=lambda pairs, *_, **__: self._measure(*zip(*pairs, strict=True), unscale=False),
            )
            if self._loss_scaled:
                self._stand_in(optimizer, get_scaled_loss=self._scale_loss, get_unscaled_gradients=self._unscaled)
            return
        self.loss_scale = optimizer.initial_scale if self._loss_scaled else optimizer.loss_scale_factor
        self._scales = LOSS_SCALES if self._loss_scaled else (self.loss_scale or 1.0,)
        self._stand_in(optimizer, apply=self._measure, **({"scale_loss": self._scale_loss} if self.loss_scale else {}))
        if self._loss_scaled:
            self._stand_in(optimizer, dynamic_scale=self._scale)
            self._stand_in(optimizer.inner_optimizer, apply=partial(self._measure, unscale=False))

    def _stand_in(self, owner: Any, **attributes: Any) -> None:
        self._patches.enter_context(mock.patch.dict(vars(owner), attributes))

    def close(self) -> None:
        """Leave the model and its optimizer as they were."""
        self.restore()
        self._patches.close()

    def fits(self, batch: Batch) -> bool:
        specs, arrays = batches.leaves(self.spec), batches.leaves(batch)
        return len(specs) == len(arrays) and all(
            spec.shape.is_compatible_with(array.shape) and (spec.dtype == tf.string) == (array.dtype == object)
            for spec, array in zip(specs, arrays, strict=True)
        )

    def run(
        self, batch: Batch, *, mode: Mode, seed: int = 0, device: str | None = None, loss_scale: float | None = None
    ) -> Reading:
        reading = Reading()
        for scale in (loss_scale,) if loss_scale else self._scales:
            reading = self._once(self._arguments(batch, seed, scale), mode, device)
            if reading.failed:
                self.restore()
            if math.isfinite(reading.norm) or not math.isfinite(reading.loss):
                break
        return reading

    def restore(self) -> None:
        """Put every variable back. Frozen layers may be shared with the user's other models."""
        for variable, value in self._saved:
            raw(variable).assign(value)

    def scaled_by(self, scale: float) -> contextlib.AbstractContextManager[None]:
        return self.changed(self._drawn, lambda _, value: value * scale)

    def redrawn(self, seed: int) -> contextlib.AbstractContextManager[None]:
        seeds = itertools.count(seed * len(self._drawn))
        return self.changed(self._drawn, lambda weight, _: draw(self._initializers[id(weight)], weight, next(seeds)))

    @contextlib.contextmanager
    def changed(self, weights: Sequence[Any], change: Callable[[Any, Any], Any]) -> Iterator[None]:
        """Run steps with other values in some weights. `change` takes a weight and its first value."""
        saved, chosen = self._saved, {id(weight) for weight in weights}
        self._saved = [(one, change(one, value) if id(one) in chosen else value) for one, value in saved]
        try:
            self.restore()
            yield
        finally:
            self._saved = saved
            self.restore()

    @cached_property
    def traced(self) -> Traced | None:
        """The step's graph; None for a model that runs only eagerly."""
        with contextlib.suppress(*[InputError] if self.model.run_eagerly else []), users_code(TRAINING):
            return self._function("graph", None)[1]
        return None

    def replay(self, batch: Batch, *, xla: bool, seed: int) -> tuple[Traced, dict[str, Any]]:
        """Run the step as a graph, and return every float and boolean tensor in it, by name."""
        if xla not in self._replays:
            try:
                self._replays[xla] = self._trace(lambda *given: self._everything(*given, inline=True), xla=xla)
            except (TypeError, ValueError, RuntimeError):  # one of the user's functions needs AutoGraph
                self._replays[xla] = self._trace(lambda *given: self._everything(*given, inline=False), xla=xla)
        function, traced = self._replays[xla]
        try:
            return traced, function(*self._arguments(batch, seed, self._scales[0]))
        finally:
            self.restore()

    def _everything(self, leaves: list[tf.Tensor], knobs: tf.Tensor, *, inline: bool) -> dict[str, tf.Tensor]:
        eagerly = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(inline)  # opens the user's own tf.functions to view
        try:
            self._body(leaves, knobs)
        finally:
            tf.config.run_functions_eagerly(eagerly)
        tensors = [*(tensor for op in self.latest.ops for tensor in op.outputs), *self.latest.results]
        return {tensor.name: tensor for tensor in tensors if tensor.dtype.is_floating or tensor.dtype.is_bool}

    def _arguments(self, batch: Batch, seed: int, scale: float) -> tuple[list[tf.Tensor], tf.Tensor]:
        self.sizes.append(batches.size(batch))
        pairs = zip(batches.leaves(batch), batches.leaves(self.spec), strict=True)
        return [tf.constant(array, spec.dtype) for array, spec in pairs], tf.constant(np.array([seed, scale], float))

    def _once(self, arguments: tuple[Any, Any], mode: Mode, device: str | None) -> Reading:
        with users_code(TRAINING):
            try:
                function, traced = (self._on(device), None) if mode == "eager" else self._function(mode, device)
                values: Floats = function(*arguments).numpy()
            except tf.errors.OpError as error:
                return Reading(error=error)
            except Exception as error:
                if mode != "eager" or not self._has_run:  # only an eager step runs Python for each batch
                    raise
                return Reading(error=error)
        self._has_run = True
        loss, squares, sound, measured = np.split(
            values, np.cumsum([1, len(self._trainable) + 1, len(self.statistics)])
        )
        statistics = tuple(self.names.weight(self.statistics[index]) for index in np.flatnonzero(sound == 0))
        total = squares.sum() if squares.sum() <= np.finfo(np.float32).max else math.inf * squares.sum()
        broken = None
        if not np.isfinite(loss[0]):
            broken = "the loss"
        elif len(bad := np.flatnonzero(~np.isfinite(squares[:-1]))):
            broken = f"the gradient of {self.names.weight(self._trainable[bad[-1]])}"  # backward, the last comes first
        elif not np.isfinite(total):
            broken = "the gradient norm"
        elif statistics:
            broken = statistics[0]
        return Reading(
            loss=float(loss[0]),
            norm=float(np.sqrt(total)),
            broken=broken,
            statistics=statistics,
            squares=squares,
            gauges=dict(zip((traced or self.latest).gauges, measured.tolist(), strict=True)),
        )

    def _function(self, mode: Mode, device: str | None) -> tuple[Any, Traced]:
        if (mode, device) not in self._functions:
            self._functions[mode, device] = self._trace(self._on(device), xla=mode == "xla")
        return self._functions[mode, device]

    def _on(self, device: str | None) -> Callable[[list[tf.Tensor], tf.Tensor], tf.Tensor]:
        def body(leaves: list[tf.Tensor], knobs: tf.Tensor) -> tf.Tensor:
            with tf.device(device) if device else contextlib.nullcontext():
                return self._body(leaves, knobs)

        return body

    def _trace(self, body: Any, *, xla: bool) -> tuple[Any, Traced]:
        function = tf.function(body, jit_compile=xla, autograph=False)
        return function.get_concrete_function(batches.leaves(self.spec), tf.TensorSpec([2], tf.float64)), self.latest

    def _body(self, leaves: list[tf.Tensor], knobs: tf.Tensor) -> tf.Tensor:
        """`knobs` holds the seed and the loss scale."""
        with tf.name_scope(graphs.OWN_SCOPE):
            for number, state in enumerate(self._states):
                state.assign(tf.cast(tf.stack([knobs[0] * len(self._states) + number, 0]), state.dtype))
            self._scale.assign(tf.cast(knobs[1], tf.float32))
            self._squares.assign(tf.zeros_like(self._squares))
            self.model.reset_metrics()
        parts, self._gradients = iter(leaves), {}
        with gauges.loss_calls() as calls, unreachable.ctc_calls() as alignments, _exact_softmax():
            logs = call_as_fit(self.model.train_step, batches.each(lambda _: next(parts), self.spec))
        with tf.name_scope(graphs.OWN_SCOPE):
            loss = step_loss(logs)
            results = [loss, self._squares.read_value(), *(raw(weight).read_value() for weight in self.statistics)]
            ops = [] if tf.executing_eagerly() else loss.graph.get_operations()
            measured = gauges.of_losses(calls) | unreachable.gauges(alignments, calls, ops, loss)
            if ops:
                handles = {id(raw(weight).handle) for weight in self._drawn}
                drawn = {inner.op for outer, inner in loss.graph.captures if id(outer) in handles}
                measured |= gauges.of_graph(ops, [leaf.op for leaf in leaves], drawn, self.names)
            first, last = (len(batches.leaves(self.spec[:count])) for count in (1, 2))
            self.latest = Traced(
                inputs=list(leaves),
                targets=[leaf.op for leaf in leaves[first:last] if ops],
                ops=ops,
                calls=calls,
                results=results,
                gauges=list(measured),
                gradients=self._gradients,
            )
            sound = [tf.reduce_all(tf.math.is_finite(value)) for value in results[2:]]
            values = (*results[:2], *sound, *measured.values())
            return tf.concat([tf.reshape(tf.cast(value, tf.float64), [-1]) for value in values], axis=0)

    def _scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        self.scales_loss = True
        return loss * tf.cast(self._scale, loss.dtype)

    def _unscaled(self, gradients: Sequence[Any]) -> list[Any]:
        return [
            None if one is None else tf.math.scalar_mul(tf.cast(1 / self._scale, one.dtype), one) for one in gradients
        ]

    def _measure(
        self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None, *, unscale: bool = True
    ) -> None:
        """Stands in for the optimizer's `apply`."""
        places = {id(own): index for index, weight in enumerate(self._trainable) for own in (weight, raw(weight))}
        squares = [tf.constant(0.0)] * (len(self._trainable) + 1)
        with tf.name_scope(graphs.OWN_SCOPE):
            for gradient, variable in zip(grads, trainable_variables or self._trainable, strict=False):
                place = places.get(id(variable), -1)
                values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
                self._gradients[place] = values
                if values is not None:
                    square = tf.reduce_sum(tf.square(tf.cast(values, tf.float32)))
                    squares[place] = square if place >= 0 else square + squares[place]
            self._squares.assign_add(tf.stack(squares) / (tf.square(self._scale) if unscale else 1.0))


def _exact_softmax() -> contextlib.AbstractContextManager[Any]:
    """On some processors a softmax over one unit is 1 only up to rounding, which would pass for a gradient."""
    original = tf.nn.softmax

    def softmax(logits: Any, axis: int | None = None, name: str | None = None) -> tf.Tensor:
        shares = original(logits, axis, name)
        return shares * 0 + 1 if axis in (None, -1) and shares.shape.rank and shares.shape[-1] == 1 else shares

    return mock.patch.object(tf.nn, "softmax", softmax)
