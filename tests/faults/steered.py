"""The workload of the fault tests: noisy gradient descent that files in a control folder can hold, crash or hang.

It is copied into a project as `train.py`, beside a module that it imports and a file that it reads.
"""

import ctypes
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
from model import TRUTH

CONTROL = Path(Path("data/control.txt").read_text())


def _wait_while(name):
    if (CONTROL / name).exists():
        (CONTROL / f"reached-{name}").touch()
    while (CONTROL / name).exists():
        time.sleep(0.05)


(CONTROL / f"importing-{os.environ.get('NODE_NAME')}-{os.getpid()}").touch()
_wait_while("hold-import")
if (CONTROL / "crash-import").exists():
    os._exit(1)
if (CONTROL / f"unfit-{os.environ.get('NODE_NAME')}").exists():
    raise FileNotFoundError("this node lacks the data")


def _obey(settings, seed, steps):
    names = ("NODE_NAME", "CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH", "SLURMD_NODENAME")
    seen = {"seed": seed, "pid": os.getpid(), "file": __file__} | {name: os.environ.get(name) for name in names}
    with (CONTROL / "started.jsonl").open("a") as log:
        log.write(json.dumps(seen) + "\n")
    if str(seed) not in (CONTROL / "seeds").read_text().split():
        return  # one of the opening checks
    _wait_while(f"hold-{seed}")
    if steps > 200:
        _wait_while("hold-confirm")
    if (CONTROL / f"crash-once-{seed}").exists():
        (CONTROL / f"crash-once-{seed}").unlink()
        print("".join(f"chatter {line:0100}\n" for line in range(50_000)))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if (CONTROL / f"freeze-once-{seed}").exists():
        (CONTROL / f"freeze-once-{seed}").unlink()
        os.kill(os.getpid(), signal.SIGSTOP)
    if (CONTROL / f"crash-{seed}").exists():
        os._exit(1)
    if (CONTROL / f"hang-{seed}").exists():
        time.sleep(10**6)
    if (CONTROL / f"memory-{settings.batch_size}").exists():
        raise MemoryError("the batch does not fit")
    if (CONTROL / "raise").exists():
        print("my token is", os.environ.get("RAY_AUTH_TOKEN"), file=sys.stderr)
        raise RuntimeError(f"the disk melted, says {os.environ.get('RAY_AUTH_TOKEN')}")
    if (CONTROL / "slow").exists():
        time.sleep(0.2)


def train(settings, seed, steps):
    _obey(settings, seed, steps)
    random = np.random.default_rng(seed)
    weights = settings.init_scale * random.normal(size=4) * 0.2
    for _ in range(steps):
        x = random.normal(size=(settings.batch_size, 4))
        error = x @ (weights - TRUTH) + 0.3 * random.normal(size=settings.batch_size)
        gradient = 2 * x.T @ error / settings.batch_size
        if settings.clip is not None:
            gradient *= min(settings.clip / np.linalg.norm(gradient), 1.0)
        weights -= settings.learning_rate * gradient
        yield np.mean(error**2)
