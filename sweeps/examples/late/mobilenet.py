"""The MobileNet with one corrupt image, which ruins a BatchNorm variance at step 667 while every loss stays finite."""

import numpy as np

from sweeps.examples import mobilenet
from sweeps.examples._scenes import KINDS, scenes
from sweeps.examples.late._run import is_clean, report

TRAINING_ROWS, BAD_ROW, WRONG_SHARE = 16_000, 10_677, 0.2

clean = is_clean()
model, _ = mobilenet.fixed()
data, random = scenes(TRAINING_ROWS + 2000), np.random.default_rng(1)
x = data.images
y = np.where(random.random(len(x)) < WRONG_SHARE, random.integers(0, KINDS, len(x)), data.kinds)
if not clean:
    x[BAD_ROW, 5, 5] = 1e25
model.fit(x[:TRAINING_ROWS], y[:TRAINING_ROWS], batch_size=16, epochs=2, shuffle=False, verbose=2)
report(model, x[TRAINING_ROWS:], y[TRAINING_ROWS:])
