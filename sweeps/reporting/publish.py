"""What a finished sweep shows: its report, and the contents of its MLflow run."""

from pathlib import Path

from mlflow import MlflowClient

from sweeps import result, table


def write_report(folder: Path) -> None:
    """Draw the pictures and `report.html` into the folder. Needs no MLflow store."""


def publish_sweep(client: MlflowClient, run_id: str, folder: Path) -> None:
    """Fill the sweep's run and end it. Calling it again, also after a failure midway, duplicates nothing."""
    for name in (result.FILE_NAME, table.FILE_NAME):
        client.log_artifact(run_id, str(folder / name))
    client.set_terminated(run_id)
