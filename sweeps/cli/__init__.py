"""The `stability` command. Each module's `app` holds the commands of one topic."""

import itertools
import logging
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from sweeps.cli import answers, comparing, diagnosing, jobs, reviewing, running, watching
from sweeps.cli.output import fail
from sweeps.errors import Interrupted, ScriptInterrupted, SweepError
from sweeps.system.environment import collect_rarely


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Interrupted as stop:  # Typer would end without a word
            raise SweepError(str(stop)) from stop


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"Warning: {record.getMessage()}", file=sys.stderr)  # a progress bar redirects it, to print above itself


app = typer.Typer(
    name="stability",
    cls=_Commands,
    help="Find where your model's training blows up, and which settings are safe.",
    epilog="Try it: stability sweep digits\n\nYour model: stability sweep train.py",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for topic in (running, answers, comparing, diagnosing, watching, jobs, reviewing):
    app.add_typer(topic.app)


def main() -> None:
    collect_rarely()
    logging.getLogger("sweeps").addHandler(_Warnings(logging.WARNING))
    as_json = "--json" in itertools.takewhile("--".__ne__, sys.argv)
    try:
        app(prog_name="stability")
    except ScriptInterrupted as stop:
        raise stop.__cause__ or KeyboardInterrupt from None
    except SweepError as error:
        fail(error, as_json=as_json)
    except Exception as error:
        # Python's own status for a crash is 1, which here would mean "the answer is no".
        sys.excepthook(type(error), error, error.__traceback__)
        fail(SweepError(f"{type(error).__name__}: {error}"), as_json=as_json)
