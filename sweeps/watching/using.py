"""Put a sweep's recommendation on a script's call of `fit`."""

from dataclasses import replace
from typing import Any

from stability import Settings
from sweeps import api
from sweeps.errors import InputError
from sweeps.folder import Location, facts_in
from sweeps.jobs.finding import open_sweep
from sweeps.training import which_keras
from sweeps.training.model import callbacks
from sweeps.watching.script import Preparation


def recommendation_of(sweep: Location) -> Preparation:
    """Raises at once if there is none, and not after the script's top half."""
    result, _ = open_sweep(sweep)
    if result.profile.own_loop or (recommendation := result.recommend()) is None:
        raise InputError(f"The sweep in {result.folder} has no recommendation for a Keras model. Leave --use out.")
    chosen, profile, swept_fit = recommendation.settings, result.profile, facts_in(result.folder).config.get("fit", 1)

    def prepare(model: Any, arguments: dict[str, Any], number: int) -> None:
        if number != swept_fit:
            return
        which_keras.adopt(model)
        from sweeps.training.data import batches
        from sweeps.training.data.streams import is_stream
        from sweeps.training.model.built import source_of
        from sweeps.watching.callback import say

        example, is_arrays = None, not is_stream(arguments.get("x"))
        if is_arrays:
            arguments["batch_size"] = chosen.batch_size
            example = batches.cut(source_of(arguments, model, reopen=None).sample()[0], slice(2))[0]
        elif chosen.batch_size != profile.own.batch_size:
            raise InputError(
                f"The recommendation has batch size {chosen.batch_size}, and the script batches its own data by "
                f"{profile.own.batch_size}. Change that in the script, and sweep it again."
            )
        if profile.rate_callbacks or (profile.assigns_rate and chosen.warmup_steps):
            factor = chosen.learning_rate / profile.own.learning_rate if profile.rate_callbacks else 1.0
            listed = callbacks.listed(arguments.get("callbacks"))
            arguments["callbacks"] = _scaling(model, listed, factor, chosen.warmup_steps)
        _apply(model, result, chosen, example)
        say(f"Training with {chosen}.")

    return prepare


def _apply(model: Any, result: Any, chosen: Settings, example: Any) -> None:
    """Where callbacks set the rate, the optimizer keeps its own, and they make the warm-up too."""
    if result.profile.assigns_rate:
        chosen = replace(chosen, warmup_steps=0)
    if result.profile.rate_callbacks:
        result = replace(result, profile=replace(result.profile, rate_callbacks="", scheduled=False))
        chosen = replace(chosen, learning_rate=float(model.optimizer.learning_rate.numpy()) or chosen.learning_rate)
    api.apply(model, result, settings=chosen, example=example)


def _scaling(model: Any, listed: list[Any], factor: float, warmup_steps: int) -> list[Any]:
    """The callbacks, between two that multiply the rate for each step alone, since they may build on their last one."""
    from sweeps.training import internals
    from sweeps.training.compat import keras
    from sweeps.training.schedule import steps_made

    own: list[Any] = []
    start = steps_made(optimizer := internals.inner_optimizer(model))

    def scale(batch: int, logs: Any = None) -> None:
        own[:] = [float(model.optimizer.learning_rate.numpy())]
        share = min((steps_made(optimizer) - start) / warmup_steps, 1.0) if warmup_steps else 1.0
        model.optimizer.learning_rate.assign(own[0] * factor * share)

    class Undo(keras.callbacks.Callback):  # type: ignore[misc]
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            model.optimizer.learning_rate.assign(own[0])

    return [Undo(), *listed, keras.callbacks.LambdaCallback(on_train_batch_begin=scale)]
