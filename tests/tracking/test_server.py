"""Publishing through a real MLflow server, which is how a team's sweeps arrive."""

import contextlib
import os
import shutil

import mlflow
import pandas as pd
import pytest

from sweeps.folder import Ledger
from tests.faults.servers import answers, free_port, running
from tests.report.samples import Store, open_store
from tests.support import command_environment


@contextlib.contextmanager
def old_server(folder):
    """`.ci/old-stacks` names a Python that has MLflow 2."""
    if not (python := os.environ.get("OLD_MLFLOW_PYTHON")):
        pytest.skip("needs OLD_MLFLOW_PYTHON")
    address = f"http://127.0.0.1:{(port := free_port())}"
    command = [python, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{folder}/old.db", "--artifacts-destination", folder / "old"]
    env = command_environment(PATH=f"{os.path.dirname(python)}:{os.environ['PATH']}")  # noqa: PTH120
    with running(command, folder / "old.log", env=env, ready=lambda: answers(f"{address}/health")):
        yield address


@pytest.mark.xdist_group("mlflow-server")
@pytest.mark.parametrize("version", ["today's", "MLflow 2"])
def test_a_server_gets_the_children_and_a_registered_model_once(shared, mixed, tmp_path, monkeypatch, request, version):
    local = open_store(shared, tmp_path, mixed)
    with Ledger(local.result.folder) as ledger:
        ledger.note(config=ledger.facts.config | {"mlflow": {"children": 10, "register_as": "team's edge"}})
    server = (
        old_server(tmp_path) if version == "MLflow 2" else contextlib.nullcontext(request.getfixturevalue("server").uri)
    )
    with server as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        client = mlflow.MlflowClient(address, registry_uri=address)
        run = client.create_run(client.create_experiment("team"))
        assert run.info.artifact_uri.startswith("mlflow-artifacts:")
        store = Store(client, run.info.run_id, local.result).publish().publish()
        shutil.rmtree(local.result.folder)

        assert [child.info.status != "RUNNING" for child in store.children()] == [True] * 10
        assert len(store.children("tags.phase = 'confirm'")) == 4
        assert len(client.search_model_versions(f"run_id = '{store.run_id}'")) == 1
        assert store.run.info.status == "FINISHED"
        model = mlflow.pyfunc.load_model("models:/team's edge/1")
        risk = model.predict(pd.DataFrame({"learning_rate": [0.8]}))["risk"][0]
        assert risk == mixed.check(learning_rate=0.8).risk
