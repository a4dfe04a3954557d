"""Every private name of Keras that we touch. tests/training/test_internals.py fails when one changes."""

from collections.abc import Callable
from typing import Any

import keras


def inner_optimizer(model: keras.Model) -> Any:
    """The optimizer that clips and updates. Clipping set on a loss-scaling wrapper does nothing."""
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def given_rate(optimizer: Any) -> Any:
    """The variable, schedule or function that the optimizer was given; the public property only evaluates it."""
    return optimizer._learning_rate


def before_clipping(optimizer: Any, transform: Callable[[list[Any]], list[Any]]) -> None:
    """Pass gradients through `transform` where Keras clips them: unscaled, and after any accumulation."""
    original = optimizer._clip_gradients
    optimizer._clip_gradients = lambda gradients: original(transform(gradients))


def with_mask_of(output: Any, tensor: Any) -> Any:
    """Give `tensor` the padding mask of a model's `output`, which Keras's losses honour."""
    if (mask := getattr(output, "_keras_mask", None)) is not None:
        tensor._keras_mask = mask
    return tensor


def all_layers(model: keras.Model) -> list[Any]:
    """The model and every layer inside it, nested ones included."""
    return list(model._flatten_layers())


def forward(model: keras.Model, x: Any, *, training: bool) -> Any:
    """Call the model as `fit` does."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def total_loss(model: keras.Model, x: Any, y: Any, outputs: Any, weights: Any, *, training: bool) -> Any:
    """`compute_loss`, also where the user's override has no `training` parameter."""
    return model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=weights, training=training)


def build_for(model: keras.Model, batch: Any) -> None:
    """Create the model's, the metrics' and the optimizer's variables as `fit` does before its first step."""
    model._symbolic_build(data_batch=batch)


def is_batched(dataset: Any) -> bool:
    """Whether a batching step is among the transformations that made a `tf.data` dataset."""
    name = type(dataset).__name__.lower()
    if "unbatch" in name:
        return False
    return "batch" in name or "window" in name or any(is_batched(source) for source in dataset._inputs())
