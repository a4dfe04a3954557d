"""`jit: auto` takes the mode with the lower total cost. The costs and the clocks here are simulated."""

from types import SimpleNamespace

import numpy as np
import pytest

from sweeps.examples import digits
from sweeps.training.burst import mode_choice
from tests.training.plain import program_for


class Machine:
    """Stands in for the loop and the clocks. While XLA compiles, `busy` stretches wall time and `threads` CPU time."""

    def __init__(self, *, step, call=0.0, busy=1.0, threads=1.0, readying=0.0):
        self.step, self.call, self.busy, self.threads = step, call, busy, threads
        self.wall = self.cpu = 0.0
        self.compiled, self.steps, self.readying = False, 0, readying

    def train(self, runs, *, mode, clipped, steps):
        (run,) = runs
        seconds = self.call + steps * self.step[mode] + (0 if self.steps else self.readying)
        compiling = mode == "xla" and not self.compiled
        if compiling:
            seconds, self.compiled = seconds + len(run.batch_sizes), True  # a second for each shape
        self.steps += steps
        self.wall += seconds * (self.busy if compiling else 1)
        self.cpu += seconds * (self.threads if compiling else 1)
        return np.zeros((steps, 4))


@pytest.fixture(scope="module")
def trainer():
    return program_for(digits.build)


SMALL = {"graph": 200e-6, "xla": 50e-6}  # five shapes take 5 s to compile, and a burst saves 30 ms: even at 167


@pytest.mark.parametrize(
    ("machine", "bursts", "workers", "expected", "tries_xla"),
    [
        ({"step": SMALL}, 180, 1, "xla", True),
        ({"step": SMALL | {"xla": 100e-6}}, 180, 1, "graph", True),
        ({"step": SMALL}, 300, 2, "graph", False),
        ({"step": SMALL}, 100, 1, "graph", False),
        ({"step": SMALL, "busy": 5}, 1024, 2, "xla", True),
        ({"step": SMALL, "threads": 5}, 1024, 2, "xla", True),
        ({"step": SMALL, "call": 0.004}, 100, 1, "graph", False),
        ({"step": {"graph": 1.5e-3, "xla": 4e-3}}, 1024, 1, "graph", True),
        ({"step": {"graph": 1.0, "xla": 0.9}}, 45, 1, "xla", True),
        ({"step": SMALL, "readying": 1.0}, 300, 1, "graph", False),
    ],
    ids=["pays", "does not pay", "shared", "short", "busy", "threads", "costly call", "slower", "slow", "large graph"],
)
def test_the_cheaper_mode_is_chosen(trainer, monkeypatch, machine, bursts, workers, expected, tries_xla):
    machine = Machine(**machine)
    clocks = SimpleNamespace(perf_counter=lambda: machine.wall, process_time=lambda: machine.cpu)
    monkeypatch.setattr(mode_choice, "time", clocks)
    monkeypatch.setattr(mode_choice.tf.config, "get_visible_devices", lambda kind: [])
    monkeypatch.setattr(trainer, "config", trainer.config.model_copy(update={"bursts": bursts, "short_steps": 0}))
    monkeypatch.setattr(trainer, "takes_two_calls", lambda mode: False)
    monkeypatch.setattr(trainer.loop, "train", machine.train)
    trial, _ = mode_choice.choose_mode(trainer, workers)
    assert (trial.mode, machine.compiled) == (expected, tries_xla)
    assert trial.step_seconds == pytest.approx(machine.step[expected] + machine.call / 44)
    assert machine.steps <= (8 if machine.step["graph"] == 1 else 128)
