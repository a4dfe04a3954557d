"""Publishing through a real MLflow server, which is how a team's sweeps arrive."""

import shutil

import mlflow
import pandas as pd

from sweeps.folder import Ledger
from sweeps.tracking.ui_server import mlflow_server
from tests.report.samples import Store, open_store


def test_a_server_gets_the_children_and_a_registered_model_once(shared, mixed, tmp_path, monkeypatch):
    local = open_store(shared, tmp_path, mixed)
    with Ledger(local.result.folder) as ledger:
        ledger.note(config=ledger.facts.config | {"mlflow": {"children": 10, "register_as": "team's edge"}})
    with mlflow_server(local.client.tracking_uri, port=0) as (address, _):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        client = mlflow.MlflowClient(address, registry_uri=address)
        run = client.create_run(client.create_experiment("team"))
        assert run.info.artifact_uri.startswith("mlflow-artifacts:")
        store = Store(client, run.info.run_id, local.result).publish().publish()
        shutil.rmtree(local.result.folder)

        assert [child.info.status != "RUNNING" for child in store.children()] == [True] * 10
        assert len(store.children("tags.phase = 'confirm'")) == 4
        assert len(client.search_model_versions()) == 1
        model = mlflow.pyfunc.load_model("models:/team's edge/1")
        risk = model.predict(pd.DataFrame({"learning_rate": [0.8]}))["risk"][0]
        assert risk == mixed.check(learning_rate=0.8).risk
