"""The CPU time of one warm burst, beside rebuilding the model for `fit` and beside a bare compiled loop."""

import math
import statistics
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from benchmarks.accuracy import lab_of
from benchmarks.lab import plain_model
from benchmarks.store import measured
from benchmarks.workloads import STEPS, Workload
from stability import Settings

SETTINGS = Settings(learning_rate=0.003, batch_size=32)
ROUNDS = 9


def burst_costs(workload: Workload) -> dict[str, float]:
    """Median milliseconds. The three take turns, so that a busy moment hits all alike."""

    def measure() -> dict[str, float]:
        lab = lab_of(workload)
        ways = {
            "ours": lambda seed: lab.observe(SETTINGS, seed),
            "fit": _rebuild_and_fit(workload),
            "bare": _bare_loop(workload),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for seed in range(ROUNDS + 1):
            for name, way in ways.items():
                if name != "fit":
                    way(seed)  # seeding Keras for `fit` clears TensorFlow's kernel caches
                started = time.process_time()
                way(seed)
                times[name].append(1000 * (time.process_time() - started))
        return {name: statistics.median(taken[1:]) for name, taken in times.items()}

    return measured(f"{workload.name}-burst", measure)


def _rebuild_and_fit(workload: Workload) -> Callable[[int], None]:
    """The data is loaded already, and fed as one epoch, which is the cheapest for `fit`."""
    lab = lab_of(workload)

    def run(seed: int) -> None:
        model = plain_model(lab.trainer.build, SETTINGS, seed)
        rows = np.random.default_rng(seed).integers(len(lab.y), size=STEPS * SETTINGS.batch_size)
        model.fit(lab.x[rows], lab.y[rows], batch_size=SETTINGS.batch_size, verbose=0, shuffle=False)

    return run


def _bare_loop(workload: Workload) -> Callable[[int], None]:
    """The stock `train_step` in one compiled loop: no reset, no checks, no record, and its batches ready."""
    lab = lab_of(workload)
    model = plain_model(lab.trainer.build, SETTINGS, 0)
    model.optimizer.build(model.trainable_variables)
    rows = np.random.default_rng(0).integers(len(lab.y), size=(STEPS, SETTINGS.batch_size))
    x, y = tf.constant(lab.x[rows]), tf.constant(lab.y[rows])

    @tf.function(jit_compile=workload.mode == "xla")
    def loop(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        loss = tf.constant(0.0)
        for step in tf.range(STEPS):
            loss = model.train_step((x[step], y[step]))["loss"]
        return loss

    def run(_: int) -> None:
        if not math.isfinite(loop(x, y)):
            raise RuntimeError("The bare loop diverged, so its time means nothing.")

    return run
