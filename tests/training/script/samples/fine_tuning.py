"""Trains a head, goes back to its best checkpoint, and then fine-tunes the whole model."""

import numpy as np
from tensorflow import keras

rng = np.random.default_rng(0)
x = rng.normal(size=(256, 4)).astype("float32")
y = (x[:, 0] > 0.5).astype("int32")
base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16), keras.layers.BatchNormalization()])
base.trainable = False
model = keras.Sequential([keras.Input((4,)), base, keras.layers.Dropout(0.1), keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
best = keras.callbacks.ModelCheckpoint("head.weights.h5", save_weights_only=True)
model.fit(x, y, epochs=8, callbacks=[best, keras.callbacks.CSVLogger("head.csv")])
model.load_weights("head.weights.h5")

base.trainable = True
model.compile(keras.optimizers.Adam(1e-3), "binary_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=16, epochs=3, class_weight={0: 1.0, 1: 2.0})
