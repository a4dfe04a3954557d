"""One long-lived Ray Tune trial: load the workload once, then pull tasks until the sweep ends."""

import contextlib
import faulthandler
import gc
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from sweeps.cluster.leases import Leases
from sweeps.cluster.messages import Launch, Place
from sweeps.cluster.output import Output
from sweeps.cluster.settings import restore_home
from sweeps.project import bundle
from sweeps.system.credentials import scrub
from sweeps.system.environment import NODE_GPUS, use_threads
from sweeps.system.processes import TRACEBACK_SIGNAL, Identity
from sweeps.tasks import Burst, Explain, Failure, Phase, Reply, Task
from sweeps.workers.runner import Runner, failure_of

# A lease holds about this much work: enough to hide a round trip, and little to lose or to wait for.
LEASE_SECONDS = 0.15
OVERDUE_SECONDS = 2 * LEASE_SECONDS
MAX_LEASE = 64
# Loading and checking the workload get this many bursts' time, and never less than TensorFlow needs to start.
OPENING_BURSTS = 10
MIN_OPENING_SECONDS = 600.0
# When no worker can load the workload, those that still wait for a place get this long to do better.
RETIRED_PATIENCE_SECONDS = 60.0


def work(slot: dict[str, Any], *, launch: Launch, broker: Any) -> None:
    from ray import tune

    trial, host, threads = tune.get_context().get_trial_id(), socket.gethostname(), slot["threads"]
    gpus = _prepare_process(threads)
    job, timeout = launch.job, launch.job.config.burst_timeout_seconds
    opening_seconds = max(OPENING_BURSTS * timeout, MIN_OPENING_SECONDS)
    if launch.sent_from:
        job = bundle.moved(job, Path(launch.sent_from), bundle.shipped_code(), same_machine=False)
    name = f"{host}:{os.getpid()}" + (f":gpu{gpus[0]}" if gpus else "")
    file, node = (
        Path(tune.get_context().get_trial_dir(), f"{uuid.uuid4()}.log"),
        ray.get_runtime_context().get_node_id(),
    )
    output = Output(file, lambda lines: ray.get(broker.print.remote(trial, lines)))
    place = Place(node=node, name=name, process=Identity.own(), output=str(file), gpu=bool(gpus))
    ray.get(broker.tell.remote(Leases.join, trial, place))
    output.keep_sending()
    runner = Runner(job)
    try:
        with _watchdog(opening_seconds), _no_collection(), runner.trainer():
            warning = _unusable_gpu(host) if gpus else None
    except (Exception, SystemExit) as error:
        output.send()
        ray.get(broker.tell.remote(Leases.retire, trial, host, _scrubbed(failure_of(error))))
        while True:  # it keeps its place, or Ray would put the next worker on this node too
            time.sleep(RETIRED_PATIENCE_SECONDS)
            broker.tell.remote(Leases.judge_load_failure, True)
    ray.get(broker.tell.remote(Leases.ready, trial, warning))

    def run(task: Task) -> Reply:
        burst = task.burst if isinstance(task, Explain) else task
        seconds = timeout * burst.steps / job.config.steps if isinstance(burst, Burst) else 0.0
        with _watchdog(seconds if isinstance(task, Burst) else seconds + opening_seconds):
            reply = runner.run(task)
        output.send()
        return replace(reply, worker=name, threads=threads, failure=reply.failure and _scrubbed(reply.failure))

    replies: list[Reply] = []
    most = 1
    while True:
        tasks = ray.get(broker.exchange.remote(trial, replies, most))
        replies = run_lease(tasks, run, hand_in=lambda done: broker.tell.remote(Leases.take, trial, done))
        if seconds := [r.seconds for r in replies if isinstance(r.task, Burst) and r.task.phase is Phase.SEARCH]:
            most = max(min(int(LEASE_SECONDS * len(seconds) / sum(seconds)), MAX_LEASE), 1)


def run_lease(
    tasks: Sequence[Task], run: Callable[[Task], Reply], *, hand_in: Callable[[list[Reply]], object]
) -> list[Reply]:
    """Run tasks until they are done or overdue. What is done by then is handed in, even if the next one hangs."""
    replies: list[Reply] = []
    overdue = threading.Event()

    def hurry() -> None:
        overdue.set()
        if replies:
            hand_in(list(replies))

    timer = threading.Timer(OVERDUE_SECONDS, hurry)
    if len(tasks) > 1:
        timer.start()
    for task in tasks:
        replies.append(run(task))
        if overdue.is_set():
            break  # the rest go back, for other workers
    timer.cancel()
    return replies


def _prepare_process(threads: int | None) -> list[str]:
    """Make the settings that TensorFlow reads once, when it starts, and return this worker's cards."""
    restore_home()
    faulthandler.register(TRACEBACK_SIGNAL, file=2)
    gpus: list[str] = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # Ray leaves it unset, which shows every card
    node = next(one for one in ray.nodes() if one["NodeID"] == ray.get_runtime_context().get_node_id())  # type: ignore[no-untyped-call]
    os.environ[NODE_GPUS] = str(int(node["Resources"].get("GPU", 1)))
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    use_threads(threads)
    return gpus


def _unusable_gpu(host: str) -> str | None:
    """A warning if the workload has brought in a TensorFlow that cannot use this worker's card."""
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow is None or tensorflow.config.list_physical_devices("GPU"):
        return None
    return (
        f"{host} has a GPU that TensorFlow cannot use, so its bursts run on the CPU. "
        "Install the CUDA libraries there with our `[gpu]` extra (`pip install '.[gpu]'`), and check `nvidia-smi`."
    )


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Looking for garbage while TensorFlow is imported finds none, and takes a fifth of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # what is loaded now stays, so later collections need not look at it
        gc.enable()


@contextlib.contextmanager
def _watchdog(seconds: float) -> Iterator[None]:
    """End this process, with a traceback, after so long. It works inside native code too."""
    faulthandler.dump_traceback_later(min(seconds, 1e9), exit=True, file=sys.__stderr__ or 2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _scrubbed(failure: Failure) -> Failure:
    return replace(failure, message=scrub(failure.message), traceback=scrub(failure.traceback))
