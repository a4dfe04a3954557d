"""The cost of a sweep against its targets, as Markdown tables. Each side of a ratio is measured in the same run."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks import accuracy, bursts, commands, footprint, safety, savings, spending
from benchmarks.release import RELEASE
from benchmarks.tables import PARTS, name_of, table
from benchmarks.workloads import MODELS, WORKLOADS, Workload

# These have no reference edges.
OTHER_MODELS = ("noisy", "recommender", "fine_tuning")
MOST_STEPS = 15_000


def _ratio(value: float, *, most: float = float("inf"), least: float = 0.0, digits: int = 2) -> str:
    """In bold if it misses its target."""
    text = f"{value:.{digits}f}"
    return text if least <= value <= most else f"**{text}**"


def default_sweeps(workloads: Sequence[Workload]) -> Iterator[str]:
    targets = {workload.name: workload.target for workload in workloads}
    targets |= {name: f"{MODELS}:{name}" for name in OTHER_MODELS if len(workloads) == len(WORKLOADS)}
    rows, sizes = [], {"steps": MOST_STEPS, "lines": 20, "words": 170}
    for name, target in (targets | {"free loop": f"{MODELS.with_name('free_loop.py')}:train"}).items():
        theirs, ours = (commands.default_sweep(name, target, version) for version in (RELEASE, "ours"))
        estimate = commands.estimate(name, target)
        rows.append(
            [
                name,
                f"{ours['seconds']:.0f} ({theirs['seconds']:.0f})",
                _ratio(ours["seconds"] / theirs["seconds"], most=0.33 if name == "free loop" else 0.5),
                _ratio(ours["examples"] / theirs["examples"], most=0.5),
                *(f"{_ratio(ours[key], most=most, digits=0)} ({theirs[key]})" for key, most in sizes.items()),
                *(_ratio(estimate[key] / ours[key], least=1 / 1.5, most=1.5) for key in ("steps", "seconds")),
            ]
        )
    header = ["seconds (the release's)", "ratio", "examples over the release's", *sizes]
    yield table(["workload", *header, "estimate over steps", "over seconds"], rows)


def spent_and_true(workloads: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for workload in workloads:
        sweeps = [spending.swept(workload, seed) for seed in spending.SEEDS]
        counts = (spending.at_the_limit(workload), spending.long_runs(workload))
        rows.append(
            [
                name_of(workload),
                _ratio(max(one["steps"] for one in sweeps), most=MOST_STEPS, digits=0),
                _ratio(max(one["until told"] for one in sweeps), most=500, digits=0),
                _ratio(spending.edge_error(workload), most=1.25),
                *(f"{sum(failed)} of {len(failed)}" for failed in counts),
                *(sum(one[key] for one in sweeps) for key in ("own safe", "changed", "confirmed")),
            ]
        )
    header = ["most steps", "until the first verdict", "edge error", "diverged at the limit", "long runs failed"]
    yield table(["workload", *header, "own safe", "advice changes them", "confirmed"], rows)


def error_by_steps(workloads: Sequence[Workload]) -> Iterator[str]:
    curves = [spending.curves(workload) for workload in workloads]
    rows = [
        [method, *(f"{value:.2f}" for value in np.exp(np.log([one[method] for one in curves]).mean(axis=0)))]
        for method in spending.METHODS
    ]
    yield table(["edge error after", *(f"{steps:,} steps" for steps in spending.CURVE_STEPS)], rows)


def against_the_release(workloads: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for workload in workloads:
        ours, theirs = accuracy.ours(workload)["error 128"], accuracy.release_error(workload)
        mine, released = safety.at_the_limit(workload), safety.at_the_limit(workload, RELEASE)
        diverged, before = (f"{one['diverged']} of {one['runs']}" for one in (mine, released))
        worse = mine["diverged"] / mine["runs"] > released["diverged"] / released["runs"]
        rows.append(
            [
                name_of(workload),
                _ratio(ours, most=min(theirs, bisection := savings.bisection_error(workload)), digits=3),
                f"{theirs:.3f}",
                f"{bisection:.3f}",
                f"**{diverged}**" if worse else diverged,
                before,
            ]
        )
    header = ["error, 128", "the release's", "bisection's, same steps", "diverged at the limit", "the release's"]
    yield table(["workload", *header], rows)


def ending_early(workloads: Sequence[Workload]) -> Iterator[str]:
    found = {name_of(workload): savings.early_ends(workload) for workload in workloads}
    found["all"] = {key: sum(one[key] for one in found.values()) for key in next(iter(found.values()))}
    rows = [
        [
            name,
            f"{one['ended']} of {one['bursts']:,}",
            f"{1 - one['steps'] / one['full steps']:.0%}",
            *(
                f"{one[key]} ({_ratio(100 * one[key] / one['bursts'], most=most)}%)"
                for key, most in (("changed", 0.5), ("to diverged", 0.5), ("to stable", 0.0999))
            ),
        ]
        for name, one in found.items()
    ]
    header = ["ended early", "steps saved", "labels changed", "survivor called diverged", "diverged called survivor"]
    yield table(["workload", *header], rows)


def quick_sweeps(workloads: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for workload in workloads:
        found = savings.quick(workload)
        rows.append(
            [
                name_of(workload),
                _ratio(found["steps"], most=savings.QUICK_STEPS, digits=0),
                _ratio(found["ours"], most=min(1.3, found["bisection"], found["range test"])),
                _ratio(found["worst"], most=1.3),
                *(f"{found[key]:.2f}" for key in ("bisection", "range test", "limit")),
            ]
        )
    header = ["most steps", "error", "worst sweep", "bisection's", "range test's", "safe limit over the edge"]
    yield table(["workload", *header], rows)


def speeds(_: Sequence[Workload]) -> Iterator[str]:
    stages = bursts.burst_stages(WORKLOADS["digits"])
    pairs = {
        "Hand-tuned Ray Tune over ours, 1,024 digits bursts, seconds": (
            (commands.ray_tune("tuned"), commands.digits()["seconds"]),
            {"least": 8},
        ),
        "One worker over two, CNN, 512 bursts, seconds": (
            (commands.cnn(1, 512)["seconds"], commands.cnn(2, 512)["seconds"]),
            {"least": 1.7},
        ),
        "Warm digits burst over a bare loop, CPU ms": ((stages["whole burst"], stages["bare loop"]), {"most": 1.3}),
    }
    rows = [[name, f"{a:.1f}", f"{b:.1f}", _ratio(a / b, **target)] for name, ((a, b), target) in pairs.items()]
    yield table(["measure", "first", "second", "ratio"], rows)


def footprints(_: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for measure, models, unit, most in (
        ("device", footprint.DEVICE_MODELS, "device's peak, MiB", 1.25),
        ("host", ("gigabyte",), "host's peak, MiB", 1.25),
        ("time", footprint.PIPELINES, "ms a step", 1.2),
    ):
        for model in models:
            found = footprint.both(measure, model)
            fit, ours = found["fit"]["burst"], max(found["ours"].values())
            rows.append([unit, model, f"{fit:,.1f}", f"{ours:,.1f}", _ratio(ours / fit, most=most)])
    yield table(["measure", "model", "`fit`", "ours", "ratio"], rows)


COST_PARTS = {
    "default": default_sweeps,
    "spending": spent_and_true,
    "curve": error_by_steps,
    "release": against_the_release,
    "early": ending_early,
    "quick": quick_sweeps,
    "speed": speeds,
    "footprint": footprints,
}


def short(_: Sequence[Workload]) -> Iterator[str]:
    """Every target on cost, with digits as the one workload."""
    for part in (PARTS["accuracy"], *COST_PARTS.values()):
        yield from part([WORKLOADS["digits"]])
