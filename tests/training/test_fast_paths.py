"""However a burst's data and calls are arranged for speed, it measures the same."""

import itertools
from dataclasses import asdict, replace

import keras
import numpy as np
import pytest
import tensorflow as tf

from stability import Outcome, Settings, early_end, label
from sweeps.tasks import Burst, Phase
from sweeps.training.data import arrays, batches
from sweeps.training.data.arrays import ArraySource
from tests.training.plain import burst, confirmation, linear, program_for, unprobed
from tests.workloads import forms

CLIPPED = Settings(learning_rate=0.05, batch_size=64, init_scale=2.0, clip=0.5)  # 200 rows end in a batch of 8


def assert_same(trace, other):
    np.testing.assert_equal(asdict(trace), asdict(other))


def test_a_burst_in_two_calls_equals_the_same_burst_call_by_call(monkeypatch):
    def build():
        schedule = keras.optimizers.schedules.CosineDecay(0.0, 1000, warmup_target=0.01, warmup_steps=100)
        noise = keras.layers.Dropout(0.2)
        inputs = keras.Input((6,))
        hidden = keras.layers.Dense(12, "relu", kernel_initializer=lambda shape, dtype: np.random.normal(size=shape))
        outputs = keras.layers.Dense(3)(noise(hidden(inputs), training=True))  # the probe draws too
        return forms.compiled(keras.Model(inputs, outputs), keras.optimizers.SGD(schedule)), forms.table()

    trainer = program_for(build)
    tried = [replace(CLIPPED, learning_rate=1e30, clip=None), CLIPPED, replace(CLIPPED, clip=None)]
    assert trainer.takes_two_calls("xla")
    together = [burst(trainer, settings, mode="xla") for settings in tried]
    assert label(together[0]) is Outcome.NON_FINITE
    assert together[1].clipped_share > 0.5

    monkeypatch.setattr(trainer, "takes_two_calls", lambda mode: False)
    for settings, trace in zip(tried, together, strict=True):
        assert_same(trace, burst(trainer, settings, mode="xla"))


@pytest.mark.parametrize("compiles", [True, False])
def test_the_probes_of_two_calls_are_compiled_if_they_can_be_and_measure_the_same(compiles):
    class Picky(keras.layers.Layer):
        def call(self, x, training=False):
            return x if training or compiles else tf.ensure_shape(tf.numpy_function(np.copy, [x], x.dtype), x.shape)

    model = forms.compiled(keras.Sequential([keras.Input((6,)), Picky(), keras.layers.Dense(3)]))
    observer = program_for(lambda: (model, forms.table())).observer
    np.testing.assert_allclose(observer.averaged(observer.in_graph().numpy()), observer.measure(), rtol=1e-5)
    assert (observer._stacks[0][0] is not observer._evaluate.over_stack) == compiles


def test_xla_clips_and_takes_short_batches_as_graph_mode_does():
    trainer = unprobed(lambda: (linear(keras.optimizers.Adam()), forms.table()))
    graph, xla = (burst(trainer, CLIPPED, mode=mode) for mode in ("graph", "xla"))
    assert xla.clipped_share > 0.2
    np.testing.assert_allclose(xla.losses, graph.losses, rtol=2e-4)
    np.testing.assert_allclose(xla.gradient_norms, graph.gradient_norms, rtol=2e-4)


def test_a_memory_map_is_read_in_chunks_and_trains_as_arrays_on_the_device_do(tmp_path, monkeypatch):
    x, y = forms.table()
    np.save(tmp_path / "x.npy", x)
    held = unprobed(lambda: (linear(), (x, y)))
    mapped = unprobed(lambda: (linear(), (np.load(tmp_path / "x.npy", mmap_mode="r"), y)))
    assert (held.built.source.resident, mapped.built.source.resident) == (True, False)
    assert len(list(held.built.source.runs(64, 40, 3, pad=True))) == 1

    monkeypatch.setattr(batches, "CHUNK_BYTES", 6000)
    monkeypatch.setattr(arrays, "RESIDENT_BYTES", 6000)
    chunks = [run.chunk for run in mapped.built.source.runs(64, 40, 3, pad=True)]
    assert max(sum(part.numpy().nbytes for part in chunk) for chunk in chunks) <= 6000
    for run in (burst, confirmation):
        np.testing.assert_array_equal(run(held, CLIPPED).losses, run(mapped, CLIPPED).losses)
    assert not unprobed(lambda: (linear(), (x, y))).built.source.resident  # 6,400 bytes


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_confirmation_that_breaks_inside_an_execution_ends_at_that_step(jit_compile):
    """Each step multiplies the weight by 1 - 2 * rate = -1000, so the loss passes 3e38 at the eighth."""

    def build():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(), "mse", jit_compile=jit_compile)
        return model, (np.ones((4, 1)), np.zeros((4, 1)))

    trace = confirmation(program_for(build), Settings(learning_rate=500.5, batch_size=4), steps=100)
    np.testing.assert_allclose(trace.losses, [*1e6 ** np.arange(7), np.inf], rtol=1e-5)


@pytest.mark.parametrize(("batch_size", "steps"), [(64, 9), (8, 10), (50, 8), (500, 3)])
def test_a_seed_gives_the_row_order_that_stored_sweeps_had(batch_size, steps):
    random, needed, expected = np.random.default_rng(7), min(batch_size * steps, forms.ROWS), []
    while len(expected) < steps:
        epoch = random.choice(forms.ROWS, needed, replace=False).tolist()
        expected += [epoch[start : start + batch_size] for start in range(0, needed, batch_size)]
    order = ArraySource(forms.table(), batch_size=None, shuffle=True, class_weight=None).order(batch_size, steps, 7)
    assert [rows.tolist() for rows in order] == expected[:steps]


def test_text_is_read_in_chunks_because_its_size_is_unknown():
    source = ArraySource((np.array(["a", "bc"], object), np.zeros(2)), batch_size=1, shuffle=False, class_weight=None)
    (run,) = source.runs(1, 3, 0, pad=False)
    assert not source.resident
    assert run.chunk[0].numpy()[run.rows].tolist() == [[b"a"], [b"bc"], [b"a"]]


@pytest.mark.parametrize(("trainer", "modes"), [("auto", ("xla", "graph")), ("plain", ("graph",))])
def test_a_dead_burst_ends_early_and_a_look_changes_no_other(trainer, modes):
    def build():
        hidden = (keras.layers.Dense(12, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(12, "relu"))
        model = keras.Sequential([keras.Input((6,)), *hidden, keras.layers.Dense(3)])
        return forms.compiled(model, keras.optimizers.Adam(beta_1=0.5)), forms.table()

    program = program_for(build, trainer=trainer)
    outcomes = {10.0: Outcome.COLLAPSED, 1e-6: Outcome.SLOW, 0.02: Outcome.STABLE}
    for mode, (rate, outcome) in itertools.product(modes, outcomes.items()):
        task = Burst(
            number=0,
            phase=Phase.SEARCH,
            settings=Settings(learning_rate=rate, batch_size=50),
            seed=3,
            steps=200,
            mode=mode,
        )
        early, whole = program.burst(task), program.burst(replace(task, phase=Phase.DRIFT))
        assert (label(early), label(whole), len(whole.losses)) == (outcome, outcome, 200)
        if outcome.diverged:
            assert len(early.losses) in early_end.looks(task.steps, 0)
        else:
            assert_same(early, whole)
        np.testing.assert_array_equal(early.losses, whole.losses[: len(early.losses)])


def test_a_long_run_in_parts_of_a_bursts_shape_trains_as_in_one_piece():
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dropout(0.1), keras.layers.Dense(3)])
    program = program_for(lambda: (forms.compiled(model, keras.optimizers.SGD(momentum=0.9)), forms.table()), steps=20)
    parts = burst(program, CLIPPED, steps=50, mode="xla")
    program.config = program.config.model_copy(update={"steps": 50})
    whole = burst(program, CLIPPED, steps=50, mode="xla")
    np.testing.assert_array_equal(parts.losses, whole.losses)
