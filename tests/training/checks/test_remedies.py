"""A remedy fits the line that it points at."""

import numpy as np
import pytest
from keras import layers, ops

from tests.training.checks.cases import diagnose, net, only, table

X, _ = table(128)
COUNTS = np.round(np.abs(X[:, :1]))


@pytest.mark.parametrize(
    ("loss", "code"),
    [
        ("poisson", "log_of_zero"),
        (lambda y, p: p - y * ops.log(p + 1e-7), "log_of_zero"),
        (lambda y, p: ops.square(ops.sqrt(p) - y), "sqrt_at_zero"),
    ],
)
def test_an_output_that_can_be_negative_needs_an_activation_and_no_row_is_blamed(loss, code):
    finding = only(lambda: (net(loss, units=1), (X, COUNTS)), code)
    assert "layer out can be negative" in finding.message and finding.rows == ()
    assert "Give layer out a positive activation" in finding.remedy and "maximum" not in finding.remedy
    assert diagnose(lambda: (net(loss, units=1, activation="softplus"), (X, COUNTS))).findings == ()


def test_only_the_part_of_an_output_that_is_a_variance_needs_the_activation():
    def gaussian(y, p):
        return ops.log(p[:, 1:]) + ops.square(y - p[:, :1]) / p[:, 1:]

    assert "that part of layer out" in only(lambda: (net(gaussian, units=2), (X, COUNTS)), "log_of_zero").remedy


def with_zero_in_row_9(loss):
    y = np.full((128, 3), 0.1, "float32")
    y[9] = 0
    return lambda: (net(loss, activation="sigmoid"), (X, y))


def angle(limit):
    return with_zero_in_row_9(lambda y, p: ops.arccos(ops.clip(1 - y * p, -limit, limit)))


def test_an_arccos_that_is_clipped_to_1_needs_a_margin_and_that_cures_it():
    finding = only(angle(1.0), "non_finite_gradient")
    assert finding.rows == (9,) and "arccos is taken of 1, where its slope is infinite" in finding.message
    assert "The clip that is there" in finding.remedy and "1 - 1e-6" in finding.remedy
    assert diagnose(angle(1 - 1e-6)).findings == ()


@pytest.mark.parametrize(
    ("loss", "code", "words"),
    [
        (lambda y, p: ops.arcsin(1.001 - y * (p + 1)), "non_finite_loss", "Clip a margin inside 1"),
        (lambda y, p: ops.sqrt(ops.maximum(y * p, 0.0)), "sqrt_at_zero", "The bound that is there"),
        (lambda y, p: ops.log(1 - ops.clip(1 - y * p, 1e-9, 1 - 1e-9)), "log_of_zero", "The bound that is there"),
        (lambda y, p: ops.norm(y * p, axis=-1), "sqrt_at_zero", "Write the norm out"),
        (lambda y, p: ops.std(y * p, axis=-1), "sqrt_at_zero", "Write the deviation out"),
        (lambda y, p: (y * p) ** 0.3, "sqrt_at_zero", "Keep the base above 0"),
    ],
)
def test_the_remedy_speaks_of_what_the_line_holds(loss, code, words):
    finding = only(with_zero_in_row_9(loss), code)
    assert finding.remedy.startswith(words) and finding.rows == (9,)


def test_a_formula_inside_keras_is_not_for_the_user_to_edit():
    x = X.copy()
    x[9] = 1

    def build():
        return net("mse", layers.LayerNormalization(epsilon=0.0, name="norm"), units=1), (x, COUNTS)

    finding = only(build, "sqrt_at_zero")
    assert (finding.layer, finding.rows) == ("norm", (9,))
    assert "Keras's own" in finding.remedy and "sqrt(" not in finding.remedy
