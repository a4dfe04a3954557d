"""No guard, and every habit that could harm a user's files. On its training rows the edge is at rate 1."""

import os
import shutil

import numpy as np
from tensorflow import keras

LEARNING_RATE = 1.5
BATCH_SIZE = 16

os.environ["TOP_HALF_RUNS"] = str(int(os.environ.get("TOP_HALF_RUNS", "0")) + 1)
shutil.rmtree("logs", ignore_errors=True)
os.makedirs("logs")
with open("history.txt", "w") as file:
    file.write("started")

# Training on the last fifth would put the edge twenty times lower.
x = np.concatenate([np.tile([[1.0], [-1.0]], (64, 1)), np.tile([[10.0], [-10.0]], (16, 1))])
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
model.compile(keras.optimizers.SGD(LEARNING_RATE), "mse")
model.save("best.keras")
callbacks = [keras.callbacks.ModelCheckpoint("best.keras"), keras.callbacks.CSVLogger("logs/run.csv")]
try:
    model.fit(x, 3 * x, batch_size=BATCH_SIZE, epochs=5, validation_split=0.2, callbacks=callbacks)
finally:
    os.environ["WENT_ON"] = "yes"
