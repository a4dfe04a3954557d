"""The optimizer says 0.001, and a scheduler trains at 1.5 for 100 epochs. MLflow logs it all."""

import mlflow
import numpy as np
from tensorflow import keras

mlflow.set_tracking_uri("sqlite:///mine.db")
mlflow.set_experiment("mine")
mlflow.autolog()

x = np.tile([[1.0], [-1.0]], (64, 1))
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
model.compile(keras.optimizers.SGD(0.001), "mse")
scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 1.5 if epoch < 100 else 0.15)
with mlflow.start_run():
    mlflow.log_param("rows", len(x))
    model.fit(x, 3 * x, batch_size=16, epochs=120, callbacks=[scheduler, keras.callbacks.ReduceLROnPlateau("loss")])
