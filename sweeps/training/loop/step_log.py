"""The Python side of a loop's run. TensorFlow calls it before each update, and is told the rate to use."""

import math
import statistics
import threading
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from stability import Trace
from stability.monitor import ENDLESS_SKIPS
from stability.space import Floats
from sweeps.tasks import WARMUP_SHARE
from sweeps.training.loop.frames import script_frames
from sweeps.training.loop.messages import RunOrder
from sweeps.training.loop.networks import Networks

# No loop accumulates this many gradients for one update.
MAX_GRADIENTS_WITHOUT_UPDATE = 1000
# Once others have made this many updates in a row, the first optimizer is done, and another training has begun.
# If the script ends meanwhile, the second number is enough, unless the others have taken such turns before.
MAX_OTHER_UPDATES, MAX_LAST_OTHER_UPDATES = 1000, 50
BY_HAND = "computes gradients, but gives them to no optimizer"
GOES_ON = "goes on with another optimizer"


@dataclass(frozen=True, kw_only=True, eq=False)
class UpdateSite:
    """One call of an optimizer, as it was traced."""

    optimizer: int
    variables: Hashable
    loss_key: Hashable  # under which its loss is noted
    matrices: NDArray[np.bool_]  # which of its variables have two axes or more
    may_skip: bool  # whether loss scaling skips an update whose gradients are not finite


class RunControl(Protocol):
    def pause(self) -> int:
        """The step that was asked for is done. Returns the next one."""

    def end(self, *, cut: str = "") -> NoReturn: ...

    def refuse(self, does: str) -> NoReturn: ...


class StepLog:
    def __init__(self, order: RunOrder, run: RunControl) -> None:
        self._order, self._run, self.networks = order, run, Networks(order.losses)
        self._other_updates = self._longest_turn = 0
        self.first, self.target = order.first, 0
        self._losses: list[float] = []
        self._norms: list[float] = []
        self._noted: dict[Hashable, list[float]] = defaultdict(list)  # the losses since their last update
        self._used: dict[Hashable, float] = {}
        self.first_gradients: Floats = np.empty(0)
        self._broken_statistic: str | None = None
        self.frames: list[FrameType] = []  # of the script at its last step; they keep their variables
        self._lock = threading.RLock()

    def note_loss(self, key: Hashable, loss: float) -> None:
        with self._lock:
            self._noted[key].append(loss)
            if len(self._noted[key]) > MAX_GRADIENTS_WITHOUT_UPDATE and not self._losses:
                self._run.refuse(BY_HAND)
            # The script may see that too, and make no update. Rows are only seen once there is a gradient.
            if not math.isfinite(loss) and self._losses and not self._order.looks_at_rows:
                self.add_guarded_failure()
                self._run.end()

    def loss_of(self, site: UpdateSite) -> float:
        """The mean over the batches whose gradients the update holds. Two optimizers may share it."""
        with self._lock:
            if noted := self._noted.pop(site.loss_key, None):
                self._used[site.loss_key] = statistics.fmean(noted) if all(map(math.isfinite, noted)) else math.nan
            return self._used[site.loss_key]

    def update(self, site: UpdateSite, loss: float, norms: Floats, own_rate: float, broken: str | None) -> float:
        """Record an update before it is made, and return its rate.

        `norms` are those of its gradients. `broken` names a moving statistic that is no longer finite, if one is.
        """
        with self._lock:
            self.first = site.optimizer if self.first is None else self.first
            norm = float(np.linalg.norm(norms))
            norm = -1.0 if site.may_skip and not math.isfinite(norm) else norm
            is_broken = bool(broken) or not (math.isfinite(loss) and math.isfinite(norm))
            is_step, self._broken_statistic = site.optimizer == self.first, broken
            step = self.steps if is_step else max(self.steps - 1, 0)
            self.networks.of((site.optimizer, site.variables), site.matrices).add(step, loss, norms)
            if is_step or is_broken:
                self._add(step, loss, norm, norms)
                if is_broken or self._skips_endlessly:
                    self._run.end()
                if len(self._losses) >= self.target:
                    self.target = self._run.pause()
            self._longest_turn = max(self._longest_turn, self._other_updates if is_step else 0)
            self._other_updates = 0 if is_step else self._other_updates + 1
            if self._other_updates > MAX_OTHER_UPDATES:
                self._run.end(cut=GOES_ON)
            return self._rate(own_rate, is_first=is_step)

    @property
    def unjudged_end(self) -> str:
        """What the script did after its last step, if that was training which no step stands for."""
        return GOES_ON if self._other_updates > max(MAX_LAST_OTHER_UPDATES, 2 * self._longest_turn) else ""

    @property
    def steps(self) -> int:
        return len(self._losses)

    def add_guarded_failure(self) -> None:
        """The script's own guard met NaN or Inf."""
        self._losses.append(math.nan)
        self._norms.append(math.nan)

    def trace(self) -> Trace | None:
        if not self._losses:
            return None
        norms = np.array(self._norms)
        made, clip = norms[norms >= 0], self._order.clip
        losses, may_rise_by = np.array(self._losses), self.networks.may_rise_by
        if may_rise_by:
            losses = np.where(
                np.isfinite(losses),
                self.networks.total_size(len(losses), self._order.others_size * self._order.loss_divisor),
                losses,
            )
        return Trace(
            losses=losses / self._order.loss_divisor,
            may_rise_by=may_rise_by,
            non_finite_variable=self._broken_statistic if np.isfinite([losses, norms]).all() else None,
            gradient_norms=norms,
            skipped_steps=len(norms) if self._skips_endlessly else int((norms < 0).sum()),
            clip_size=float(np.median(made)) if len(made) else None,
            clipped_share=float(np.mean(made > clip)) if clip and len(made) else None,
            warmup_steps=max(self._order.warmup_steps, self._climb_steps),
            gradients_died=self.networks.gradients_died,
        )

    def _add(self, step: int, loss: float, norm: float, norms: Floats) -> None:
        """A later optimizer's broken update takes the place of its step's first."""
        self._losses[step:], self._norms[step:] = [loss], [norm]
        self.frames = script_frames()
        if not len(self.first_gradients) and norm >= 0:
            self.first_gradients = norms

    @property
    def _skips_endlessly(self) -> bool:
        return len(self._norms) >= ENDLESS_SKIPS and max(self._norms[-ENDLESS_SKIPS:]) < 0

    @property
    def _climb_steps(self) -> int:
        order = self._order
        return min(order.climb.step, math.ceil(WARMUP_SHARE * (order.steps - order.warmup_steps))) if order.climb else 0

    def _rate(self, own: float, *, is_first: bool) -> float:
        order, step = self._order, max(len(self._losses), 1)
        if is_first and (climb := order.climb) and step <= climb.step:
            own = max(own, climb.rate * min(step / self._climb_steps, 1))
        return own * order.rate_factor * min(step / max(order.warmup_steps, 1), 1)
