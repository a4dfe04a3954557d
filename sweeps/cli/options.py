"""Arguments and flags that several commands share."""

from typing import Annotated

import typer

Target = Annotated[
    str,
    typer.Argument(metavar="TARGET", help="A config file, file.py:function, module:function or an example's name."),
]
Sweep = Annotated[
    str | None,
    typer.Argument(
        metavar="[SWEEP]",
        help="A sweep's folder, MLflow run id or job id. Default: the latest in ./stability-runs.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
LearningRate = Annotated[str | None, typer.Option(metavar="RATE", help="The learning rate, or a schedule's peak.")]
BatchSize = Annotated[str | None, typer.Option(metavar="N", help="Examples per step.")]
InitScale = Annotated[str | None, typer.Option(metavar="FACTOR", help="Multiplies the random initial weights.")]
Clip = Annotated[str | None, typer.Option(metavar="THRESHOLD", help="The gradient clipping threshold, or off.")]
Risk = Annotated[float, typer.Option(metavar="CHANCE", help="The highest chance of diverging that counts as safe.")]
Strict = Annotated[
    bool, typer.Option("--strict", help="Exit with 1 unless the workload's files are known to be as they were swept.")
]


def given(**flags: str | None) -> dict[str, str]:
    """The flags that the user typed."""
    return {name: value for name, value in flags.items() if value is not None}


def examples(*commands: str) -> str:
    """The end of a command's help."""
    return "\n\n".join(["Examples:", *commands])
