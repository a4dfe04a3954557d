"""The commands that run a sweep and follow it."""

from typing import Annotated

import typer

from sweeps import api
from sweeps.cli import options
from sweeps.cli.output import finish_sweep, print_json
from sweeps.folders import find_folder
from sweeps.ledger import Ledger
from sweeps.tasks import Phase

app = typer.Typer()


@app.command(epilog="Example: stability sweep train.py:build --bursts 256")
def sweep(
    target: options.Target,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The sweep's folder. Default: a new one in ./stability-runs."),
    ] = None,
    bursts: Annotated[int | None, typer.Option(metavar="N", help="How many bursts to run. Default: 128.")] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Steps in a burst. Default: 200.")] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Default: one per GPU, else one per core.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Default: 0.")] = None,
    ignore_findings: Annotated[
        bool, typer.Option("--ignore-findings", help="Sweep in spite of a fault that no setting cures.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Map where training diverges, and recommend safe settings."""
    result = api.run(
        target,
        out=out,
        bursts=bursts,
        steps=steps,
        workers=workers,
        seed=seed,
        ignore_findings=ignore_findings or None,
    )
    finish_sweep(result, as_json=as_json)


@app.command(epilog="Example: stability status --json")
def status(sweep: options.Sweep = None, as_json: options.Json = False) -> None:
    """Show how far a sweep is."""
    with Ledger(find_folder(sweep)) as ledger:
        state, total = ledger.fact("state"), ledger.fact("config")["bursts"]
        done = sum(record.burst.phase is not Phase.CONFIRM for record in ledger.records())
    if as_json:
        print_json({"state": state, "bursts_done": done, "bursts": total})
    else:
        typer.echo(f"{state}: {done} of {total} bursts")
