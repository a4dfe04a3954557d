"""A regression whose warm-up aims a hundred times too high, so that its rate climbs past the edge."""

import keras
import numpy as np

from sweeps.examples.late._run import is_clean, report

TRAINING_ROWS = 8000

peak = 0.01 if is_clean() else 1.0
random = np.random.default_rng(0)
x = random.normal(size=(TRAINING_ROWS + 2000, 10)).astype("float32")
y = np.tanh(x @ random.normal(size=(10, 1))) + random.normal(0, 0.4, (len(x), 1))
model = keras.Sequential([keras.Input((10,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)])
rate = keras.optimizers.schedules.CosineDecay(0.0, 1000, warmup_target=peak, warmup_steps=2000)
model.compile(keras.optimizers.SGD(rate, momentum=0.9), "mse")
model.fit(x[:TRAINING_ROWS], y[:TRAINING_ROWS], epochs=13, verbose=2)
report(model, x[TRAINING_ROWS:], y[TRAINING_ROWS:])
