"""The Python entry points. Heavy libraries load only when a call needs them."""

import functools
import os
from typing import TYPE_CHECKING, Any

from stability.boundary import DEFAULT_RISK
from sweeps.answering import answering_folder, open_sweep
from sweeps.folders import Location, find_folder
from sweeps.result import Result
from sweeps.workload import refuse_during_import

if TYPE_CHECKING:
    from sweeps.config.target import Target
    from sweeps.sweep import OpenPool


def run(
    target: "Target", *, out: Location | None = None, address: str | None = None, progress: bool = True, **config: Any
) -> Result:
    """Sweep a workload: a function, `"file.py:function"`, a config file or an example's name.

    The keywords are the config's keys. `address` names a running Ray cluster to join. Raises InputError for bad
    input, IncurableError for a fault that no setting cures, and SweepError if the run fails. Warnings, such as
    MLflow being down, go to the logger `sweeps`.
    """
    refuse_during_import("`sweeps.run`")
    from sweeps import sweep
    from sweeps.config import load_job
    from sweeps.progress_bar import progress_bar

    job = load_job(target, config)
    with progress_bar(shown=progress) as watcher:
        return sweep.start(job, out=out, watcher=watcher, open_pool=_pool_at(address))


def resume(
    sweep: Location | None = None,
    *,
    bursts: int | None = None,
    workers: int | None = None,
    time_budget_seconds: float | None = None,
    drift_runs: int | None = None,
    address: str | None = None,
    progress: bool = True,
) -> Result:
    """Carry a sweep on, by its folder, MLflow run id or job id. `bursts` and `drift_runs` are new totals."""
    refuse_during_import("`sweeps.resume`")
    from sweeps import status
    from sweeps import sweep as sweeping
    from sweeps.progress_bar import progress_bar

    folder = find_folder(sweep, failed_too=True, refresh=False)
    status.make_ready_to_drive(folder)
    changes = {
        "bursts": bursts,
        "workers": workers,
        "time_budget_seconds": time_budget_seconds,
        "drift_runs": drift_runs,
    }
    with progress_bar(shown=progress) as watcher:
        return sweeping.resume(folder, changes=changes, watcher=watcher, open_pool=_pool_at(address))


def load(sweep: Location | None = None) -> Result:
    """A finished sweep, by its folder, MLflow run id or job id; by default the latest in ./stability-runs.

    Raises InputError if the latest failed. The logger `sweeps` warns if an earlier sweep answers for an unfinished
    one, and if the workload's files have changed since the sweep.
    """
    return open_sweep(sweep)[0]


def confirm(sweep: Location | None = None, *, risk: float = DEFAULT_RISK, **pinned: float | str | None) -> Result:
    """Confirm a finished sweep's recommendation for these pinned settings with long runs, and save the outcome."""
    result = Result.load(answering_folder(sweep))
    recommendation = result.recommend(risk=risk, **pinned)
    if recommendation is None or recommendation.confirmed:
        return result
    from sweeps import status
    from sweeps import sweep as sweeping
    from sweeps.progress_bar import progress_bar

    status.make_ready_to_drive(result.folder)
    with progress_bar() as watcher:
        return sweeping.confirm(result.folder, risk=risk, pinned=pinned, watcher=watcher, open_pool=_pool_at(None))


def _pool_at(address: str | None) -> "OpenPool":
    """As for Ray itself, RAY_ADDRESS names a cluster. A dashboard's address there is meant for `submit`."""
    from sweeps.cluster import RayPool

    if address is None and not os.environ.get("RAY_ADDRESS", "").startswith("http"):
        address = os.environ.get("RAY_ADDRESS")
    return functools.partial(RayPool, address=None if address == "local" else address)
