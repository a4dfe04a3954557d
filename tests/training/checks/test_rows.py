"""Losses that mix rows by accident or on purpose, and rows whose loss cannot fall."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.training.checks.cases import LOGITS, diagnose, net, only, table

X, Y = table(128)
FLAT = X[:, 0] - X[:, 1]
COLUMN = FLAT[:, None]


def regressor(loss, y, units=1):
    """Keras matches the ranks of what a compiled loss gets, and not of what `compute_loss` does."""

    class Regressor(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(loss(y, y_pred))

    def build():
        model = Regressor([keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(units)])
        model.compile("adam")
        return model, (X, y)

    return build


def squared(y, p):
    return ops.square(y - p)


def entropy(y, p):
    return y * ops.softplus(-p) + (1 - y) * ops.softplus(p)


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (regressor(squared, FLAT), "(32,) and (32, 1) broadcast to (32, 32)"),
        (regressor(entropy, (FLAT > 0).astype("float32")), "(32,) and (32, 1) broadcast to (32, 32)"),
        (regressor(tf.function(lambda y, p: tf.abs(p - y)), FLAT), "(32, 1) and (32,) broadcast to (32, 32)"),
        (regressor(squared, X[:, None, :3], units=3), "(32, 1, 3) and (32, 3) broadcast to (32, 32, 3)"),
        (
            lambda: (net(lambda y, p: tf.reduce_mean((y - tf.squeeze(p)) ** 2), units=1), (X, COLUMN)),
            "(32, 1) and (32,) broadcast",
        ),
    ],
)
def test_outputs_that_meet_every_rows_target_are_a_fault_with_both_shapes(build, shapes):
    finding = only(build, "broadcast_rows")
    assert "every output with every row's target" in finding.message and shapes in finding.message
    assert "test_rows.py, line" in finding.evidence


def test_weights_that_meet_every_rows_loss_are_a_warning():
    build = regressor(lambda y, p: squared(y[:, :1], p) * ops.abs(y[:, 1]), X)
    assert "the weights do nothing" in only(build, "broadcast_rows", curable=True).message


def test_pairs_along_an_axis_that_the_loss_adds_itself_do_not_stop_a_sweep():
    only(regressor(lambda y, p: squared(y[:, None], p[:, 0]), FLAT), "broadcast_rows", curable=True)


def distances(a, b):
    return ops.sum(ops.square(a[:, None] - b), axis=-1)


def ranking(y, p):
    return ops.cast(y[:, None] > y, "float32") * ops.softplus(p[:, 0] - p)


def margin_contrastive(y, p):
    same = ops.eye(ops.shape(p)[0])
    return same * distances(p, y) + (1 - same) * ops.relu(1 - distances(p, y))


def cox(y, p):
    at_risk = ops.cast(y[:, None] <= y, "float32")
    return ops.log(ops.sum(at_risk * ops.exp(p[:, 0]), axis=1)) - p[:, 0]


def info_nce(y, p):
    return ops.sum(squared(y, p), axis=-1) + ops.log(ops.sum(ops.exp(-distances(p, y)), axis=1))


ON_PURPOSE = {
    "same_shapes": regressor(squared, COLUMN),
    "compiled_loss": lambda: (net(squared, units=1), (X, FLAT)),
    "ranking": regressor(ranking, FLAT),
    "cox": regressor(cox, FLAT),
    "in_batch_softmax": regressor(lambda y, p: LOGITS(ops.arange(ops.shape(p)[0]), -distances(p, y)), X, units=4),
    "info_nce": regressor(info_nce, X, units=4),
    "margin_contrastive": regressor(margin_contrastive, X, units=4),
    "chamfer": regressor(lambda y, p: ops.min(distances(p, y), axis=1), X, units=4),
    "mmd": regressor(lambda y, p: ops.exp(-distances(p, p)) - 2 * ops.exp(-distances(p, y)), X, units=4),
    "batch_statistics": regressor(lambda y, p: squared(y - ops.mean(y, 0), p - ops.mean(p, 0)), COLUMN),
    "dice": lambda: (net("dice", units=1, activation="sigmoid"), (X, (COLUMN > 0).astype("float32"))),
    "sum_of_two_terms": regressor(lambda y, p: squared(y, p) + ops.sum(ops.square(p), axis=1), COLUMN),
}


@pytest.mark.parametrize("case", ON_PURPOSE)
def test_rows_that_are_mixed_on_purpose_or_without_effect_are_no_finding(case):
    assert diagnose(ON_PURPOSE[case]).findings == ()


def transcriber(too_long, *weights):
    y = np.stack([np.random.default_rng(row).permutation(5)[:4] + 1 for row in range(128)]).astype("int32")
    y[7], y[8] = (3, 3, 3, 1), (2, 0, 0, 0)  # one needs all six steps, and the other's padding is no repeat
    y[too_long] = 3
    model = keras.Sequential([keras.Input((6, 6)), layers.Dense(6)])
    model.compile("adam", keras.losses.CTC())
    return model, (np.eye(6, dtype="float32")[np.pad(y, ((0, 0), (1, 1)))], y, *weights)


def test_a_label_too_long_for_ctc_is_a_warning_with_its_row_unless_its_weight_is_zero():
    finding = only(lambda: transcriber([101]), "unreachable_target", curable=True)
    assert finding.rows == (101,) and "needs 7 time steps of 6" in finding.message
    assert diagnose(lambda: transcriber([])).findings == ()
    assert diagnose(lambda: transcriber([101], (np.arange(128) != 101).astype("float32"))).findings == ()


def test_a_target_beyond_the_last_activation_is_a_warning_and_noise_at_its_ends_is_not():
    def build(stray):
        y = np.clip(COLUMN, -0.1, 1.1)
        y[[5, 90]] = stray
        return net("mse", units=1, activation="sigmoid"), (X, y)

    finding = only(lambda: build(4.0), "unreachable_target", curable=True)
    assert finding.rows == (5, 90) and "is 4, which lies 3 outside" in finding.message
    assert diagnose(lambda: build(1.0)).findings == ()


def test_a_label_that_the_model_masks_out_is_a_warning_unless_its_weight_is_zero():
    allowed = np.ones((128, 3), "float32")
    allowed[np.arange(128), (Y + 1) % 3] = allowed[40, Y[40]] = 0

    def build(*weights):
        given, mask = keras.Input((4,)), keras.Input((3,))
        model = keras.Model([given, mask], layers.Dense(3)(given) - 1e9 * (1 - mask))
        model.compile("sgd", LOGITS)
        return model, ([X, allowed], Y, *weights)

    assert only(build, "unreachable_target", curable=True).rows == (40,)
    assert diagnose(lambda: build((np.arange(128) != 40).astype("float32"))).findings == ()
