"""Arguments and flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from stability.settings import SETTING_NAMES, SETTINGS

Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET", help="A script or notebook, a config file, file.py:function or an example's name."
    ),
]
Args = Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="The script's own arguments.")]
Fit = Annotated[int | None, typer.Option(metavar="N", help="Take the script's Nth call of `fit`. Default: 1.")]
Sweep = Annotated[
    str | None,
    typer.Argument(
        metavar="[SWEEP]",
        help="A sweep's folder, MLflow run id or job id. Default: the latest in ./stability-runs.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Risk = Annotated[float, typer.Option(metavar="CHANCE", help="The highest chance of diverging that counts as safe.")]
Strict = Annotated[
    bool, typer.Option("--strict", help="Exit with 1 unless the workload's files are known to be as they were swept.")
]


def setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one flag for each setting. Its parameter `settings` gets those that the user typed."""

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        typed = {name: value for name in SETTING_NAMES if (value := arguments.pop(name)) is not None}
        command(settings=typed, **arguments)

    flags = {s.name: Annotated[str | None, typer.Option(metavar=s.metavar, help=s.meaning)] for s in SETTINGS}
    own = dict(inspect.signature(command).parameters)
    like = own.pop("settings").replace(default=None)
    first, *others = own.values()
    parameters = [first, *(like.replace(name=name, annotation=flag) for name, flag in flags.items()), *others]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def examples(*commands: str) -> str:
    """The end of a command's help."""
    return "\n\n".join(["Examples:", *commands])
