"""Jobs on Slurm: the sbatch script, Slurm's commands, and Ray over the allocation."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from sweeps.errors import InputError, SweepError
from sweeps.folder import State, SweepFolder, slug, write_whole
from sweeps.system.environment import child_environment

COMMAND_SECONDS = 120.0
# The sweep starts without nodes that have not joined by then, and uses them when they do.
NODES_SECONDS = 120.0
_STATES = {
    State.QUEUED: "PENDING CONFIGURING REQUEUED REQUEUE_HOLD REQUEUE_FED RESV_DEL_HOLD SUSPENDED",
    State.RUNNING: "RUNNING COMPLETING RESIZING SIGNALING STAGE_OUT",
    State.FINISHED: "COMPLETED",
    State.INTERRUPTED: "CANCELLED TIMEOUT PREEMPTED NODE_FAIL DEADLINE",
}


class SlurmDownError(SweepError):
    """Slurm's controller does not answer."""


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """What to ask Slurm for. `options` are more of sbatch's own, such as `--account=lab`."""

    nodes: int = 1
    cpus_per_node: int | None = None
    gpus_per_node: int | None = None
    time: str | None = None
    partition: str | None = None
    options: tuple[str, ...] = ()

    def directives(self) -> list[str]:
        named = {
            "--nodes": self.nodes,
            "--cpus-per-task": self.cpus_per_node,
            "--gpus-per-node": self.gpus_per_node or None,
            "--time": self.time,
            "--partition": self.partition,
        }
        given = [*(f"{name}={value}" for name, value in named.items() if value is not None), *self.options]
        return [_directive(option) for option in given]


def _directive(option: str) -> str:
    """sbatch reads these lines itself, and has no way to quote a line break, a quote or a backslash."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"--[a-z][a-z-]*", name) or not value.isprintable() or set(value) & set('"\\'):
        raise InputError(
            f"Cannot pass {option!r} to sbatch. Write a long option such as --account=lab, on one line and "
            "without double quotes or backslashes."
        )
    return name + equals + (value if re.fullmatch(r"[\w@%+=:,./-]*", value) else f'"{value}"')


def script(name: str, folder: SweepFolder, allocation: Allocation) -> str:
    """The job's script. It holds no secret: the job makes its own Ray token, and has the submitter's environment."""
    # Slurm reads these characters as patterns, even in the working directory's path, so bash must open the log.
    patterned = bool(set(str(folder)) & set("%\\"))
    directives = [
        f"--job-name=stability-{slug(name)}",
        f"--output={os.devnull if patterned else SweepFolder.job_log.name}",
        "--open-mode=append",
        "--requeue",
        "--no-kill",
        "--ntasks-per-node=1",
        *allocation.directives(),
    ]
    path = child_environment()["PYTHONPATH"]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {directive}" for directive in directives),
        "",
        *([f"exec >>{quoted(str(folder.job_log))} 2>&1"] if patterned else []),
        "# Starts Ray over the allocation and carries the sweep on from its ledger, also after a requeue.",
        f"cd {quoted(str(Path.cwd()))} || exit 3",
        "export PYTHONSAFEPATH=1" + (f" PYTHONPATH={quoted(path)}" if path else ""),
        f"exec {quoted(sys.executable)} -m sweeps.job_driver slurm {quoted(str(folder))}",
    ]
    return "\n".join(lines) + "\n"


def quoted(text: str) -> str:
    """One word for bash, on one line."""
    if text.isprintable():
        return shlex.quote(text)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def refuse_local_folder(folder: SweepFolder) -> None:
    """Raise if a job on another node could not see this folder, or would leave its results there."""
    place = folder.path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if place.is_relative_to(m.mountpoint)]
    in_memory = bool(mounts) and max(mounts, key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")
    temporary = any(place.is_relative_to(Path(root).resolve()) for root in ("/tmp", "/var/tmp", tempfile.gettempdir()))
    if not (in_memory or temporary) or not shutil.which("sinfo"):
        return
    here = {"localhost", socket.gethostname().partition(".")[0]}
    hosts = {host.partition(".")[0] for host in _run("sinfo", "--noheader", "--Node", "--format=%n").split()}
    if others := sorted(hosts - here):
        raise InputError(
            f"The job's results would be lost with its node: {folder} is in this machine's temporary storage, which "
            f"{others[0]} does not share. Give --out a folder on a file system that all nodes see."
        )


def submit(text: str, folder: SweepFolder) -> str:
    write_whole(folder.job_script, text)
    return _run("sbatch", "--parsable", folder.job_script.name, cwd=folder.path).strip().partition(";")[0]


def state(job_id: str) -> State | None:
    """None once Slurm has forgotten the job, which it does minutes after its end."""
    try:
        word = _run("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T").strip()
    except SweepError as error:
        if "Invalid job id" not in str(error):
            raise
        return None
    return next((ours for ours, theirs in _STATES.items() if word in theirs.split()), State.FAILED) if word else None


def stop(job_id: str) -> None:
    _run("scancel", job_id)


def start_nodes(head: str, *, joined: Callable[[], int]) -> None:
    """Inside the job, start a Ray node on each of its machines. They end with it."""
    count = int(os.environ["SLURM_JOB_NUM_NODES"])
    cpus = [f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}"] if "SLURM_CPUS_PER_TASK" in os.environ else []
    step = ["srun", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", *cpus, "--export=ALL"]
    patient = ["--overlap", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"]  # one node's death ends no other
    node = [sys.executable, "-m", "sweeps.cluster.node", f"--address={head}"]
    srun = subprocess.Popen([*step, *patient, *node], stdin=subprocess.DEVNULL)
    deadline = time.monotonic() + NODES_SECONDS
    while joined() < count and time.monotonic() < deadline:
        if srun.poll() is not None:
            raise SweepError(f"srun ended with status {srun.returncode} before the nodes had joined.")
        time.sleep(0.25)


def _run(*command: str, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=COMMAND_SECONDS
        )
    except FileNotFoundError:
        raise InputError(f"There is no `{command[0]}` here. Run this on a login node of the Slurm cluster.") from None
    except subprocess.TimeoutExpired:
        raise SlurmDownError(
            f"`{command[0]}` gave no answer within {COMMAND_SECONDS:g} seconds. Is Slurm up?"
        ) from None
    if done.returncode:
        down = "Unable to contact" in done.stderr or "onfiguration source" in done.stderr
        raise (SlurmDownError if down else InputError)(f"Slurm refused: {done.stderr.strip()}")
    return done.stdout
