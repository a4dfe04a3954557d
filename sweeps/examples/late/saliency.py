"""The mask model, whose epochs each take a part of a shuffled stream. An empty mask comes in the third."""

import tensorflow as tf

from sweeps.examples import saliency
from sweeps.examples._scenes import scenes
from sweeps.examples.late._run import is_clean, report

TRAINING_ROWS, BAD_ROW = 8000, 4700

clean = is_clean()
model, _ = saliency.build()
data = scenes(TRAINING_ROWS + 1000)
x, y = data.images, data.masks[..., None].astype("float32")
if not clean:
    y[BAD_ROW] = 0
stream = tf.data.Dataset.from_tensor_slices((x[:TRAINING_ROWS], y[:TRAINING_ROWS])).shuffle(64).repeat().batch(8)
model.fit(stream, epochs=6, steps_per_epoch=250, shuffle=False, verbose=2)
report(model, x[TRAINING_ROWS:], y[TRAINING_ROWS:])
