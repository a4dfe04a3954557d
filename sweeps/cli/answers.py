"""The commands that answer from a finished sweep."""

from dataclasses import asdict
from typing import Annotated

import typer

from stability.boundary import DEFAULT_RISK
from sweeps import api
from sweeps.cli import options
from sweeps.cli.answering_sweep import AnsweringSweep
from sweeps.cli.output import print_crash, print_json, print_sections, print_yaml, recommendation_json
from sweeps.errors import InputError
from sweeps.folders import find_folder
from sweeps.summary import (
    Section,
    describe_assumptions,
    describe_edge,
    describe_limit,
    describe_recommendation,
    describe_verdict,
    failed_confirmations,
)

app = typer.Typer()


@app.command(
    epilog=options.examples(
        "stability recommend",
        "stability recommend --batch-size 32 --clip off --confirm",
        "stability recommend --risk 0.01 --yaml > settings.yaml",
    )
)
def recommend(
    sweep: options.Sweep = None,
    learning_rate: options.LearningRate = None,
    batch_size: options.BatchSize = None,
    init_scale: options.InitScale = None,
    clip: options.Clip = None,
    risk: options.Risk = DEFAULT_RISK,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Train the answer in long runs on fresh seeds, unless that was done.")
    ] = False,
    strict: options.Strict = False,
    as_yaml: Annotated[bool, typer.Option("--yaml", help="Print YAML, with the keys of --json.")] = False,
    as_json: options.Json = False,
) -> None:
    """Give safe settings: your own, unless others did better. A flag pins that setting."""
    if as_yaml and as_json:
        raise InputError("--yaml and --json exclude each other. Give one of them.")
    source = AnsweringSweep(sweep, strict=strict)
    result = source.result
    pinned = options.given(learning_rate=learning_rate, batch_size=batch_size, init_scale=init_scale, clip=clip)
    known = result.confirmations
    if confirm and not source.refused:
        result = api.confirm(result.folder, risk=risk, **pinned)
        print_crash(result)
    recommendation = result.recommend(risk=risk, **pinned)
    sections = describe_recommendation(result, recommendation, risk=risk, pinned=pinned)
    if as_json or as_yaml:
        values = recommendation_json(result, recommendation, risk=risk, pinned=pinned)
        (print_json if as_json else print_yaml)(values | source.values)
    else:
        notes = list(failed_confirmations(c for c in result.confirmations if c not in known))
        if recommendation and not recommendation.confirmed and not confirm:
            notes.append("Add --confirm to try these settings in longer runs.")
        print_sections([*sections, *(Section("Note", note) for note in notes), source.section])
    raise typer.Exit(0 if recommendation and not source.refused else 1)


@app.command(
    epilog=options.examples(
        "stability check --learning-rate 0.01 --batch-size 128",
        "stability check --learning-rate 0.01 --strict && python train.py",
    )
)
def check(
    sweep: options.Sweep = None,
    learning_rate: options.LearningRate = None,
    batch_size: options.BatchSize = None,
    init_scale: options.InitScale = None,
    clip: options.Clip = None,
    risk: options.Risk = DEFAULT_RISK,
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Say whether settings are safe. One that is left out is your workload's own."""
    settings = options.given(learning_rate=learning_rate, batch_size=batch_size, init_scale=init_scale, clip=clip)
    source = AnsweringSweep(sweep, strict=strict)
    result = source.result
    verdict = result.check(risk=risk, **settings)
    assumed = [name for name in result.profile.unstated(result.boundary.space) if name not in settings]
    if as_json:
        more = {"edge_learning_rate": verdict.edge_learning_rate, "assumed": assumed} | source.values
        judged = asdict(verdict.settings) | ({"learning_rate": None} if "learning_rate" in assumed else {})
        print_json(judged | asdict(verdict) | {"settings": judged} | more)
    else:
        sections = [Section("Answer", describe_verdict(verdict))]
        if edge := verdict.edge:
            sections.append(Section("Edge", f"With these other settings, {describe_edge(edge)}."))
        if limit := describe_limit(result, verdict):
            sections.append(Section("Limit", f"{limit}."))
        if assumptions := describe_assumptions(result, settings):
            sections.append(Section("Note", assumptions))
        print_sections([*sections, source.section])
    raise typer.Exit(0 if verdict.safe and not source.refused else 1)


@app.command(epilog=options.examples("stability replay stability-runs/digits-20261225-120000 17"))
def replay(
    sweep: Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep's folder, MLflow run id or job id.")],
    burst: Annotated[int, typer.Argument(metavar="BURST", help="A number from bursts.csv.")],
    as_json: options.Json = False,
) -> None:
    """Run one burst again in this process."""
    from sweeps import replay as replaying
    from sweeps.table import row_of

    folder = find_folder(sweep)
    with replaying.like_a_worker(folder):
        again = replaying.replay(folder, burst)
    record = again.replayed
    if as_json:
        losses = again.trace.losses.tolist() if again.trace else []
        print_json(
            row_of(record) | {"recorded_outcome": again.recorded.outcome, "exact": again.exact, "losses": losses}
        )
    else:
        step = "" if record.failure_step is None else f" at step {record.failure_step}"
        same = (
            "Every step's loss is as recorded."
            if again.exact
            else f"The losses differ from the recorded burst's, which was {again.recorded.outcome}."
        )
        same = record.failure.message if record.failure else same
        print_sections(
            [
                Section(f"Burst {burst}", str(record.burst.settings)),
                Section("Outcome", f"{record.outcome}{step}. {same}"),
            ]
        )
        if record.failure:
            typer.echo(record.failure.traceback, err=True)
    raise typer.Exit(3 if record.failure else 0)
