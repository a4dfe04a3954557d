"""Each workload without its validation rows, which no sweep sees. A release imports this too, so it needs no more."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import models
from sweeps.examples.diabetes import build as build_diabetes
from sweeps.examples.digits import build as build_digits

BUILDS = {
    "digits": build_digits,
    "diabetes": build_diabetes,
    **{name: getattr(models, name) for name in ("rnn", "cnn", "transformer", "dropout", "residual", "friedman")},
    **{name: getattr(models, name) for name in ("selu", "autoencoder", "inpainting", "gated", "topics")},
    **{name: getattr(models, name) for name in ("noisy", "recommender", "fine_tuning")},
}
VALIDATION_SHARE = 0.2


def divided(name: str) -> tuple[Any, tuple[Any, Any], tuple[Any, Any]]:
    """The model, its training data and its validation data."""
    model, (x, y) = BUILDS[name]()
    validation, training = np.split(np.random.default_rng(7).permutation(len(y)), [int(VALIDATION_SHARE * len(y))])
    return model, (x[training], y[training]), (x[validation], y[validation])


def __getattr__(name: str) -> Callable[[], Any]:
    """`benchmarks.splits:NAME` is a workload."""
    if name not in BUILDS:
        raise AttributeError(name)
    return lambda: divided(name)[:2]
