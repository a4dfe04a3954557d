"""The Python entry points. Heavy libraries load only when a call needs them."""

from typing import TYPE_CHECKING, Any

from stability.boundary import DEFAULT_RISK
from sweeps.folders import Location, find_folder
from sweeps.result import Result
from sweeps.workload import refuse_during_import

if TYPE_CHECKING:
    from sweeps.config.target import Target


def run(target: "Target", *, out: Location | None = None, progress: bool = True, **config: Any) -> Result:
    """Sweep a workload: a function, `"file.py:function"`, a config file or an example's name.

    The keywords are the config's keys. Raises InputError for bad input, IncurableError for a fault that no
    setting cures, and SweepError if the run fails.
    """
    refuse_during_import("`sweeps.run`")
    from sweeps import sweep
    from sweeps.config import load_job
    from sweeps.progress_bar import progress_bar

    job = load_job(target, config)
    with progress_bar(shown=progress) as watcher:
        return sweep.start(job, out=out, watcher=watcher)


def load(sweep: Location | None = None) -> Result:
    """A finished sweep, by its folder or MLflow run id; by default the latest in ./stability-runs."""
    return Result.load(find_folder(sweep))


def confirm(sweep: Location | None = None, *, risk: float = DEFAULT_RISK, **pinned: float | str | None) -> Result:
    """Confirm a finished sweep's recommendation for these pinned settings with long runs, and save the outcome."""
    result = load(sweep)
    recommendation = result.recommend(risk=risk, **pinned)
    if recommendation is None or recommendation.confirmed:
        return result
    from sweeps import sweep as sweeping
    from sweeps.progress_bar import progress_bar

    with progress_bar() as watcher:
        return sweeping.confirm(result.folder, risk=risk, pinned=pinned, watcher=watcher)
