"""The commands for cluster jobs."""

import typer

app = typer.Typer()
