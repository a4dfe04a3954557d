"""The command that looks for faults which no setting cures."""

import typer

app = typer.Typer()
