"""Look at workers from outside their processes, since one that is frozen or dead cannot speak for itself."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeps.cluster.leases import Leases
from sweeps.cluster.output import read_lines
from sweeps.cluster.patience import LOOK_SECONDS
from sweeps.system import processes

# A node that does not answer within this time is left to Ray, which gives a silent node up after about a minute.
NODE_SECONDS = 15.0

T = TypeVar("T")


def keep_watch(broker: Any) -> NoReturn:
    """Have overdue bursts run elsewhere too, and end the workers that hang. Tune then starts new ones."""
    while True:
        time.sleep(LOOK_SECONDS)
        for worker, place in ray.get(broker.tell.remote(Leases.review)).items():
            activity = _on(place.node, processes.activity_of, place.process)
            if activity and ray.get(broker.tell.remote(Leases.hangs, worker, place, activity)):
                _on(place.node, processes.end_with_traceback, place.process)


def fetch_last_words(broker: Any, worker: str) -> None:
    """Hand in what a dead worker printed and never sent, such as the trace of a segmentation fault."""
    while found := ray.get(broker.tell.remote(Leases.unread, worker)):
        place, start = found
        if not (lines := _on(place.node, read_lines, place.output, start, True)):
            return
        ray.get(broker.print.remote(worker, lines))


def _on(node: str, function: Callable[..., T], *arguments: Any) -> T | None:
    """Call a function on a node. None if the node, the process or the file is gone."""
    with contextlib.suppress(ray.exceptions.RayError, OSError):
        if node == ray.get_runtime_context().get_node_id():
            return function(*arguments)
        result: T = ray.get(_agent(node).call.remote(function, *arguments), timeout=NODE_SECONDS)
        return result
    return None


class _Agent:
    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)


@functools.cache
def _agent(node: str) -> Any:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(_Agent).options(num_cpus=0, scheduling_strategy=there, max_restarts=-1).remote()
