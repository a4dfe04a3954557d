"""All commands as one application, and how their errors reach the user."""

import logging
import sys
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperGroup

from sweeps.cli import answers, comparing, diagnosing, gpu, jobs, reviewing, running, watching
from sweeps.cli.output import fail
from sweeps.errors import Interrupted, ScriptInterrupted, SweepError
from sweeps.system.environment import collect_rarely


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            if ctx.obj:
                ctx.obj()
            return super().invoke(ctx)
        except Interrupted as stop:  # Typer would end without a word
            raise SweepError(str(stop)) from stop
        except KeyboardInterrupt as stop:
            if ctx.invoked_subcommand in ("sweep", "resume"):
                raise SweepError("Stopped by Ctrl-C.") from stop
            raise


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
for topic in (running, answers, comparing, diagnosing, watching, jobs, reviewing, gpu):
    app.add_typer(topic.app)


def run(*, as_json: bool, on_start: Callable[[], object]) -> None:
    """`on_start` is called once Ctrl-C can be handled as an exception."""
    collect_rarely()
    logging.getLogger("sweeps").addHandler(_Warnings(logging.WARNING))
    try:
        app(prog_name="stability", obj=on_start)
    except ScriptInterrupted as stop:
        raise stop.__cause__ or KeyboardInterrupt from None
    except SweepError as error:
        fail(error, as_json=as_json)
    except Exception as error:
        # Python's own status for a crash is 1, which here would mean "the answer is no".
        sys.excepthook(type(error), error, error.__traceback__)
        fail(SweepError(f"{type(error).__name__}: {error}"), as_json=as_json)
