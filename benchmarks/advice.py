"""Is the recommendation as good, on data that the sweep never saw, as the user's settings and the last release's?"""

import math
import tempfile
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import release, splits
from benchmarks.lab import plain_model
from benchmarks.store import measured
from stability import Settings

# Five times what a confirmation at the user's own batch size trains on.
EXAMPLES = 320_000
SEEDS = 5
LONG_RUNS, LONG_STEPS = 20, 2000
# Seeds that neither the references nor any sweep used.
FIRST_SEED = 7 * 10**6
TOLERANCE = 0.02
# A default sweep, with this process as its worker. It runs under this version and under the release.
SWEEP = """
import json, sys, dataclasses, pathlib
from sweeps.engine.stages import conduct
from sweeps.folder import Ledger
from sweeps.project.job import load_job
from sweeps.project.recorded import record_job
from sweeps.workers.pool import InProcessPool, Runner

job, folder = load_job(sys.argv[1], {"jit": "xla"}), pathlib.Path(sys.argv[2])
with Ledger(folder, create=True) as ledger:
    record_job(ledger, job)
    result = conduct(job.config, ledger, InProcessPool(Runner(job)))
chosen = result.recommend()
print(json.dumps({
    "settings": chosen and dataclasses.asdict(chosen.settings),
    "own": dataclasses.asdict(result.present),
    "own safe": result.check().safe,
    "examples": result.examples_trained,
}))
"""


def swept(name: str, version: str) -> dict[str, Any]:
    """What a default sweep recommends, under `version`: "ours", or the release's commit."""

    def measure() -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            return release.printed(version, SWEEP, [f"benchmarks.splits:{name}", folder])

    return measured(f"{name}-advice-{version}", measure)


def best_losses(name: str, settings: Settings) -> list[float]:
    """Each seed's lowest validation loss after any epoch, in plain Keras."""

    def measure() -> list[float]:
        rows = len(splits.divided(name)[1][1])
        epochs, steps = math.ceil(EXAMPLES / rows), math.ceil(rows / settings.batch_size)
        return [min(_fit(name, settings, FIRST_SEED + seed, epochs, steps)) for seed in range(SEEDS)]

    return measured(f"{name}-validation-{'-'.join(map(str, settings.named().values()))}", measure)


def long_failures(name: str, settings: Settings) -> int:
    """The runs of a confirmation's length that end no better than a constant output, or at half again their start."""

    def measure() -> int:
        model, (_, y), (x_held, y_held) = splits.divided(name)
        shares = None if y.dtype.kind == "f" else np.bincount(y) / len(y)
        constant = np.mean(np.square(y_held - y.mean(axis=0))) if shares is None else -np.log(shares[y_held]).mean()
        start = model.evaluate(x_held, y_held, verbose=0)
        ends = [
            _fit(name, settings, FIRST_SEED + 100 + run, 1, LONG_STEPS, on_training=True)[0] for run in range(LONG_RUNS)
        ]
        return sum(not end < min(constant, 1.5 * start) for end in ends)

    return measured(f"{name}-long-{'-'.join(map(str, settings.named().values()))}", measure)


def holds(ours: list[float], theirs: list[float]) -> bool:
    """Whether our mean is at most 2% above theirs, or within two standard errors of it."""
    noise = 2 * math.sqrt((np.var(ours, ddof=1) + np.var(theirs, ddof=1)) / SEEDS)
    return bool(np.mean(ours) - np.mean(theirs) <= max(TOLERANCE * np.mean(theirs), noise))


def _fit(
    name: str, settings: Settings, seed: int, epochs: int, steps: int, *, on_training: bool = False
) -> list[float]:
    """The loss after each epoch: on the validation data, or else on the training data."""
    _, training, validation = splits.divided(name)
    model = plain_model(getattr(splits, name), settings, seed, steps_per_execution=steps)
    x, y = map(tf.constant, training)
    rows = tf.data.Dataset.range(len(y)).shuffle(len(y), seed=seed).batch(settings.batch_size).repeat()
    held_x, held_y = map(tf.constant, training if on_training else validation)
    loss, losses = tf.function(lambda: model.compute_loss(held_x, held_y, model(held_x, training=False))), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: losses.append(float(loss())))
    data = rows.map(lambda i: (tf.gather(x, i), tf.gather(y, i)))
    model.fit(data, epochs=epochs, steps_per_epoch=steps, verbose=0, shuffle=False, callbacks=[watch])
    return np.nan_to_num(losses, nan=math.inf).tolist()
