"""Reach the MLflow store, and find or create a sweep's run in it."""

import json
import os
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient

from sweeps import folders
from sweeps.ledger import Ledger

DEFAULT_EXPERIMENT = "stability-sweep"
SWEEP_ID_TAG = "stability.sweep_id"


def open_run(folder: Path) -> tuple[MlflowClient, str]:
    """A client, and the id of the sweep's one parent run."""
    with Ledger(folder) as ledger:
        sweep_id, config = ledger.fact("id"), ledger.fact("config")
    name = config["mlflow"].get("experiment") or DEFAULT_EXPERIMENT
    store = folders.RUNS.absolute()
    store.mkdir(exist_ok=True)
    named = os.environ.get("MLFLOW_TRACKING_URI")
    uri = named or f"sqlite:///{store / 'mlflow.db'}"
    with FileLock(store / ".mlflow.lock"):  # two sweeps must not create the tables at once
        client = MlflowClient(uri, registry_uri=uri)
        experiment = client.get_experiment_by_name(name)
        artifacts = None if named else (store / "mlflow-artifacts").as_uri()
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name, artifacts)
    found = client.search_runs([experiment_id], f"tags.`{SWEEP_ID_TAG}` = '{sweep_id}'")
    run = found[0] if found else client.create_run(experiment_id, run_name=folder.name, tags={SWEEP_ID_TAG: sweep_id})
    link = {"run_id": run.info.run_id, "experiment_id": experiment_id, "tracking_uri": uri}
    folders.write_whole(folder / folders.MLFLOW_LINK, json.dumps(link))
    return client, run.info.run_id
