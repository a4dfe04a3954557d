"""Keep one Ray Tune trial alive for each worker that the cluster has room for, as nodes come and go."""

import math
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ray
from ray import tune

from sweeps.cluster.capacity import Node, Slots, awaited_gpus, slots_for
from sweeps.cluster.leases import Leases
from sweeps.cluster.lookout import fetch_last_words
from sweeps.cluster.messages import Cluster, Launch
from sweeps.cluster.worker import work
from sweeps.config.schema import MAX_WORKERS

LOOK_SECONDS = 1.0
# When no worker has found a place for this long, the user is told why nothing happens.
CROWDED_SECONDS = 60.0


def current_slots(launch: Launch) -> Slots:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    nodes = [Node(cores=int(found.get("CPU", 0)), gpus=int(found.get("GPU", 0))) for found in resources]
    return slots_for(nodes, launch.job.config, private=launch.cluster is Cluster.PRIVATE)


class _Openings(tune.search.Searcher):
    """Suggests a trial whenever the cluster has room for one more."""

    def __init__(self, launch: Launch, broker: Any) -> None:
        super().__init__(metric="unused", mode="min")  # no trial ever reports
        self._launch, self._broker = launch, broker
        self._kinds: dict[str, str] = {}
        self._slots: Slots | None = None
        self._looked = -math.inf

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if self._slots is None or time.monotonic() > self._looked + LOOK_SECONDS:
            before, self._slots, self._looked = self._slots, current_slots(self._launch), time.monotonic()
            if self._slots != before:
                self._broker.tell.remote(Leases.expect, self._slots.count)
        may_grow = self._slots.kind == "CPU" and self._launch.cluster in (Cluster.JOINED, Cluster.RAY_JOB)
        for slots in [self._slots, *[awaited_gpus(self._launch.job.config)] * may_grow]:
            if list(self._kinds.values()).count(slots.kind) < slots.count:
                self._kinds[trial_id] = slots.kind
                return asdict(slots)
        return None

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Tune gives up on a trial that dies while it starts, so its place is open."""
        self._kinds.pop(trial_id, None)

    def save(self, checkpoint_path: str) -> None:
        """The ledger is the only state that is kept."""


class _Watch(tune.Callback):
    """Tells the broker of workers that die, and the user of a cluster that has no room."""

    def __init__(self, broker: Any) -> None:
        self._broker = broker
        self._complain_at = time.monotonic() + CROWDED_SECONDS

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._complain_at = math.inf

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if time.monotonic() > self._complain_at:
            self._complain_at = math.inf
            self._broker.tell.remote(Leases.say, "The sweep had to wait for workers: the cluster had no room for any.")

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        fetch_last_words(self._broker, trial.trial_id)
        # Waiting keeps this from overtaking the restarted worker's first call.
        ray.get(self._broker.tell.remote(Leases.lose, trial.trial_id, _cause(trial)))

    on_trial_error = on_trial_recover


def _cause(trial: Any) -> str:
    """Ray's account of a trial's last death."""
    try:
        account = Path(trial.error_file).read_text(errors="replace")
    except (OSError, TypeError):
        return ""
    return account.rpartition("Failure # ")[2].partition("\n")[2].strip()


def run_trials(launch: Launch, broker: Any) -> None:
    """Never returns, unless Tune fails."""
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(MAX_WORKERS)
    os.environ["TUNE_GLOBAL_CHECKPOINT_S"] = str(10**9)
    trainable = tune.with_parameters(work, launch=launch, broker=broker)
    tune.Tuner(
        tune.with_resources(trainable, lambda slot: tune.PlacementGroupFactory([{slot["kind"]: slot["share"]}])),
        tune_config=tune.TuneConfig(search_alg=_Openings(launch, broker), num_samples=-1),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=str(Path(launch.temp) / "tune"),
            failure_config=tune.FailureConfig(max_failures=-1),
            callbacks=[_Watch(broker)],
            verbose=0,
        ),
    ).fit()
