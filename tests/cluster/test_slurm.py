"""A job on a real Slurm of one node, which the test starts for itself on loopback."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from sweeps.cluster import slurm
from sweeps.errors import InputError
from sweeps.folder import SweepFolder
from tests.cluster.nodes import RayCluster
from tests.faults.project import (
    MARK,
    Project,
    assert_budget_ran_once,
    everything_in,
    recorded,
    records_in,
    wait_until,
)
from tests.faults.servers import free_port, running
from tests.support import command_environment

PATH = f"{os.environ['PATH']}:/usr/sbin"
pytestmark = [
    pytest.mark.skipif(
        not all(shutil.which(name, path=PATH) for name in ("slurmctld", "slurmd", "munged", "sbatch")),
        reason="Slurm is not installed",
    ),
    pytest.mark.skipif(os.geteuid() != 0, reason="starting Slurm needs root"),
    pytest.mark.xdist_group("slurm"),
]
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost
SlurmctldPort={controller}
SlurmdPort={node}
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=localhost CPUs=2
PartitionName=main Nodes=localhost Default=YES
"""


@pytest.fixture(scope="module")
def slurm_conf():
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        home.chmod(0o755)
        conf = home / "slurm.conf"
        conf.write_text(CONFIG.format(home=home, controller=free_port(), node=free_port()))
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        env = command_environment(SLURM_CONF=conf, PATH=PATH)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files]
        stack.enter_context(running(munged, home / "munged.log", env=env, ready=(home / "munge.socket").exists))
        stack.enter_context(running(["slurmctld", "-D"], home / "slurmctld.log", env=env))

        def is_idle():
            return "idle\n" in subprocess.run(["sinfo", "-ho%T"], env=env, capture_output=True, text=True).stdout

        stack.enter_context(running(["slurmd", "-D", "-N", "localhost"], home / "slurmd.log", env=env, ready=is_idle))
        yield conf


def test_a_job_resumes_after_a_requeue_and_stops_only_its_own_processes(tmp_path, slurm_conf):
    name = 'it\'s "my" 100%j $(touch hacked) `touch hacked`\n#SBATCH --hold'
    with Project(tmp_path, name=name, bursts=24) as project, RayCluster(tmp_path) as bystander:
        project.variables = {"SLURM_CONF": slurm_conf}

        def scontrol(*arguments):
            return subprocess.run(["scontrol", *arguments], env=project.environment, capture_output=True).returncode

        def token():
            seen = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
            (one,) = {env.get("RAY_AUTH_TOKEN") for env in seen if env.get(MARK) == project.mark} - {None}
            return one

        held = project.answer("submit", "sweep.yaml", "--slurm", "--sbatch=--hold", "--out", "held")
        assert project.answer("status", "held")["state"] == "queued"
        assert "is still queued" in project.run("resume", "held", status=2)[1]
        assert project.answer("stop", "held")["state"] == "interrupted"
        assert "partition" in project.run("submit", "sweep.yaml", "--slurm", "--partition=no", "--out=no", status=2)[1]

        hold = project.order("hold", 12)
        job = project.answer("submit", "sweep.yaml", "--slurm", "--cpus-per-node", 1, "--time-limit", "20")["job_id"]
        assert job != held["job_id"]
        (project.path / "model.py").write_text("raise RuntimeError('edited while the job was queued')\n")
        bystander.start_head(dashboard=False)
        project.reach(hold)
        state = project.answer("status", job)
        assert (state["state"], state["job_id"]) == ("running", job)
        kept, tokens, others = recorded(project.folder, 12), {token()}, bystander.processes("head")

        assert scontrol("requeuehold", job) == 0  # as when Slurm pre-empts a job, but it waits for the check below
        project.assert_no_process_is_left()
        wait_until(lambda: scontrol("update", f"JobId={job}", "StartTime=now") == 0, "the job to be pending")
        assert scontrol("release", job) == 0
        project.reach(hold)
        tokens.add(token())
        hold.unlink()
        printed, _ = project.run("logs", job, "--follow")

        assert re.search(r"Stopped after \d+ of 24 bursts", printed)
        assert project.answer("status", job)["state"] == "finished"
        assert project.answer("recommend", job)["confirmed"]
        assert re.search(r"MLflow run: [0-9a-f]{32}", printed)
        assert "Warning" not in printed
        assert all(record in records_in(project.folder) for record in kept)
        assert len(kept) == 12
        assert_budget_ran_once(project.folder, 24)
        project.assert_no_process_is_left()
        assert {"gcs_server", "raylet"} <= {process.name() for process in others if process.is_running()}
        assert len(tokens) == 2
        stored = everything_in(project.path)
        assert not [file for file, content in stored.items() if any(t.encode() in content for t in tokens)]
        assert not list(tmp_path.rglob("hacked"))


def test_a_folder_in_temporary_storage_is_refused_when_other_nodes_could_get_the_job(slurm_conf, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(slurm_conf))
    slurm.refuse_local_folder(SweepFolder(Path("/tmp/sweep")))
    rename = ["scontrol", "update", "NodeName=localhost"]
    subprocess.run([*rename, "NodeHostname=node7"], check=True)
    try:
        with pytest.raises(InputError, match=r"would be lost with its node.*node7"):
            slurm.refuse_local_folder(SweepFolder(Path("/tmp/sweep")))
    finally:
        subprocess.run([*rename, "NodeHostname=localhost"], check=True)
