"""The host process: start or join Ray, keep the Tune trials alive, and relay between the driver and the broker."""

import contextlib
import queue
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeps.cluster import hosting, lookout, settings
from sweeps.cluster.broker import Broker
from sweeps.cluster.leases import Leases
from sweeps.cluster.messages import Capacity, Cluster, Fatal, Launch, Printed
from sweeps.system.credentials import scrub
from sweeps.tasks import Failure, Reply, Task

# A cluster of the user's that refuses our token never says so, and Ray would try for minutes.
JOIN_SECONDS = 90.0

# Ray imports these only to see whether they are installed, which takes seconds. Without the second, a private Ray
# also runs its lighter agents, as after a plain `pip install ray`.
UNUSED_MODULES = ("mlflow", "aiohttp")

_sending = threading.Lock()


def serve(channel: Connection, launch: Launch) -> None:
    def send(message: object) -> None:
        with _sending:
            channel.send(message)

    def in_background(action: Callable[[], None]) -> None:
        threading.Thread(target=_then_end, args=(action, launch, channel), daemon=True).start()

    submitted: queue.SimpleQueue[list[Task]] = queue.SimpleQueue()

    def listen() -> None:
        while True:
            submitted.put(channel.recv())

    unused = UNUSED_MODULES if launch.cluster is Cluster.PRIVATE else ()
    sys.modules.update(dict.fromkeys(set(unused) - set(sys.modules)))  # type: ignore[arg-type]  # None fails an import
    in_background(listen)  # from the first moment, so that the driver's death is noticed while Ray starts
    _start_ray(launch, send)
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ray.remote(Broker).options(num_cpus=0, scheduling_strategy=here, max_concurrency=10_000)
    broker: Any = actor.remote(launch.job.config.burst_timeout_seconds)

    def pass_tasks() -> None:
        while True:
            broker.tell.remote(Leases.put, submitted.get())

    def pass_messages() -> None:
        speaker = ""
        while True:
            messages = ray.get(broker.messages.remote())
            # Output goes first, since a reply may end the sweep, and this process with it.
            for printed in (message for message in messages if isinstance(message, Printed)):
                heading, speaker = f"\n--- worker {printed.worker}\n" * (printed.worker != speaker), printed.worker
                with contextlib.suppress(OSError):  # the driver is the one to explain a full disk
                    print(heading + printed.lines.decode(errors="replace"), end="", flush=True)
            if replies := [message for message in messages if isinstance(message, Reply)]:
                send(replies)
            for message in messages:
                if not isinstance(message, Reply | Printed):
                    send(message)

    in_background(pass_tasks)
    in_background(pass_messages)
    in_background(lambda: lookout.keep_watch(broker))
    from sweeps.cluster import trials  # Tune is imported while the broker starts

    send(Capacity(workers=trials.current_slots(launch).count))
    trials.run_trials(launch, broker)


def _start_ray(launch: Launch, send: Callable[[object], None]) -> None:
    runtime_env: dict[str, Any] = {"pip": list(launch.requirements)} if launch.requirements else {}
    if launch.cluster in (Cluster.JOINED, Cluster.RAY_JOB):
        if launch.working_directory:
            runtime_env |= {"working_dir": launch.working_directory, "env_vars": settings.EVERYWHERE}
        _join(launch.address, runtime_env, send)
        return
    # On Slurm the head runs no workers: every node, this one too, joins it in the same way.
    idle = launch.cluster is Cluster.SLURM
    ray.init(
        address="local",
        num_cpus=0 if idle else None,
        num_gpus=0 if idle or settings.cards_are_hidden() else None,
        include_dashboard=False,
        object_store_memory=settings.OBJECT_STORE_BYTES,
        runtime_env=runtime_env,
        _temp_dir=launch.temp,
    )
    if launch.cluster is Cluster.SLURM:
        from sweeps.cluster.slurm import start_nodes

        start_nodes(ray.get_runtime_context().gcs_address, joined=lambda: len(ray.nodes()) - 1)  # type: ignore[no-untyped-call]


def _join(address: str, runtime_env: dict[str, Any], send: Callable[[object], None]) -> None:
    def refuse(cause: str) -> None:
        message = (
            f"Cannot join the Ray cluster at {address}: {scrub(cause)}\nRun this on one of its nodes, with the "
            "cluster's token in RAY_AUTH_TOKEN. From any other machine, use `stability submit`."
        )
        send(Fatal(Failure(message=message, bad_input=True)))

    patience = threading.Timer(JOIN_SECONDS, refuse, [f"no answer within {JOIN_SECONDS:g} seconds."])
    patience.daemon = True
    patience.start()
    try:
        ray.init(address=address, runtime_env=runtime_env)
    except Exception as error:
        refuse(str(error).strip().partition("\n")[0])
        raise
    finally:
        patience.cancel()


def _then_end(action: Callable[[], None], launch: Launch, channel: Connection) -> NoReturn:
    def explained() -> None:
        try:
            action()
        except ray.exceptions.RuntimeEnvSetupError as error:
            message = f"Installing the requirements failed.\n{scrub(str(error))[-3000:]}"
            with _sending:
                channel.send(Fatal(Failure(message=message, bad_input=True)))

    hosting.then_end(explained, launch)


if __name__ == "__main__":
    hosting.main(lambda driver, launch: _then_end(lambda: serve(driver, launch), launch, driver))
