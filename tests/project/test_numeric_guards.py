"""Only a workload's own guard against NaN counts as divergence. Anything else is a crash."""

import sys

import keras
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf

from sweeps.errors import InputError
from sweeps.project.numeric_guards import reports_non_finite
from sweeps.project.workload import users_code


@pytest.mark.parametrize(
    "message",
    [
        "Loss is NaN",
        "loss=nan",
        "step 12: val_loss: inf, stopping",
        "loss is tensor(nan) or loss=tensor(nan)",
        "The loss at step 300 became -inf.",
        "Loss 3e38 is not finite",
        "non-finite gradient",
        "NaN/Inf in the gradients of 'dense/kernel'",
        "NaN detected",
        "Model diverged with loss = NaN.",
        "Input contains NaN, infinity or a value too large for dtype('float32').",
        "Function 'MulBackward0' returned nan values in its 0th output.",
        "The model's weights are no longer finite, so it can't go on",
        "NaN at step 4",
    ],
)
def test_a_guards_words_count(message):
    assert reports_non_finite(RuntimeError(message))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("cannot read /data/nan/shard-3"),
        RuntimeError("cannot read /home/me/why NaN loss/x.npz"),
        RuntimeError(r"cannot read C:\runs\loss=nan\x"),
        RuntimeError("found nan.csv twice"),
        RuntimeError("could not load the weights (timeout=inf)"),
        RuntimeError("detected infinite loop"),
        ValueError("timeout must be finite, got inf"),
        ValueError("loss_scale=inf is not supported"),
        ValueError("unknown norm: inf"),
        ValueError("no column named 'loss is nan'"),
        ValueError("could not convert string to float: 'NaN loss'"),
        ValueError("layer nan-filter has no outputs"),
        KeyError("nan"),
        FileNotFoundError("loss is nan"),
        ImportError("cannot import name Inf from numpy"),
        InputError("loss is nan"),
        tf.errors.NotFoundError(None, None, "NaN loss"),
    ],
    ids=str,
)
def test_other_mentions_are_crashes(error):
    assert not reports_non_finite(error)


def raised_by(function, *arguments):
    with pytest.raises(Exception, match=r"(?i)nan|inf") as raised:
        function(*arguments)
    return raised.value


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("run", [lambda f: f, tf.function, keras.layers.Lambda], ids=["eager", "graph", "layer"])
@pytest.mark.parametrize("guard", [tf.debugging.check_numerics, tf.debugging.assert_all_finite])
def test_tensorflows_guards_count(guard, run, value):
    assert reports_non_finite(raised_by(run(lambda x: guard(x, "model/hidden")), tf.constant([value])))


def test_scipys_guard_counts():
    assert reports_non_finite(raised_by(scipy.linalg.inv, [[np.nan]]))


def test_a_source_line_in_a_stack_does_not_count():
    @tf.function
    def step(x):
        return tf.reshape(x, [7])  # without this the loss is nan

    assert not reports_non_finite(raised_by(step, tf.zeros(3)))


@pytest.mark.parametrize(("code", "words"), [(3, "status 3\n"), (None, "status 0\n"), ("no GPU", "status 1: no GPU\n")])
def test_code_that_exits_after_its_import_gets_no_advice_about_main(code, words):
    with pytest.raises(InputError, match=f"`build` exited with {words}") as raised, users_code("`build`"):
        sys.exit(code)
    assert "__main__" not in str(raised.value)
