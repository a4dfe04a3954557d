"""The driver is killed or stopped at every stage, and the sweep loses nothing."""

import resource
import signal
import time

import psutil
import pytest

from sweeps.folder import Ledger, SweepFolder
from sweeps.tasks import Phase
from tests.faults.project import (
    MARK,
    Project,
    assert_budget_ran_once,
    marked_processes,
    recorded,
    records_in,
    wait_until,
)
from tests.faults.servers import mlflow_client, runs_in


def test_a_sweep_killed_or_stopped_at_every_stage_resumes_with_nothing_lost(tmp_path):
    with Project(tmp_path, workers=1) as project:
        kept = []

        def hold_at(hold, *command):
            driver = project.start(*command)
            project.reach(hold, driver)
            return driver

        def end(driver, hold, number, status):
            nonlocal kept
            driver.send_signal(number)
            _, said = project.finish(driver, status=status)
            project.assert_no_process_is_left()
            hold.unlink(missing_ok=True)
            now = records_in(project.folder)
            assert all(record in now for record in kept)
            kept = now
            state = project.answer("status")
            assert state["state"] == "interrupted"
            assert state["bursts_done"] == sum(record.burst.phase is not Phase.CONFIRM for record in now)
            return said

        preflight = project.order("hold-import")
        driver = hold_at(preflight, "sweep", "sweep.yaml")
        assert len(marked_processes(MARK, project.mark)) > 5  # so the search for leftovers can find some
        end(driver, preflight, signal.SIGKILL, -signal.SIGKILL)

        bracket = project.order("hold", 3)
        driver = hold_at(bracket, "resume")
        run_id = wait_until(lambda: SweepFolder(project.folder).run_id, "the MLflow run")
        assert project.answer("status")["state"] == "running"
        assert f"already running, in process {driver.pid}" in project.run("resume", status=2)[1]
        assert "already running" in project.run("sweep", "sweep.yaml", "--out", project.folder, status=2)[1]
        recorded(project.folder, 3)
        end(driver, bracket, signal.SIGKILL, -signal.SIGKILL)
        assert [record.burst.phase for record in kept] == [Phase.BRACKET] * 3
        client = mlflow_client(f"sqlite:///{project.path}/stability-runs/mlflow.db")
        assert client.get_run(run_id).info.status == "KILLED"

        search = project.order("hold", 16)
        driver = hold_at(search, "resume")
        recorded(project.folder, 16)
        end(driver, search, signal.SIGKILL, -signal.SIGKILL)
        assert kept[-1].burst.phase is Phase.SEARCH

        for burst, number in ((20, signal.SIGINT), (24, signal.SIGTERM)):
            search = project.order("hold", burst)
            said = end(hold_at(search, "resume"), search, number, 3)
            assert f"Stopped after {len(kept)} of 32 bursts" in said
            assert f"stability resume {project.folder}" in said
            assert "Traceback" not in said

        confirm = project.order("hold-confirm")
        end(hold_at(confirm, "resume"), confirm, signal.SIGKILL, -signal.SIGKILL)
        assert len(kept) == 32

        driver = project.start("resume")
        with Ledger(project.folder) as ledger:
            wait_until(lambda: ledger.facts.state == "finished", "the publishing stage")
        end(driver, confirm, signal.SIGKILL, -signal.SIGKILL)

        ran = len(project.starts())
        answer = project.answer("resume")
        assert len(project.starts()) == ran
        assert (answer["mlflow_run_id"], answer["confirmed"]) == (run_id, True)
        assert records_in(project.folder) == kept
        assert_budget_ran_once(project.folder, 32)
        assert (project.folder / "report.html").is_file()
        assert project.answer("status")["state"] == "finished"
        parents, children = runs_in(client)
        assert [(run.info.run_id, run.info.status) for run in parents] == [(run_id, "FINISHED")]
        assert len({run.data.tags["burst"] for run in children}) == len(children) > 0
        project.assert_no_process_is_left()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux, to limit another process's files")
def test_a_full_disk_gives_a_clear_error_and_the_ledger_still_opens(tmp_path):
    with Project(tmp_path, workers=1, bursts=200) as project:
        hold = project.order("hold", 12)
        driver = project.start("sweep", "sweep.yaml")
        project.reach(hold, driver)
        before = recorded(project.folder, 12)
        # To the driver this is a disk with no free block: no file of its own can grow.
        size = (project.folder / "ledger.sqlite").stat().st_size
        psutil.Process(driver.pid).rlimit(resource.RLIMIT_FSIZE, (size, size))
        hold.unlink()
        _, said = project.finish(driver, status=3)

        assert "The disk may be full" in said
        assert "Traceback" not in said
        project.assert_no_process_is_left()
        with Ledger(project.folder) as ledger:
            ledger.verify()
            assert ledger.records()[: len(before)] == before != []
        assert project.answer("status")["state"] in ("failed", "interrupted")

        # With room again, the sweep goes on, and `stop` ends it from another terminal.
        hold = project.order("hold", 30)
        driver = project.start("resume")
        project.reach(hold, driver)
        started = time.monotonic()
        stopped = project.answer("stop")
        assert "stability resume" in project.finish(driver, status=3)[1]
        assert time.monotonic() - started < 60
        assert stopped["state"] == "interrupted"
        assert stopped["bursts_done"] > len(before)
