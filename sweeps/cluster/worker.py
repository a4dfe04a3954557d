"""One long-lived Ray Tune trial: load the workload once, then pull tasks until the sweep ends."""

import faulthandler
import os
import socket
import sys
from dataclasses import replace
from typing import Any

import ray
from ray import tune

from sweeps.cluster.messages import Launch
from sweeps.environment import use_threads
from sweeps.runner import Runner
from sweeps.tasks import Burst, Phase, Reply

# A lease holds about this much work: enough to hide a round trip, and little to lose or to wait for.
LEASE_SECONDS = 0.15
MAX_LEASE = 64


def work(_: dict[str, Any], *, launch: Launch, broker: Any, threads: int) -> None:
    _prepare_process(launch, threads)
    trial = tune.get_context().get_trial_id()
    name = f"{socket.gethostname()}:{os.getpid()}"
    runner = Runner(launch.job)
    runner.prepare()
    replies: list[Reply] = []
    most = 1
    while True:
        tasks = ray.get(broker.exchange.remote(trial, replies, most))
        replies = []
        for task in tasks:
            factor = task.steps / launch.job.config.steps if isinstance(task, Burst) else 10
            # This watchdog needs no interpreter lock, so it also ends a worker that hangs inside native code.
            faulthandler.dump_traceback_later(
                factor * launch.job.config.burst_timeout_seconds, exit=True, file=sys.__stderr__ or 2
            )
            replies.append(replace(runner.run(task), worker=name, threads=threads))
            faulthandler.cancel_dump_traceback_later()
        if seconds := [r.seconds for r in replies if isinstance(r.task, Burst) and r.task.phase is Phase.SEARCH]:
            most = max(min(int(LEASE_SECONDS * len(seconds) / sum(seconds)), MAX_LEASE), 1)


def _prepare_process(launch: Launch, threads: int) -> None:
    """Settings that TensorFlow reads once, when it starts."""
    os.environ["HOME"] = launch.home
    if not ray.get_runtime_context().get_accelerator_ids().get("GPU"):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # Ray leaves it unset, which shows every card
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    use_threads(threads)
