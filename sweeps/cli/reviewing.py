"""The command that opens a sweep in MLflow."""

import contextlib
import os
import signal
from typing import Annotated

import typer

from sweeps.cli import options
from sweeps.cli.output import print_json
from sweeps.errors import InputError, SweepError
from sweeps.folder import SweepFolder
from sweeps.folder.paths import MlflowLink
from sweeps.jobs.finding import find_folder
from sweeps.system.credentials import public_uri
from sweeps.tracking.store import database_port, is_missing, is_on_this_disk, linked_uri

app = typer.Typer()
# Without this a server that is not ours opens with its menus for language-model applications.
TRAINING_VIEW = "workflowType=machine_learning"


@app.command(epilog=options.examples("stability ui", "stability ui stability-runs/digits-20261225-120000 --port 5001"))
def ui(
    sweep: options.Sweep = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="Default: 5000, or any free one if that is taken.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Open a sweep in MLflow, served on this machine only."""
    from sweeps.tracking.ui_server import mlflow_server

    folder = find_folder(sweep)
    store, link = _store(folder)
    if store.startswith(("http:", "https:")):
        _print_addresses(store.rstrip("/"), link, as_json=as_json)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        typer.echo("Starting MLflow. Press Ctrl-C to stop it.", err=True)
        with mlflow_server(store, port=port) as (address, server):
            _print_addresses(address, link, as_json=as_json)
            if status := server.wait():
                raise SweepError(f"MLflow's server stopped with status {status}. Run `stability ui` again.")


def _store(folder: SweepFolder) -> tuple[str, MlflowLink]:
    report = folder.report
    instead = f" Its report needs no server: {report}" if report.is_file() else ""
    if not (link := folder.link):
        raise InputError(f"The sweep in {folder} has no MLflow run yet. `stability resume` uploads it.{instead}")
    store = linked_uri(folder) or link.tracking_uri
    if is_missing(store):
        raise InputError(f"The sweep's MLflow store, {store}, is gone. Move it back there.{instead}")
    if is_on_this_disk(store) or store.startswith(("http:", "https:")):
        return store, link
    if not database_port(store):
        raise InputError(f"{store} has pages of its own. Open run {link.run_id} there.{instead}")
    # A database's password is never stored with the sweep.
    named = os.environ.get("MLFLOW_TRACKING_URI", "")
    return named if public_uri(named) == store else store, link


def _print_addresses(server: str, link: MlflowLink, *, as_json: bool) -> None:
    page = f"{server}/#/experiments/{link.experiment_id}/runs/{link.run_id}"
    run, report = f"{page}?{TRAINING_VIEW}", f"{page}/artifacts/{SweepFolder.report.name}?{TRAINING_VIEW}"
    if as_json:
        print_json({"url": run, "report_url": report, "mlflow_run_id": link.run_id})
    else:
        typer.echo(f"Report  {report}\nRun     {run}")
