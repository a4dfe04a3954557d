"""Each part of the benchmark as Markdown tables, measuring whatever is not stored yet."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks import accuracy, bursts, commands, safety
from benchmarks.workloads import STEPS, Workload


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _name(workload: Workload) -> str:
    return workload.name + " (held out)" * workload.held_out


def our_accuracy(workloads: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for workload in workloads:
        found = accuracy.ours(workload)
        errors = [f"{found[f'error {n}']:.3f}" for n in accuracy.BUDGETS]
        held = [f"{found[f'held {n}']:.0%}" for n in accuracy.BUDGETS]
        rows.append([_name(workload), len(accuracy.scored(workload)), *errors, *held])
    yield table(
        ["workload", "slices", "error at 128", "error at 256", "interval holds, 128", "interval holds, 256"], rows
    )


def peer_accuracy(workloads: Sequence[Workload]) -> Iterator[str]:
    errors = [accuracy.peer_errors(workload) for workload in workloads]
    rows = [
        [peer, n, *(f"{found[peer][n]:.2f}" for found in errors)]
        for peer, budgets in errors[0].items()
        for n in budgets
    ]
    yield table(["peer", "bursts", *map(_name, workloads)], rows)


def safe_rates(workloads: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for workload in workloads:
        found = safety.at_the_limit(workload)
        diverged = f"{found['diverged']} of {found['runs']} ({found['diverged'] / found['runs']:.1%})"
        rows.append(
            [_name(workload), diverged, f"{found['ratio']:.2f}", f"{found['at least half']:.0%}", found["no safe rate"]]
        )
    header = [
        "workload",
        "diverged at the limit",
        "limit over the reference's",
        "slices at half or more",
        "slices with no safe rate",
    ]
    yield table(header, rows)
    rows = []
    for workload in workloads:
        found = safety.recommendation(workload)
        gains = [f"{found[f'gain {n}']:.0%}" for n in (STEPS, 10 * STEPS)]
        rows.append([_name(workload), found["settings"], f"{found['failed']} of {safety.LONG_RUNS}", *gains])
    yield table(["workload", "recommendation", "long runs failed", "share of best gain", "at 10 times the steps"], rows)


def burst_speed(workloads: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for workload in (workload for workload in workloads if workload.name in ("digits", "cnn")):
        ours, fit, bare = (bursts.burst_costs(workload)[way] for way in ("ours", "fit", "bare"))
        rows.append(
            [workload.name, f"{ours:.1f}", f"{fit:.0f}", f"{bare:.1f}", f"{fit / ours:.1f}", f"{ours / bare:.2f}"]
        )
    yield table(["CPU ms", "ours", "rebuild and `fit`", "bare loop", "`fit` over ours", "ours over bare"], rows)


def command_speed(_: Sequence[Workload]) -> Iterator[str]:
    sweeps = {
        "digits, 1,024 bursts": commands.digits(),
        "digits, 10,240 bursts": commands.digits(10 * commands.BURSTS),
        "cnn, 128 bursts, 1 worker": commands.cnn(1),
        "cnn, 128 bursts, 2 workers": commands.cnn(2),
        "simulation, 4,096 bursts, 8 sleeping workers": commands.sleepers(),
    }
    keys = ("seconds", "start", "end", "worker seconds", "bursts per second", "worker MiB")
    yield table(["sweep", *keys], [[name, *(f"{found[key]:.1f}" for key in keys)] for name, found in sweeps.items()])
    answers = commands.answers()
    rows = [[name, f"{seconds:.2f}", f"{seconds / answers['scipy.stats']:.2f}"] for name, seconds in answers.items()]
    yield table(["process", "seconds", "over `import scipy.stats`"], rows)


def tune_speed(_: Sequence[Workload]) -> Iterator[str]:
    ours = commands.digits()["seconds"]
    rows = [
        [way, f"{commands.ray_tune(way):.0f}", f"{commands.ray_tune(way) / ours:.1f}"] for way in ("tuned", "usual")
    ]
    yield table(["Ray Tune, 1,024 trials", "seconds", "over ours"], rows)


PARTS = {
    "accuracy": our_accuracy,
    "peers": peer_accuracy,
    "safety": safe_rates,
    "burst": burst_speed,
    "command": command_speed,
    "tune": tune_speed,
}
