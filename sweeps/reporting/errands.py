"""The child process of `remote`: one errand to the MLflow store, answered in one line of JSON."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run

from sweeps import driver, folders
from sweeps.credentials import public_uri, scrub
from sweeps.errors import InputError, SweepError
from sweeps.ledger import FILE_NAME, Ledger, State
from sweeps.reporting import store, tracking
from sweeps.reporting.mirror import HEARTBEAT_SECONDS, Mirror
from sweeps.reporting.remote import RUN_ID

# A run whose driver has been silent for this long is interrupted. It allows for slow uploads and unequal clocks.
SILENT_SECONDS = 120.0
# Before a run is taken over, its heartbeat is watched for this long, which needs no clock but ours.
LISTEN_SECONDS = 4 * HEARTBEAT_SECONDS
# A download may meet a ledger that the server is just replacing.
DOWNLOAD_ATTEMPTS = 3
ANSWER_FILES = (folders.TABLE, folders.REPORT, folders.ANSWER)


def fetch(name: str) -> Path:
    client = tracking.connect()
    run = _find(client, name)
    with tempfile.TemporaryDirectory(prefix="stability-") as temp:
        _download(client, run, Path(temp), have_code=False)
        folder = folders.new_folder(run.info.run_id, folders.RUNS / run.info.run_id)
        (folder / folders.COPY_MARK).touch()
        _install(Path(temp), folder, run)
    return folder


def refresh(name: str) -> Path:
    client, folder = tracking.connect(), Path(name)
    run = _find(client, folders.mlflow_link(folder).get("run_id", ""))
    with tempfile.TemporaryDirectory(prefix="stability-") as temp:
        _download(client, run, Path(temp), have_code=(folder / folders.CODE_ARCHIVE).is_file())
        _install(Path(temp), folder, run)
    return folder


def take_over(name: str) -> Path:
    client, run_id = tracking.connect(), folders.mlflow_link(Path(name)).get("run_id", "")
    first, deadline = _find(client, run_id), time.monotonic() + LISTEN_SECONDS
    while _state(run := _find(client, run_id)) is State.RUNNING and time.monotonic() < deadline:
        if run.data.tags.get(tracking.HEARTBEAT_TAG) != first.data.tags.get(tracking.HEARTBEAT_TAG):
            raise InputError(f"Sweep {run_id} is still running elsewhere. Wait for it, or stop it first.")
        time.sleep(1)
    return refresh(name)


def register(name: str) -> Path:
    client, folder = tracking.connect(), Path(name)
    run = tracking.open_run(client, folder)
    if store.is_on_this_disk(run.info.artifact_uri):
        client.set_terminated(run.info.run_id, "FAILED")
        raise InputError(
            f"The job's results would be lost with its node: MLflow keeps this experiment's files at "
            f"{run.info.artifact_uri}, a path on whichever machine writes them. Start the server with "
            "--artifacts-destination, and name a new experiment under `mlflow:` in the config."
        )
    Mirror(folder).tell(State.QUEUED)
    return folder


def close_run(name: str) -> Path:
    with Ledger(Path(name)) as ledger:
        state = State(ledger.fact("state"))
    (Path(name) / folders.LOG).touch()
    client, run_id = Mirror(Path(name)).tell(state)
    if state is State.FINISHED:
        client.set_terminated(run_id)
    return Path(name)


def _find(client: MlflowClient, name: str) -> Run:
    if RUN_ID.fullmatch(name):
        run = tracking.run_by_id(client, name)
    else:
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        found = client.search_runs(experiments, f"tags.`{tracking.JOB_ID_TAG}` = '{name}'", max_results=1)
        run = found[0] if found else None
    where = f"MLflow at {public_uri(os.environ[store.VARIABLE])}"
    if run is None:
        raise InputError(f"There is no sweep {name!r} here or in {where}. Check the id and {store.VARIABLE}.")
    if tracking.STATE_TAG not in run.data.tags:
        parent = run.data.tags.get("mlflow.parentRunId")
        raise InputError(f"Run {name} in {where} is not a sweep." + (f" Try its parent, {parent}." if parent else ""))
    return run


def _state(run: Run) -> State:
    state = State(run.data.tags[tracking.STATE_TAG])
    silent = time.time() - float(run.data.tags[tracking.HEARTBEAT_TAG]) > SILENT_SECONDS
    return State.INTERRUPTED if state is State.RUNNING and silent else state


def _download(client: MlflowClient, run: Run, temp: Path, *, have_code: bool) -> None:
    run_id, state = run.info.run_id, _state(run)
    for attempts_left in reversed(range(DOWNLOAD_ATTEMPTS)):
        try:
            client.download_artifacts(run_id, FILE_NAME, str(temp))
            with Ledger(temp) as ledger:
                ledger.verify()
                ledger.note(state=state, publishing=False)
            break
        except Exception:
            if not attempts_left:
                raise
            time.sleep(1)
    wanted = {folders.LOG, *([] if have_code else [folders.CODE_ARCHIVE]), *(ANSWER_FILES * (state is State.FINISHED))}
    for name in wanted & {artifact.path for artifact in client.list_artifacts(run_id)}:
        client.download_artifacts(run_id, name, str(temp))


def _install(temp: Path, folder: Path, run: Run) -> None:
    """Replace a copy's files, unless a driver has taken the folder meanwhile."""
    with driver.locked(folder, wait_seconds=10):
        if not (folder / folders.COPY_MARK).exists():
            return
        tracking.link(folder, run)
        for name in (folders.CODE_ARCHIVE, folders.LOG, *ANSWER_FILES, FILE_NAME):
            if (temp / name).is_file():
                partial = folder / f".{name}.partial"
                partial.write_bytes((temp / name).read_bytes())
                partial.replace(folder / name)


def main(errand: str, argument: str) -> dict[str, object]:
    errands = {function.__name__: function for function in (fetch, refresh, take_over, register, close_run)}
    where = f"MLflow at {public_uri(os.environ[store.VARIABLE])}"
    try:
        return {"result": str(errands[errand](argument))}
    except tracking.UnreachableError as error:
        return {"error": f"{where} is down ({error}). Start it, or check {store.VARIABLE}.", "bad_input": False}
    except SweepError as error:
        return {"error": scrub(str(error)), "bad_input": isinstance(error, InputError)}
    except Exception as error:
        return {"error": scrub(f"{where} failed: {' '.join(str(error).split())[:400]}"), "bad_input": False}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
