"""The workloads, and the ranges that every method gets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stability import Axis, Space
from sweeps.project.job import Job, load_job
from sweeps.tasks import Mode

MODELS = Path(__file__).with_name("models.py")
STEPS = 200


@dataclass(frozen=True)
class Workload:
    name: str
    target: str
    rates: tuple[float, float]
    mode: Mode = "xla"
    held_out: bool = False  # never used to choose a constant or a design
    extras: tuple[tuple[str, Axis], ...] = ()

    @property
    def space(self) -> Space:
        return Space(
            learning_rate=Axis.between(*self.rates),
            batch_size=Axis.of(8, 32, 128),
            init_scale=Axis.between(0.25, 4.0),
            clip=Axis.between(0.1, 10.0, off=True),
        ).changed(dict(self.extras))

    def job(self, **config: Any) -> Job:
        return load_job(self.target, {"space": self.space.axes, "jit": self.mode} | config)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("digits", "digits", (1e-5, 1e2)),
        Workload("diabetes", "diabetes", (1e-5, 1e2)),
        Workload("rnn", f"{MODELS}:rnn", (1e-4, 1e3)),
        Workload("cnn", f"{MODELS}:cnn", (1e-4, 1e3)),
        Workload("transformer", f"{MODELS}:transformer", (1e-5, 1e2)),
        Workload("dropout", f"{MODELS}:dropout", (1e-4, 1e3)),
        Workload("autoencoder", f"{MODELS}:autoencoder", (1e-5, 1e2)),
        Workload("residual", f"{MODELS}:residual", (1e-5, 1e2)),
        Workload("friedman", f"{MODELS}:friedman", (1e-5, 1e2)),
        Workload("selu", f"{MODELS}:selu", (1e-4, 1e3)),
        Workload("inpainting", f"{MODELS}:inpainting", (1e-5, 1e2)),
        Workload("gated", f"{MODELS}:gated", (1e-4, 1e3), held_out=True),
        Workload("topics", f"{MODELS}:topics", (1e-4, 1e3), held_out=True),
    )
}

# The same models with six settings free.
WARMUPS = ("warmup_steps", Axis.of(0, 12, 50, 200))
SIX_SETTINGS = (
    Workload("diabetes-six", "diabetes", (1e-5, 1e2), extras=(WARMUPS, ("optimizer.momentum", Axis.between(0, 0.95)))),
    Workload("digits-six", "digits", (1e-5, 1e2), extras=(WARMUPS, ("optimizer.beta_2", Axis.between(0.9, 0.9999)))),
)
