"""Reach the MLflow store, and find or create a sweep's run in it."""

import json
import os
import socket
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlsplit

import requests
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from sweeps.errors import SweepError
from sweeps.folder import Ledger, SweepFolder, write_whole
from sweeps.folder.paths import MlflowLink
from sweeps.system.credentials import public_uri
from sweeps.tracking import store

DEFAULT_EXPERIMENT = "stability-sweep"
# Without it, MLflow shows the experiment as one of generative AI.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
SWEEP_ID_TAG = "stability.sweep_id"
JOB_ID_TAG = "stability.job_id"
STATE_TAG = "stability.state"
BURSTS_TAG = "stability.bursts_done"
DRIVER_TAG = "stability.driver"
HEARTBEAT_TAG = "stability.heartbeat"
ARTIFACTS = "mlflow-artifacts"
PROBE_SECONDS = 5.0
# What a proxy answers for a server that is down.
GATEWAY_ERRORS = (502, 503, 504)
DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}


class UnreachableError(SweepError):
    """Nothing answers at the store's address."""


def connect(*, probe_seconds: float = PROBE_SECONDS) -> MlflowClient:
    """A client for this process's MLFLOW_TRACKING_URI. Raises within seconds if the store is down."""
    uri = os.environ[store.VARIABLE]
    _probe(uri, probe_seconds)
    if file := store.sqlite_file(uri):
        _create_database(file)
    return MlflowClient(uri, registry_uri=uri)


def _probe(uri: str, seconds: float) -> None:
    parts = urlsplit(uri)
    try:
        if parts.scheme in ("http", "https"):
            status = requests.get(f"{uri.rstrip('/')}/health", timeout=seconds).status_code
            if status in GATEWAY_ERRORS:
                raise UnreachableError(f"HTTP status {status}")
        elif parts.hostname and (port := parts.port or DATABASE_PORTS.get(parts.scheme.partition("+")[0])):
            socket.create_connection((parts.hostname, port), timeout=seconds).close()
    except requests.exceptions.SSLError:
        pass  # something answers, and MLflow has TLS settings of its own
    except (requests.Timeout, TimeoutError):
        raise UnreachableError(f"no answer within {seconds:g} seconds") from None
    except OSError:
        raise UnreachableError("cannot connect") from None


def _create_database(path: Path) -> None:
    """Create the tables under another name: a process that is killed midway would leave a store that never opens."""
    if path.exists():
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            partial = path.with_name(f".{path.name}.partial")
            for leftover in (partial, partial.with_name(f"{partial.name}-journal")):
                leftover.unlink(missing_ok=True)
            # A client would paste the working directory into SQL, which an apostrophe in it breaks.
            SqlAlchemyStore(store.sqlite_uri(partial), path.with_name(ARTIFACTS).as_uri())  # type: ignore[no-untyped-call]
            partial.replace(path)


def open_run(client: MlflowClient, folder: SweepFolder) -> Run:
    """The sweep's one parent run, which is created only if the store has none."""
    with Ledger(folder) as ledger:
        sweep_id, config = ledger.facts.id, ledger.facts.config
    with FileLock(folder.link_lock):  # a killed driver's publisher may still be at it
        run = run_by_id(client, folder.run_id)
        if run is None:
            experiment = experiment_id(client, config["mlflow"].get("experiment") or DEFAULT_EXPERIMENT)
            found = client.search_runs([experiment], f"tags.`{SWEEP_ID_TAG}` = '{sweep_id}'", max_results=1)
            run = (
                found[0]
                if found
                else client.create_run(experiment, run_name=folder.path.name, tags={SWEEP_ID_TAG: sweep_id})
            )
        link(folder, run)
    return run


def run_by_id(client: MlflowClient, run_id: str | None) -> Run | None:
    try:
        run = client.get_run(run_id) if run_id else None
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return run if run and run.info.lifecycle_stage == "active" else None


def link(folder: SweepFolder, run: Run) -> None:
    uri = public_uri(os.environ[store.VARIABLE])
    found = MlflowLink(run_id=run.info.run_id, experiment_id=run.info.experiment_id, tracking_uri=uri)
    if found != folder.link:
        write_whole(folder.link_file, json.dumps(asdict(found)))


def experiment_id(client: MlflowClient, name: str) -> str:
    file = store.sqlite_file(os.environ[store.VARIABLE])
    # A SQLite store keeps its artifacts beside it, and not in whichever folder the first sweep started in.
    artifacts = file.with_name(ARTIFACTS).as_uri() if file else None
    try:
        experiment = client.get_experiment_by_name(name)
        return str(
            experiment.experiment_id if experiment else client.create_experiment(name, artifacts, EXPERIMENT_TAGS)
        )
    except MlflowException:
        if (experiment := client.get_experiment_by_name(name)) is None:
            raise
        return str(experiment.experiment_id)  # another sweep created it first
