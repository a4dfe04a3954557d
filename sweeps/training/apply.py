"""Put settings on a freshly built model, with Keras's own means. Confirmation runs start here too."""

from collections.abc import Sequence
from typing import Any

import keras

from stability import Settings
from stability.space import ClipMode
from sweeps.errors import InputError
from sweeps.tasks import Profile, ScaledWeight
from sweeps.training import internals
from sweeps.training.clipping import set_clipping
from sweeps.training.initial import mirrors
from sweeps.training.rescaling import with_peak
from sweeps.training.schedule import ScaledSchedule, find_peak, schedule_of, shorten_own_warmup

APPLIED_MARK = "stability_sweep_init_scale"


def apply_settings(
    model: keras.Model,
    settings: Settings,
    *,
    clip_mode: ClipMode,
    scaled: Sequence[ScaledWeight],
    example: Any = None,
    within_steps: int | None = None,
) -> None:
    """Set the rate, clipping and init scale. `within_steps` compresses a warm-up that such a run would not finish."""
    if getattr(model, "optimizer", None) is None:
        raise InputError("The model is not compiled. Call `model.compile(...)` first, and apply the settings after it.")
    optimizer = internals.inner_optimizer(model)
    schedule = schedule_of(optimizer)
    if example is not None and not all(layer.built for layer in internals.all_layers(model)):
        internals.forward(model, example, training=False)
    if settings.init_scale != 1:
        _scale(model, settings.init_scale, scaled)

    if within_steps is not None:
        shorten_own_warmup(optimizer, within_steps)
    if schedule is None:
        optimizer.learning_rate = float(settings.learning_rate)
    elif within_steps is None:
        optimizer.learning_rate = with_peak(schedule, float(settings.learning_rate), optimizer)
    else:
        peak = find_peak(schedule, optimizer)
        reached = peak.warmup_within(within_steps)
        warmup = (peak.step, reached) if reached < peak.step else (0, 0)
        optimizer.learning_rate = ScaledSchedule(schedule, settings.learning_rate / peak.rate, *warmup, peak.start)
    set_clipping(optimizer, clip_mode, settings.clip)
    model.train_function = None  # a step that is already traced would keep the old clipping


def differences(model: keras.Model, swept: Profile) -> list[str]:
    """The ways in which a compiled model is unlike the swept one. Weights count only once it is built."""
    optimizer, shapes = internals.inner_optimizer(model), [tuple(weight.shape) for weight in model.weights]
    name, scheduled = type(optimizer).__name__, schedule_of(optimizer) is not None
    loss_scaled = optimizer is not model.optimizer
    if swept.weight_shapes:
        same_shapes = tuple(shapes) == swept.weight_shapes
    else:
        same_shapes = all(shapes[weight.index : weight.index + 1] == [weight.shape] for weight in swept.scaled)
    found = {
        "its weights differ in number or shape": model.built and not same_shapes,
        f"its optimizer is {name} and not {swept.optimizer}": swept.optimizer not in ("", name),
        f"it has {'a' if scheduled else 'no'} learning-rate schedule": scheduled != swept.scheduled,
        f"it has {'' if loss_scaled else 'no '}loss scaling": loss_scaled != swept.loss_scaled,
    }
    return [words for words, differs in found.items() if differs]


def _scale(model: keras.Model, init_scale: float, scaled: Sequence[ScaledWeight]) -> None:
    if hasattr(model, APPLIED_MARK):
        raise InputError("This model's weights were scaled already. Build a new model, and apply the settings once.")
    weights = model.weights
    for expected in scaled:
        if expected.index >= len(weights) or tuple(weights[expected.index].shape) != expected.shape:
            raise InputError(
                f"The model has no weight like the swept model's {expected.path} {expected.shape}. Pass the model "
                "that was swept; if it is not built yet, pass a batch of inputs as `example=`."
            )
    for weight in (weights[expected.index] for expected in scaled):
        values = weight.value * init_scale
        for variable in (*mirrors(model, weight), weight):
            variable.assign(values)
    setattr(model, APPLIED_MARK, init_scale)
