"""Each part of the benchmark as Markdown tables, measuring whatever is not stored yet."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from benchmarks import (
    accuracy,
    advice,
    bursts,
    commands,
    contest,
    drift,
    learning,
    loops,
    quadratics,
    references,
    remedies,
    safety,
    splits,
    unlearned,
    watching,
)
from benchmarks.release import RELEASE
from benchmarks.workloads import SIX_SETTINGS, WORKLOADS, Workload
from stability import Settings
from stability.settings import show
from sweeps import examples


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def name_of(workload: Workload) -> str:
    return workload.name + (" (held out)" if workload.held_out else "")


def _names(workloads: Sequence[Workload]) -> list[str]:
    """Where all are asked for, those without reference edges too."""
    names = [workload.name for workload in workloads] if len(workloads) < len(WORKLOADS) else splits.BUILDS
    return [name for name in names if name in splits.BUILDS]


def our_accuracy(workloads: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for workload in workloads:
        found = accuracy.ours(workload)
        errors = [f"{found[f'error {n}']:.3f}" for n in accuracy.BUDGETS]
        held = [f"{found[f'held {n}']:.0%}" for n in accuracy.BUDGETS]
        rows.append(
            [name_of(workload), *errors, *held, f"{found['bias']:.2f}", f"{references.own_error(workload):.3f}"]
        )
    header = ["workload", "error, 128", "error, 256", "interval holds, 128", "interval holds, 256"]
    yield table([*header, "ours over the reference, 256", "reference's own error"], rows)


def peer_accuracy(workloads: Sequence[Workload]) -> Iterator[str]:
    errors = [contest.peer_errors(workload) for workload in workloads]
    ours = [accuracy.ours(workload) for workload in workloads]
    rows = [["Ours", n, *(f"{found[f'error {n}']:.2f}" for found in ours)] for n in accuracy.BUDGETS]
    for peer in errors[0]:
        # Bisection spends whole rounds over the slices, so it gets the first round at or past each budget.
        for n in (n for n in accuracy.BUDGETS if n <= max(errors[0][peer])):
            spent = [min(bursts for bursts in found[peer] if bursts >= n) for found in errors]
            cells = [f"{found[peer][bursts]:.2f}" for found, bursts in zip(errors, spent, strict=True)]
            rows.append([peer, max(spent), *cells])
    needed = [
        min((contest.bursts_to_match(peer, mine["error 128"]) for peer in found.values()), key=lambda span: span[1])
        for found, mine in zip(errors, ours, strict=True)
    ]
    cells = [f"over {max(accuracy.BUDGETS)}" if most == math.inf else f"{least} to {most}" for least, most in needed]
    rows.append(["Bursts that the best peer needs to match ours at 128", "", *cells])
    yield table(["method", "bursts", *map(name_of, workloads)], rows)


def safe_rates(workloads: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for workload in workloads:
        found = safety.at_the_limit(workload)
        diverged = f"{found['diverged']} of {found['runs']} ({found['diverged'] / found['runs']:.1%})"
        rows.append(
            [
                name_of(workload),
                diverged,
                f"{found['ratio']:.2f}",
                f"{found['at least half']:.0%}",
                found["no safe rate"],
            ]
        )
    header = [
        "workload",
        "diverged at the limit",
        "limit over the reference's",
        "slices at half or more",
        "slices with no safe rate",
    ]
    yield table(header, rows)


def recommendations(workloads: Sequence[Workload]) -> Iterator[str]:
    chosen, losses = [], []
    for name in _names(workloads):
        ours, release = advice.swept(name, "ours"), advice.swept(name, RELEASE)
        rivals = (ours["settings"], ours["own"] if ours["own safe"] else None, release["settings"])
        mine, *others = (one and advice.best_losses(name, Settings(**one)) for one in rivals)
        cells = [f"{np.mean(one):.4g} ({np.std(one, ddof=1):.1g})" if one else "none" for one in (mine, *others)]
        held = [("yes" if advice.holds(mine, other) else "**no**") if other else "" for other in others]
        losses.append([name, *cells, *held])
        settings = Settings(**ours["settings"])
        changes = [f"{key} {show(value)}" for key, value in ours["settings"].items() if value != ours["own"][key]]
        failed = f"{advice.long_failures(name, settings)} of {advice.LONG_RUNS}"
        chosen.append([name, ", ".join(changes) or "none", failed, f"{ours['examples'] / release['examples']:.2f}"])
    rivals_named = ["own settings", "the release's"]
    yield table(["best validation loss", "ours", *rivals_named, *(f"as good as {one}" for one in rivals_named)], losses)
    yield table(["workload", "changes", "long runs failed", "examples trained, over the release's"], chosen)


def burst_speed(workloads: Sequence[Workload]) -> Iterator[str]:
    rows, workloads = [], [workload for workload in workloads if workload.name in ("digits", "cnn")]
    for workload in workloads:
        ours, fit, bare = (bursts.burst_costs(workload)[way] for way in ("ours", "fit", "bare"))
        rows.append(
            [workload.name, f"{ours:.1f}", f"{fit:.0f}", f"{bare:.1f}", f"{fit / ours:.1f}", f"{ours / bare:.2f}"]
        )
    yield table(["CPU ms", "ours", "rebuild and `fit`", "bare loop", "`fit` over ours", "ours over bare"], rows)
    stages = {w.name: bursts.burst_stages(w) for w in workloads}
    names = dict.fromkeys(name for found in stages.values() for name in found)
    rows = [[name, *(f"{found[name]:.2f}" if name in found else "" for found in stages.values())] for name in names]
    yield table(["CPU ms", *stages], rows)


def horizon_drift(workloads: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for workload in workloads:
        found = drift.factors(workload)
        ours = [f"{factor or math.nan:.2f} ({low:.2f} to {high:.2f})" for factor, low, high in found["ours"]]
        rows.append([name_of(workload), f"{found['brute force']:.2f}" if found["brute force"] else "none found", *ours])
    yield table(["workload", "brute force", *(f"sweep {seed}" for seed in drift.SEEDS)], rows)


def command_speed(_: Sequence[Workload]) -> Iterator[str]:
    sweeps = {
        "digits, 1,024 bursts": commands.digits(),
        "digits, 10,240 bursts": commands.digits(10 * commands.BURSTS),
        "cnn, 128 bursts, 1 worker": commands.cnn(1, 128),
        "cnn, 128 bursts, 2 workers": commands.cnn(2, 128),
        "cnn, 512 bursts, 1 worker": commands.cnn(1, 512),
        "cnn, 512 bursts, 2 workers": commands.cnn(2, 512),
    }
    keys = ("seconds", "before the search", "after it", "bursts per second", "worker MiB")
    yield table(["sweep", *keys], [[name, *(f"{found[key]:.1f}" for key in keys)] for name, found in sweeps.items()])
    answers = commands.answers()
    rows = [[name, f"{seconds:.2f}", f"{seconds / answers['scipy.stats']:.2f}"] for name, seconds in answers.items()]
    yield table(["process", "seconds", "over `import scipy.stats`"], rows)


def simulated_feeding(_: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for workers, seconds, count in commands.SIMULATIONS:
        rate = commands.sleepers(workers, seconds, count)["bursts per second"]
        rows.append([workers, f"{seconds:g}", f"{count:,}", f"{rate:.0f}", f"{rate * seconds / workers:.0%}"])
    yield table(["sleeping workers", "seconds a burst", "bursts", "bursts per second", "workers busy"], rows)


def tune_speed(_: Sequence[Workload]) -> Iterator[str]:
    ours = commands.digits()["seconds"]
    rows = [
        [way, f"{commands.ray_tune(way):.0f}", f"{commands.ray_tune(way) / ours:.1f}"] for way in ("tuned", "usual")
    ]
    yield table(["Ray Tune, 1,024 trials", "seconds", "over ours"], rows)


def false_alarms(workloads: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for name in _names(workloads):
        for at_limit in (False, True) if name in WORKLOADS else (False,):
            found = watching.alarms(name, at_limit=at_limit)
            healthy, alarmed = np.array(found["healthy"]), np.array(found["alarmed"])
            counts = [f"{alarmed[kind].sum()} of {kind.sum()}" for kind in (healthy, ~healthy)]
            gap = f"{found['gap']:.0g} (last bit: {found['nudged']:.0g})" if found["gap"] else "0"
            rows.append([name, show(found["rate"]) + (" (highest safe)" if at_limit else ""), *counts, gap])
    yield table(["workload", "rate", "alarms in healthy runs", "alarms in failed runs", "weights differ by"], rows)


def watching_costs(_: Sequence[Workload]) -> Iterator[str]:
    costs, rows = [watching.step_costs(name) for name in ("digits", "cnn")], []
    for way in watching.WAYS:
        steps, memory = [f"{one[way]:.0f} ({one[way] / one['fit']:.2f})" for one in costs], watching.memory(way)
        rows.append([way, *steps, *(f"{memory[key]:.0f}" for key in ("weights", "held", "peak", "growth"))])
    yield table(["", "digits, µs", "cnn, µs", "weights, MiB", "device holds", "device's peak", "growth"], rows)
    looped = {name: watching.loop_step_costs(name) for name in ("convnet", "cnn")}
    rows = [
        [name, f"{c['python']:.0f}", f"{c['watch']:.0f} ({c['watch'] / c['python']:.2f})"] for name, c in looped.items()
    ]
    yield table(["own loop", "`python`, µs", "`watch`, µs"], rows)


def recoveries(_: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for name in examples.late_scripts():
        found = watching.recovery(name)
        actions = ", ".join(f"{count} {action}" for action, count in Counter(found["actions"]).items())
        cause, ratio = f"{found['fault']}, `{found['code']}`", f"{found['loss'] / found['clean']:.3f}"
        rows.append(
            [name, found["step"], cause, found["rows"], actions + (", gave up" if found["stopped"] else ""), ratio]
        )
    yield table(["example", "step", "cause", "rows", "recovery", "validation loss over a clean run's"], rows)


def exact_edges(_: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for name, budget in itertools.product(remedies.EXACT, accuracy.BUDGETS):
        seeds = [remedies.over_exact(name, seed, budget) for seed in remedies.SEEDS]
        for warmup in remedies.WARMUPS:
            worst = (remedies.worst([found[momentum, warmup] for found in seeds]) for momentum in remedies.MOMENTA)
            rows.append([name, budget, warmup, *(f"{ratio:.3f}" for ratio in worst)])
    yield table(["optimizer", "bursts", "warm-up", *(f"momentum {momentum:g}" for momentum in remedies.MOMENTA)], rows)


def six_settings(_: Sequence[Workload]) -> Iterator[str]:
    yield from our_accuracy(SIX_SETTINGS)


def proved_remedies(_: Sequence[Workload]) -> Iterator[str]:
    rows, gains = [], []
    for name, workload in remedies.UNSAFE.items():
        result = remedies.unsafe_sweep(name)
        for remedy in (remedy for remedy in result.remedies() if remedy.confirmed):
            failed = f"{remedies.long_failures(name, result, remedy)} of {remedies.LONG_RUNS}"
            own, change = show(result.present.learning_rate), f"{remedy.setting} {show(remedy.value)}"
            rows.append([workload.name, own, change, f"{remedy.loss:.3g}", failed])
            if remedy.setting == "warmup_steps" and (gain := remedy.edge_gain):
                fitted, true = f"{gain.ratio:.3g} ({gain.low:.3g} to {gain.high:.3g})", remedies.true_gain(name, remedy)
                gains.append([workload.name, remedy.value, fitted, f"{true:.3g}", f"{gain.ratio / true:.2f}"])
    yield table(["workload", "own rate", "confirmed remedy", "held-out loss", "failed in plain Keras"], rows)
    yield table(["workload", "warm-up", "fitted gain", "brute force", "ours over that"], gains)


def verdicts(_: Sequence[Workload]) -> Iterator[str]:
    rows = []
    for label, lowered in (("the same model", False), ("an edge 1.5 times lower", True)):
        found = list(remedies.comparisons("diabetes", lowered=lowered))
        counts, mean = Counter(one.verdict for one in found), accuracy.geometric_mean([one.ratio for one in found])
        rows.append([label, *(counts[name] for name in ("less_stable", "unclear", "more_stable")), f"{mean:.2f}"])
    yield table(["B", "`less_stable`", "`unclear`", "`more_stable`", "mean ratio"], rows)


def own_loops(_: Sequence[Workload]) -> Iterator[str]:
    edges = [[kind, f"{loops.quadratic_edge(kind):.3f}"] for kind in quadratics.available()]
    yield table(["script", "fitted over exact edge"], edges)
    rows = []
    for name in loops.FAILED:
        true, ours = loops.true_edge(name), [loops.fitted_edge(name, seed) for seed in loops.SEEDS]
        rows.append([name, f"{true:.3g}", *(f"{edge / true:.2f}" for edge in ours)])
    yield table(["script", "edge by brute force", *(f"sweep {seed} over that" for seed in loops.SEEDS)], rows)
    yield table(["cost", "value"], [[name, f"{value:.3g}"] for name, value in loops.costs().items()])


def learning_nothing(_: Sequence[Workload]) -> Iterator[str]:
    faulty, rows = [(build, code) for code, builds in unlearned.FAULTY.items() for build in builds], []
    for way, seeds in learning.WAYS.items():
        found = [(learning.diagnosed(build, way, seed=seed), code) for build, code in faulty for seed in seeds]
        well = [learning.diagnosed(build, way, cured=True, seed=seed) for build, _ in faulty for seed in seeds]
        well += [learning.diagnosed(build, way, seed=seed) for build in unlearned.HEALTHY for seed in seeds]
        steps = [one["steps"] for one in well]
        rows.append(
            [
                way,
                f"{sum(one['codes'][:1] == [code] for one, code in found)} of {len(found)}",
                f"{sum(one['learns'] is True for one in well)} of {len(well)}",
                sum(bool(one["codes"]) for one in well),
                sum(one["stops"] for one in well),
                f"{np.median(steps):.0f}",
                sum(count > 300 for count in steps),
            ]
        )
    header = ["right cause", "healthy, seen to learn", "with a finding", "with a fault", "median steps", "over 300"]
    yield table(["trained by", *header], rows)


PARTS = {
    "accuracy": our_accuracy,
    "peers": peer_accuracy,
    "safety": safe_rates,
    "advice": recommendations,
    "exact": exact_edges,
    "six": six_settings,
    "remedies": proved_remedies,
    "compare": verdicts,
    "loops": own_loops,
    "learning": learning_nothing,
    "drift": horizon_drift,
    "burst": burst_speed,
    "command": command_speed,
    "tune": tune_speed,
    "feed": simulated_feeding,
    "alarms": false_alarms,
    "watch": watching_costs,
    "recovery": recoveries,
}
