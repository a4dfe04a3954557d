"""Memory and step time, each in a process of its own: `python -m benchmarks.footprint MEASURE MODEL fit|ours`.

A card's memory is imitated by TensorFlow's own allocator on the CPU. Both sides have the threads of a worker with one
core, except that `fit` keeps TensorFlow's usual ones for the pipelines that wait.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.release import ROOT
from benchmarks.store import measured
from sweeps.system.environment import child_environment, use_threads

DEVICE_MODELS, PIPELINES = ("wide", "convolutional", "sequences"), ("waiting", "py_dataset", "images")
BATCH_SIZE, STEPS, TIMED_STEPS = 16, 20, 200
IMITATED_CARD = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_ENABLE_ONEDNN_OPTS": "0"}


def both(measure: str, model: str) -> dict[str, dict[str, float]]:
    """The figures of `fit` and of `ours`."""

    def run(way: str) -> Any:
        environment = {k: v for k, v in child_environment().items() if not k.startswith(("TF_NUM_", "OMP_"))}
        command = [sys.executable, "-m", "benchmarks.footprint", measure, model, way]
        variables = IMITATED_CARD if measure == "device" else {}
        return json.loads(subprocess.check_output(command, env=environment | variables, cwd=ROOT).splitlines()[-1])

    return measured(f"footprint-{measure}-{model}", lambda: {way: run(way) for way in ("fit", "ours")})


def _fit(build: Callable[[], Any]) -> dict[str, Callable[[int], object]]:
    model, data = build()
    arguments = dict(zip("xy", data, strict=True), batch_size=BATCH_SIZE) if isinstance(data, tuple) else {"x": data}
    return {"burst": lambda steps: model.fit(**arguments, steps_per_epoch=steps, verbose=0)}


def _ours(build: Callable[[], Any], **config: Any) -> dict[str, Callable[[int], object]]:
    """A worker's tasks, in the order of a sweep that goes on to a remedy."""
    from stability import Settings
    from sweeps.project.job import load_job
    from sweeps.tasks import Burst, Diagnose, Inspect, Phase, Task, raise_failure
    from sweeps.workers.runner import Runner

    runner = Runner(load_job(build, {"space": {"batch_size": BATCH_SIZE}, "jit": "graph", "steps": STEPS} | config))
    settings = Settings(learning_rate=1e-4, batch_size=BATCH_SIZE)

    def do(*tasks: Task) -> None:
        for task in tasks:
            raise_failure(runner.run(task))

    def train(phase: Phase, runs: int = 1) -> Callable[[int], None]:
        return lambda steps: do(
            *(Burst(number=n, phase=phase, settings=settings, seed=n, steps=steps, mode="graph") for n in range(runs))
        )

    return {
        "checks": lambda _: do(Diagnose(seconds=3), Inspect()),
        "burst": train(Phase.SEARCH),
        "comparison": train(Phase.COMPARE),
        "confirmation": train(Phase.CONFIRM, 3),
        "burst again": train(Phase.SEARCH),
    }


def _measure(measure: str, name: str, way: str) -> dict[str, float]:
    if way == "ours" or name not in ("waiting", "py_dataset"):
        use_threads(1)
    import tensorflow as tf

    from benchmarks import large_models

    stages, found = {"fit": _fit, "ours": _ours}[way](getattr(large_models, name)), {}
    if measure == "time":
        stages["burst"](STEPS)
        started = time.perf_counter()
        stages["burst"](TIMED_STEPS)
        return {"burst": 1000 * (time.perf_counter() - started) / TIMED_STEPS}
    for stage, run in stages.items():
        run(STEPS)
        if measure == "host":
            found[stage] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        else:
            found[stage] = tf.config.experimental.get_memory_info("CPU:0")["peak"] / 2**20
            tf.config.experimental.reset_memory_stats("CPU:0")
    return found


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])), flush=True)
    os._exit(0)  # Freeing a tuned pipeline's iterator can take a minute.
