"""The digits sweep as people write it with Ray Tune: `python -m benchmarks.tune_peer usual|tuned TRIALS`.

Both use OptunaSearch (TPE), reuse their actors, log nothing and keep the data in memory. The usual way builds a
model for each trial. The hand-tuned one traces a single model per worker, and runs a trial in one execution.
`jit_compile=True` leaves such a trial as slow as it was, since Keras compiles the step and not its loop.
"""

import math
import os
import sys
from typing import Any

import numpy as np
import ray
from ray import tune
from ray.tune.search.optuna import OptunaSearch

STEPS = 200
# TPE needs a number for a trial that went NaN.
DIVERGED_LOSS = 25.0
SPACE = {
    "learning_rate": tune.loguniform(1e-5, 1e2),
    "batch_size": tune.choice([8, 32, 128]),
    "init_scale": tune.loguniform(0.25, 4),
    "clip": tune.loguniform(0.1, 10),
    "clipped": tune.choice([True, False]),
}
# A threshold that no gradient reaches. Infinity would make `clip_by_global_norm` give NaN.
NO_CLIP = 1e30


class Usual(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        import keras

        from sweeps.examples import digits

        self.keras, self.random = keras, np.random.default_rng()
        self.model, (self.x, self.y) = digits.build()

    def reset_config(self, config: dict[str, Any]) -> bool:
        return True

    def prepare(self) -> Any:
        model = self.keras.models.clone_model(self.model)
        for layer in model.layers:
            layer.kernel.assign(layer.kernel * self.config["init_scale"])
        clip = self.config["clip"] if self.config["clipped"] else None
        optimizer = self.keras.optimizers.Adam(self.config["learning_rate"], global_clipnorm=clip)
        model.compile(optimizer, self.model.loss)
        return model

    def step(self) -> dict[str, Any]:
        size = self.config["batch_size"]
        rows = self.random.integers(len(self.y), size=STEPS * size)
        loss = self.prepare().fit(self.x[rows], self.y[rows], size, shuffle=False, verbose=0).history["loss"][-1]
        return {"loss": min(loss, DIVERGED_LOSS) if math.isfinite(loss) else DIVERGED_LOSS, "done": True}


class Tuned(Usual):
    def setup(self, config: dict[str, Any]) -> None:
        import tensorflow as tf

        super().setup(config)
        self.clip = clip = tf.Variable(1.0)

        class ClippedAdam(self.keras.optimizers.Adam):
            def apply(self, gradients: Any, variables: Any = None) -> None:
                super().apply(tf.clip_by_global_norm(gradients, clip)[0], variables)

        self.model.compile(ClippedAdam(), self.model.loss, steps_per_execution=STEPS)
        self.model.optimizer.build(self.model.trainable_variables)
        self.unused = [variable.numpy() for variable in self.model.optimizer.variables]

    def prepare(self) -> Any:
        def drawn(shape: tuple[int, ...]) -> Any:
            limit = self.config["init_scale"] * math.sqrt(6 / sum(shape))
            return self.random.uniform(-limit, limit, shape) if len(shape) == 2 else np.zeros(shape)

        self.model.set_weights([drawn(tuple(weight.shape)) for weight in self.model.weights])
        self.model.optimizer.set_weights(self.unused)
        self.model.optimizer.learning_rate = self.config["learning_rate"]
        self.clip.assign(self.config["clip"] if self.config["clipped"] else NO_CLIP)
        return self.model


if __name__ == "__main__":
    ray.init(address="local", include_dashboard=False, log_to_driver=False, _temp_dir=os.environ["HOME"])
    workers = int(ray.cluster_resources()["CPU"])
    results = tune.Tuner(
        {"usual": Usual, "tuned": Tuned}[sys.argv[1]],
        param_space=SPACE,
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            search_alg=OptunaSearch(seed=0),
            num_samples=int(sys.argv[2]),
            reuse_actors=True,
            max_concurrent_trials=2 * workers,  # keeps a trial waiting for each worker
        ),
        run_config=tune.RunConfig(
            verbose=0, storage_path=os.environ["HOME"], checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False)
        ),
    ).fit()
    sys.exit(bool(results.num_errors))
