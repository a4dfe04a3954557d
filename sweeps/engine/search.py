"""The search: an Optuna study proposes bursts, and hears of them in the order it proposed them."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import optuna

from stability import Boundary, Observation, Outcome, Settings, Space
from stability.inference import ROUGH, EdgeFitter
from stability.observation import reconcile
from sweeps import sampler
from sweeps.config import Config
from sweeps.engine.runs import Runs
from sweeps.engine.spending import SETTLING_WORTH, Spending
from sweeps.folder import Ledger
from sweeps.tasks import SWEPT, Burst, Phase, Profile

# Proposals run ahead of results by at least this many bursts for each worker, so that none waits.
AHEAD_PER_WORKER = 2
MIN_AHEAD = 4
# Later on a result changes the fit less, and proposals run this share ahead, which covers the time of a refit.
AHEAD_SHARE = 0.12
# Up to this share of them travel in one message, which costs Ray as much as a small burst does.
MESSAGE_SHARE = 0.2
# This share of the bursts, up to so many, is kept for settling whether the user's own settings are safe. Their rates
# reach up to this many times the user's.
SETTLING_SHARE, MAX_SETTLING_BURSTS, SETTLING_REACH = 1 / 8, 32, 2.0
# The settings are in doubt unless their risk's bound is under the first of these, or the risk itself over the second.
CLEARLY_SAFE, CLEARLY_UNSAFE = 0.03, 0.15
# They are not in doubt either if no draw of a rough fit has such a risk at this many times their rate.
FAR_BELOW = 3.0


def search(config: Config, runs: Runs, ledger: Ledger, space: Space, profile: Profile) -> None:
    """Spend the rest of the budget. Which results a proposal has seen does not depend on timing, so a seed repeats.

    If the user's own settings are still in doubt near the end, the last bursts go there.
    """
    own = None if "learning_rate" in profile.unstated(space) else profile.within(space)
    if runs.swept >= ledger.bursts_wanted(bursts=config.bursts, short_steps=config.short_steps):
        return
    bursts = _Search(config, runs, space, profile, Spending(config, space, checked=ledger.facts.checked.steps))
    last = min(int(SETTLING_SHARE * config.bursts), MAX_SETTLING_BURSTS) if own and config.sampler == "edge" else 0
    bursts.explore(config.bursts - last, reserved=SETTLING_WORTH if last else 0)
    if own and last and not bursts.out_of_time and _in_doubt(own, space, bursts.heard, config):
        bursts.settle(own, last)
    elif last:
        bursts.explore(config.bursts, reserved=0)
    bursts.finish()
    ledger.note(search_ended=not bursts.out_of_time)


class _Search:
    """The bursts that have been heard of, and those that are under way."""

    def __init__(self, config: Config, runs: Runs, space: Space, profile: Profile, spending: Spending) -> None:
        self._config, self._runs, self._space, self._mode, self._spending = config, runs, space, profile.mode, spending
        self.heard = [record.observation for record in runs.of(*SWEPT)]
        self.out_of_time = False
        self._study = _study(config, space, self.heard)
        self._running: deque[tuple[Burst, optuna.Trial | None]] = deque()
        self._unsent: list[Burst] = []

    def explore(self, up_to: int, *, reserved: int) -> None:
        """Go on until the sweep has so many bursts, is sure, or has only the steps of `reserved` full ones left."""
        spending, chooser = self._spending, self._study.sampler
        while self._started < up_to:
            has_steps = self._make_room(reserved)
            doubt = chooser.doubt if isinstance(chooser, sampler.EdgeSampler) else math.inf
            is_done = not has_steps or spending.is_sure(self.heard, doubt)
            if (is_done and not spending.begins_anew(self.heard)) or not self._has_time():
                return
            trial, (aim, patience) = self._study.ask(), spending.burst(self._started)
            trial.set_user_attr(sampler.AIM, aim.value)
            self._start(sampler.suggest_settings(trial, self._space), patience, trial)

    def settle(self, own: Settings, most: int) -> None:
        """Run bursts in the user's own slice. The highest rate tells most, so it comes first."""
        patiences = self._spending.settling(min(most, self._config.bursts - self._started))
        for factor, patience in zip(np.geomspace(SETTLING_REACH, 1, len(patiences)), patiences, strict=True):
            if not (self._make_room(0) and self._has_time()):
                return
            rate = min(own.learning_rate * factor, self._space.learning_rate.high)
            self._start(replace(own, learning_rate=float(f"{rate:.6g}")), patience)

    def finish(self) -> None:
        self._send()
        self._runs.wait_for([burst.number for burst, _ in self._running], stage=Phase.SEARCH)

    @property
    def _started(self) -> int:
        return len(self.heard) + len(self._running)

    @property
    def _ahead(self) -> int:
        return max(MIN_AHEAD, AHEAD_PER_WORKER * self._runs.workers, int(AHEAD_SHARE * self._started))

    def _has_time(self) -> bool:
        self.out_of_time = self.out_of_time or not self._runs.has_time_for(len(self._running) + 1)
        return not self.out_of_time

    def _make_room(self, reserved: int) -> bool:
        """Wait until another burst may start. False if there are no steps for it, however early the others end."""

        def has_steps() -> bool:
            return self._spending.affords(self.heard, more=len(self._running) + 1 + reserved)

        while self._running and (len(self._running) >= self._ahead or not has_steps()):
            self._hear()
        return has_steps()

    def _start(self, settings: Settings, patience: int, trial: optuna.Trial | None = None) -> None:
        steps = self._config.steps
        burst = self._runs.numbered(Phase.SEARCH, settings, steps=steps, mode=self._mode, patience=patience)
        self._running.append((burst, trial))
        self._unsent.append(burst)
        if len(self._unsent) >= MESSAGE_SHARE * self._ahead:
            self._send()

    def _send(self) -> None:
        self._runs.submit(self._unsent)
        self._unsent = []

    def _hear(self) -> None:
        burst, trial = self._running.popleft()
        if burst.number not in self._runs.records:
            self._send()
        self._runs.wait_for([burst.number], stage=Phase.SEARCH)
        self.heard.append(observation := self._runs.records[burst.number].observation)
        if trial:
            for name, value in sampler.attributes(observation).items():
                trial.set_user_attr(name, value)
            self._study.tell(trial, sampler.trial_value(observation))


def _in_doubt(own: Settings, space: Space, observations: Sequence[Observation], config: Config) -> bool:
    """Whether more bursts at the user's own settings might show them to be safe."""
    if space.outside(own) or all(observation.outcome is Outcome.ERROR for observation in observations):
        return False
    settled = reconcile(observations, constant_loss=config.constant_loss)
    # A rough fit is enough where the settings lie far below the edge, as most do.
    if all(one.outcome is not Outcome.ERROR for one in settled):
        rough = EdgeFitter(space, seed=config.seed).fit(settled, ROUGH)
        if rough.risks([replace(own, learning_rate=FAR_BELOW * own.learning_rate)]).max() < CLEARLY_SAFE:
            return False
    boundary = Boundary.fit(space, settled, seed=config.seed)
    verdict = boundary.check(own, risk=CLEARLY_SAFE)
    return boundary.covers(own) and not verdict.safe and (verdict.risk or 0.0) < CLEARLY_UNSAFE


def _study(config: Config, space: Space, observations: Sequence[Observation]) -> optuna.Study:
    """A study in memory that holds the ledger's bursts."""
    chosen = (
        sampler.SobolSampler(space, seed=config.seed)
        if config.sampler == "sobol"
        else sampler.EdgeSampler(space, seed=config.seed, constant_loss=config.constant_loss)
    )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=chosen)
    optuna.logging.set_verbosity(verbosity)
    study.add_trials(sampler.finished_trial(observation, space) for observation in observations)
    return study
