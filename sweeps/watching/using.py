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
        if profile.rate_callbacks:
            listed = callbacks.listed(arguments.get("callbacks"))
            arguments["callbacks"] = _scaling(model, listed, chosen.learning_rate / profile.own.learning_rate)
        _apply(model, result, chosen, example)
        say(f"Training with {chosen}.")

    return prepare


def _apply(model: Any, result: Any, chosen: Settings, example: Any) -> None:
    """Where callbacks set the rate, the optimizer keeps its own."""
    if result.profile.rate_callbacks:
        result = replace(result, profile=replace(result.profile, rate_callbacks="", scheduled=False))
        chosen = replace(chosen, learning_rate=float(model.optimizer.learning_rate.numpy()) or chosen.learning_rate)
    api.apply(model, result, settings=chosen, example=example)


def _scaling(model: Any, listed: list[Any], factor: float) -> list[Any]:
    """The callbacks, between two that multiply the rate for each step alone, since they may build on their last one."""
    from sweeps.training.compat import keras

    own: list[Any] = []

    def scale(batch: int, logs: Any = None) -> None:
        own[:] = [model.optimizer.learning_rate.numpy()]
        model.optimizer.learning_rate.assign(own[0] * factor)

    class Undo(keras.callbacks.Callback):  # type: ignore[misc]
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            model.optimizer.learning_rate.assign(own[0])

    return [Undo(), *listed, keras.callbacks.LambdaCallback(on_train_batch_begin=scale)]
