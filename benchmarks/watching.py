"""What watching a run costs, whether it cries wolf, and how well a recovered run ends."""

import contextlib
import io
import itertools
import json
import math
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import psutil
import tensorflow as tf

import sweeps
from benchmarks import splits
from benchmarks.accuracy import our_boundary
from benchmarks.lab import plain_model
from benchmarks.references import CUT_OFF
from benchmarks.store import measured
from benchmarks.workloads import WORKLOADS
from stability import Settings
from sweeps import examples
from sweeps.answer.summary import Section
from sweeps.project.job import load_job
from sweeps.watching.recorder import Recorder
from sweeps.watching.script import watch_script
from sweeps.workers.runner import Runner

STEPS, SEEDS, ROUNDS = 1000, 9, 15
# Seeds that neither the references nor any sweep used.
FIRST_SEED = 9 * 10**6
LONG_EPOCHS = 60
WAYS = {"fit": list, "TerminateOnNaN": lambda: [keras.callbacks.TerminateOnNaN()], "Watch": lambda: [sweeps.Watch()]}
# A script with a traced step of its own, on random pictures. It prints the CPU seconds of each warm step.
LOOP = """
import sys, time, keras, numpy as np, tensorflow as tf
from keras import layers
if sys.argv[1] == "convnet":  # of Keras's MNIST example
    side, steps, body = 28, 60, [layers.Conv2D(32, 3, activation="relu"), layers.MaxPooling2D()]
    body += [layers.Conv2D(64, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten(), layers.Dropout(0.5)]
else:  # the other benchmarks' CNN
    side, steps, body = 14, 500, []
    for filters in (8, 16):
        body += [layers.Conv2D(filters, 3, strides=2, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    body.append(layers.Flatten())
model, optimizer = keras.Sequential([keras.Input((side, side, 1)), *body, layers.Dense(10)]), keras.optimizers.Adam()
x, y = tf.random.uniform((32, side, side, 1)), tf.range(32) % 10
@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True)))
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
    return loss
for count in (20, steps):
    started = time.process_time()
    for _ in range(count):
        step(x, y)
print((time.process_time() - started) / steps)
"""
LOOP_ROUNDS = 5


def own_settings(name: str) -> Settings:
    with Runner(load_job(f"benchmarks.splits:{name}")).program() as trainer:
        return trainer.inspect(1).own


def highest_safe(name: str) -> Settings:
    own = own_settings(name)
    return replace(own, learning_rate=our_boundary(WORKLOADS[name], 0, 128).max_safe_rates([own])[0])


def alarms(name: str, *, at_limit: bool) -> dict[str, Any]:
    """Each watched run has an unwatched twin, whose last weights say whether the run was healthy."""

    def measure() -> dict[str, Any]:
        settings, healthy, alarmed = (highest_safe if at_limit else own_settings)(name), [], []
        gaps, nudged = [0.0], [0.0]
        for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
            with _unlogged() as folder:
                model = _trained(name, settings, seed, [watch := sweeps.Watch(folder)])
            if not watch.watched:
                raise RuntimeError(f"{name} was not watched to its end, so its silence means nothing.")
            twin = _trained(name, settings, seed, [])
            healthy.append(_is_healthy(name, twin))
            alarmed.append(watch.incident is not None)
            if not alarmed[-1] and (gap := _gap(model, twin)):
                gaps.append(gap)
                nudged.append(_gap(_trained(name, settings, seed, [], nudged=True), twin))
        found = {"rate": settings.learning_rate, "healthy": healthy, "alarmed": alarmed}
        return found | {"gap": max(gaps), "nudged": max(nudged)}

    return measured(f"{name}-alarms{'-at-limit' if at_limit else ''}", measure)


def step_costs(name: str) -> dict[str, float]:
    """Median CPU microseconds a step, of warm calls of `fit` that take turns."""

    def measure() -> dict[str, float]:
        settings = own_settings(name)
        x, y = _rows(name, settings, 0)
        runs = {way: (plain_model(getattr(splits, name), settings, 0), made()) for way, made in WAYS.items()}
        times: dict[str, list[float]] = {way: [] for way in WAYS}
        for _ in range(ROUNDS + 1):
            for way, (model, callbacks) in runs.items():
                started = time.process_time()
                model.fit(x, y, batch_size=settings.batch_size, verbose=0, callbacks=callbacks)
                times[way].append(1e6 * (time.process_time() - started) / STEPS)
        if not runs["Watch"][1][0].watched or runs["Watch"][1][0].incident:
            raise RuntimeError("The run was not watched to a healthy end, so its time means nothing.")
        return {way: statistics.median(taken[1:]) for way, taken in times.items()}

    return measured(f"{name}-watched-step", measure)


def loop_step_costs(name: str) -> dict[str, float]:
    """Median CPU microseconds a step of a script's own loop, in runs that take turns."""

    def measure() -> dict[str, float]:
        times: dict[str, list[float]] = {"python": [], "watch": []}
        with _unlogged() as folder:
            (script := Path(folder, "loop.py")).write_text(LOOP)
            for _, way in itertools.product(range(LOOP_ROUNDS), times):
                with contextlib.redirect_stdout(io.StringIO()) as printed, mock.patch("sys.argv", ["loop.py", name]):
                    if way == "python":
                        runpy.run_path(str(script))
                    elif (ran := watch_script(script, [name])).unwatched or ran.telling or not ran.steps:
                        raise RuntimeError("The run was not watched to a healthy end, so its time means nothing.")
                times[way].append(1e6 * float(printed.getvalue()))
        return {way: statistics.median(taken) for way, taken in times.items()}

    return measured(f"{name}-watched-loop", measure)


def memory(way: str) -> dict[str, float]:
    """MiB, in a process of its own. There TensorFlow's allocator keeps count for the CPU as it does for a GPU."""

    def measure() -> dict[str, float]:
        code = f"import json, benchmarks.watching as w; print(json.dumps(w.memory_here({way!r})))"
        environment = os.environ | {"TF_CPU_ALLOCATOR_USE_BFC": "true"}
        return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment).splitlines()[-1])

    return measured(f"watched-memory-{way}", measure)


def memory_here(way: str) -> dict[str, float]:
    settings, resident = own_settings("digits"), []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: resident.append(psutil.Process().memory_info().rss))
    model, (x, y) = plain_model(splits.digits, settings, 0), _rows("digits", settings, 0)
    model.fit(x, y, epochs=LONG_EPOCHS, verbose=0, callbacks=[*WAYS[way](), note])
    large = keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(n, "relu") for n in [1024] * 9)])
    large.add(keras.layers.Dense(10))
    large.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    tf.config.experimental.reset_memory_stats("CPU:0")
    held: list[int] = []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: held.append(tf.config.experimental.get_memory_info("CPU:0")["current"])
    )
    large.fit(x[: 250 * 32], y[: 250 * 32], verbose=0, callbacks=[*WAYS[way](), note])
    found = {
        "weights": 4 * large.count_params(),
        "held": held[-1],
        "peak": tf.config.experimental.get_memory_info("CPU:0")["peak"],
        "growth": resident[-1] - resident[4],
    }
    return {name: size / 2**20 for name, size in found.items()}


def recovery(example: str) -> dict[str, Any]:
    """A bundled late failure with `--recover`, and its validation loss beside that of the run without the fault."""

    def run(*args: str) -> tuple[Any, float]:
        with _unlogged() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
            watched = watch_script(examples.late_scripts()[example], args, out=folder, recover=True)
        # Where the recovery gives up, the script ends before it prints its loss.
        loss = math.nan if watched.broke else float(re.findall(r"validation loss: (\S+)", printed.getvalue())[0])
        return watched.telling and watched.telling[0], loss

    def measure() -> dict[str, Any]:
        (incident, loss), (alarm, clean) = run(), run("--clean")
        if alarm:
            raise RuntimeError(f"The clean form of {example} broke.")
        finding, actions = incident.findings[0], [one.action for one in incident.recoveries]
        found = {"step": incident.failure_step, "fault": incident.fault, "code": finding.code, "rows": finding.rows}
        return found | {"actions": actions, "stopped": incident.stopped, "loss": loss, "clean": clean}

    return measured(f"{example}-recovery", measure)


@contextlib.contextmanager
def _unlogged() -> Iterator[str]:
    unsent = Section("MLflow", "Left out.")
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Recorder, "_publish", return_value=unsent):
        yield folder


def _rows(name: str, settings: Settings, seed: int) -> tuple[Any, Any]:
    """Shuffled epochs, one after another."""
    (x, y), random, count = splits.divided(name)[1], np.random.default_rng(seed), STEPS * settings.batch_size
    rows = np.concatenate([random.permutation(len(y)) for _ in range(math.ceil(count / len(y)))])[:count]
    return x[rows], y[rows]


def _trained(name: str, settings: Settings, seed: int, callbacks: list[Any], *, nudged: bool = False) -> keras.Model:
    """`nudged` changes the last bit of the first layer's weights, to show how far training carries a rounding."""
    x, y = _rows(name, settings, seed)
    model = plain_model(getattr(splits, name), settings, seed)
    if nudged:
        model.weights[0].assign(np.nextafter(model.weights[0].numpy(), np.float32(np.inf)))
    model.fit(x, y, batch_size=settings.batch_size, shuffle=False, verbose=0, callbacks=callbacks)
    return model


def _gap(model: keras.Model, twin: keras.Model) -> float:
    ours, theirs = (np.concatenate([w.ravel() for w in one.get_weights()]) for one in (model, twin))
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _is_healthy(name: str, model: keras.Model) -> bool:
    """By the references' rule. On noisy targets no model gets under their cut-off, so a constant's loss counts."""
    x, y = splits.divided(name)[1]
    shares = None if y.dtype.kind == "f" else np.bincount(y) / len(y)
    constant = np.var(y, axis=0).mean() if shares is None else -shares @ np.log(shares)
    loss = model.compute_loss(tf.constant(x), tf.constant(y), model(x, training=True))
    return bool(loss < constant * (CUT_OFF if name in WORKLOADS else 1))
