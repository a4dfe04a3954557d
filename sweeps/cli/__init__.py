"""The `stability` command. Each module's `app` holds the commands of one topic."""

import sys

import typer

from sweeps.cli import answers, diagnosing, jobs, reviewing, running
from sweeps.cli.output import fail
from sweeps.errors import SweepError

app = typer.Typer(
    name="stability",
    help="Find where your model's training blows up, and which settings are safe.",
    epilog="Try it: stability sweep digits\n\nYour model: stability sweep train.py:build",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for topic in (running, answers, diagnosing, jobs, reviewing):
    app.add_typer(topic.app)


def main() -> None:
    try:
        app(prog_name="stability")
    except SweepError as error:
        fail(error, as_json="--json" in sys.argv)
    except Exception as error:
        # Python's own status for a crash is 1, which here would mean "the answer is no".
        sys.excepthook(type(error), error, error.__traceback__)
        fail(SweepError(f"{type(error).__name__}: {error}"), as_json="--json" in sys.argv)
