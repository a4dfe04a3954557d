"""The Python entry points. Heavy libraries load only when a call needs them."""

from typing import TYPE_CHECKING, Any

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
