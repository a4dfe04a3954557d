"""The command that opens a sweep in MLflow."""

import typer

app = typer.Typer()
