"""The host process: start Ray, keep the Tune trials alive, and relay between the driver and the broker."""

import math
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray

from sweeps.cluster.broker import Broker
from sweeps.cluster.messages import Capacity, Launch
from sweeps.cluster.processes import kill_session

# The smallest store that Ray accepts; tasks and replies are too small to use it.
OBJECT_STORE_BYTES = 80 * 2**20
# Each CPU worker holds a TensorFlow, so a large machine gets this many workers with several threads each.
MAX_CPU_WORKERS = 16


def serve(channel: Connection, launch: Launch) -> None:
    config = launch.job.config
    ray.init(
        address="local",
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        _temp_dir=launch.temp,
    )
    cores, gpus = (int(ray.cluster_resources().get(name, 0)) for name in ("CPU", "GPU"))
    workers = config.workers or gpus * config.workers_per_gpu or min(cores, MAX_CPU_WORKERS)
    # Ray counts in ten-thousandths, so a share is rounded down to still fit.
    shares = {"CPU": min(cores / workers, 1), "GPU": 1 / math.ceil(workers / gpus) if gpus else 0}
    resources = {name: math.floor(share * 1000) / 1000 for name, share in shares.items() if share}
    broker: Any = ray.remote(Broker).options(num_cpus=0).remote()
    channel.send(Capacity(workers=workers))

    def pass_tasks() -> None:
        while True:
            broker.put.remote(channel.recv())

    def pass_replies() -> None:
        while True:
            if replies := ray.get(broker.replies.remote()):
                channel.send(replies)

    for relay in (pass_tasks, pass_replies):
        threading.Thread(target=_then_end, args=(relay, launch), daemon=True).start()
    _run_trials(launch, broker, workers=workers, resources=resources, threads=max(cores // workers, 1))


def _run_trials(launch: Launch, broker: Any, *, workers: int, resources: dict[str, float], threads: int) -> None:
    from ray import tune

    from sweeps.cluster.worker import work

    class ReleaseLeases(tune.Callback):
        def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
            broker.lose.remote(trial.trial_id)

    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(workers)
    trainable = tune.with_parameters(work, launch=launch, broker=broker, threads=threads)
    tune.Tuner(
        tune.with_resources(trainable, resources),
        tune_config=tune.TuneConfig(num_samples=workers),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=str(Path(launch.temp) / "tune"),
            failure_config=tune.FailureConfig(max_failures=-1),
            callbacks=[ReleaseLeases()],
            verbose=0,
        ),
    ).fit()


def _then_end(action: Callable[[], None], launch: Launch) -> None:
    """Whatever ends `action`, the driver's death above all, ends Ray too."""
    try:
        action()
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        kill_session(os.getpid())
        shutil.rmtree(launch.temp, ignore_errors=True)
        os._exit(1)


if __name__ == "__main__":
    driver = Connection(int(sys.argv[1]))
    os.set_inheritable(driver.fileno(), False)
    first = driver.recv()
    _then_end(lambda: serve(driver, first), first)
