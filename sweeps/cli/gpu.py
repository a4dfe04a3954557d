"""The command that checks this machine's cards."""

from dataclasses import asdict

import typer

from sweeps.answer.summary import Section
from sweeps.cli import options
from sweeps.cli.output import print_json, print_sections

app = typer.Typer()

MARKS = {True: "Passed. ", False: "FAILED. ", None: ""}


@app.command("check-gpu", epilog=options.examples("stability check-gpu"))
def check_gpu(as_json: options.Json = False) -> None:
    """Check that sweeps work on this machine's GPUs."""
    from sweeps.engine.gpu_check import check_gpus

    typer.echo("Training a small quadratic on a sweep's own workers...", err=True)
    report = check_gpus()
    if as_json:
        print_json({"passed": report.passed, **asdict(report)})
    else:
        sections = [Section(check.name, MARKS[check.passed] + check.detail) for check in report.checks]
        print_sections([*sections, Section("Answer", report.verdict)])
    raise typer.Exit(0 if report.passed else 1)
