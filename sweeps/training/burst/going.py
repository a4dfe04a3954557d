"""A burst under way, and taking it to its end or to where its outcome is settled."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from stability import Trace, early_end
from stability.space import Floats
from sweeps.tasks import STOP_RULE_STEPS, Burst, Phase, StopRule
from sweeps.training.burst.loop import COLUMNS, LOSS
from sweeps.training.data.batches import Stretches


class Going(Protocol):
    record: Floats  # one row for each step so far

    def train_to(self, step: int) -> None:
        """Train until so many steps are done, or one is not finite."""

    def trace(self) -> Trace:
        """Measure the model as it is now, which does not change how it trains on."""


class LargeBurst:
    """One that makes its calls one by one: any burst but a small model's under XLA."""

    def __init__(self, runs: Stretches, *, train: Callable[..., Floats], observe: Callable[[Floats], Trace]) -> None:
        self._runs, self._train, self._observe = runs, train, observe
        self.record: Floats = np.empty((0, COLUMNS))

    def train_to(self, step: int) -> None:
        rows = self._train(self._runs.until(step), steps=step - len(self.record))
        self.record = np.concatenate([self.record, rows])

    def trace(self) -> Trace:
        return self._observe(self.record)


def finish(going: Going, burst: Burst, *, constant_loss: float | None, stop_rule: StopRule | None) -> Trace:
    is_asked = stop_rule and burst.phase in (Phase.BRACKET, Phase.SEARCH)
    for step in range(STOP_RULE_STEPS, burst.steps, STOP_RULE_STEPS) if is_asked else burst.looks:
        going.train_to(step)
        losses = going.record[:, LOSS]
        if not np.isfinite(going.record[-1]).all() or (stop_rule and stop_rule(losses)):
            return going.trace()
        if stop_rule:
            continue
        if not early_end.is_stuck(losses, constant_loss):
            break
        if early_end.is_settled(trace := replace(going.trace(), warmup_steps=burst.settings.warmup_steps)):
            return trace
    going.train_to(burst.steps)
    return going.trace()
