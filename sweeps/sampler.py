"""Optuna samplers that look for the edge of stability. They work in any study.

>>> pinned = {"batch_size": Axis.of(32), "init_scale": Axis.of(1.0), "clip": Axis.of(None)}
>>> space = Space(learning_rate=Axis.between(1e-3, 10), **pinned)
>>> study = optuna.create_study(sampler=EdgeSampler(space))
>>> study.optimize(lambda trial: 0.1 if suggest_settings(trial, space).learning_rate < 0.5 else math.inf, n_trials=20)
"""

import math
import threading
from collections.abc import Sequence
from typing import Any

import optuna
import scipy.stats  # noqa: F401 - it would otherwise load for the first proposal, while the workers wait
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from stability import Axis, Observation, Outcome, Settings, Space
from stability.observation import finite, reconcile
from stability.proposal import Aim, Proposer
from stability.settings import Scale, as_fields

# Sobol points run until this many trials have ended; fewer say little about any edge.
STARTUP_TRIALS = 4
# The edge is refitted when the trials have grown by this share, so all refits together cost a constant per trial.
REFIT_GROWTH = 0.1
# Past this many trials the edge hardly moves any more, and refits are rarer.
SETTLED_TRIALS, SETTLED_GROWTH = 160, 0.4
MIN_REFIT_TRIALS = 3
# A range of thresholds cannot hold "off", so this parameter says whether there is one.
CLIP_ON = "clip_on"
# A trial may state its `Aim` in this user attribute, before it suggests anything.
AIM = "aim"
_MEASURES = ("final_loss", "start_loss", "constant_loss", "moved", "steps", "close_loss", "noise", "is_short", "share")


def _distribution(name: str, axis: Axis) -> BaseDistribution:
    if axis.continuous or name == "learning_rate":
        return FloatDistribution(axis.low, axis.high, log=axis.scale is Scale.LOG)
    return CategoricalDistribution(axis.grid())


def distributions(space: Space) -> dict[str, BaseDistribution]:
    """The space as Optuna's distributions."""
    found = {name: _distribution(name, axis) for name, axis in space.axes.items()}
    return found | (
        {CLIP_ON: CategoricalDistribution([False, True])} if space.clip.continuous and space.clip.off else {}
    )


def _parameters(settings: Settings, space: Space) -> dict[str, Any]:
    parameters = {name: settings.get(name) for name in space.names}
    if space.clip.continuous and space.clip.off:
        parameters |= {CLIP_ON: settings.clip is not None, "clip": settings.clip or space.clip.high}
    return parameters


def _settings(parameters: dict[str, Any], space: Space) -> Settings:
    values = {n: parameters[n] if n in parameters else axis.grid()[-1] for n, axis in space.axes.items()}
    return Settings(**as_fields(values if parameters.get(CLIP_ON, True) else values | {"clip": None}, {}))


def suggest_settings(trial: optuna.Trial, space: Space) -> Settings:
    """Ask a trial for every setting of the space."""
    for name, distribution in distributions(space).items():
        if isinstance(distribution, FloatDistribution):
            trial.suggest_float(name, distribution.low, distribution.high, log=distribution.log)
        elif isinstance(distribution, CategoricalDistribution):
            trial.suggest_categorical(name, distribution.choices)
    return _settings(trial.params, space)


def attributes(observation: Observation) -> dict[str, Any]:
    """The user attributes through which a trial states its outcome."""
    return {"outcome": observation.outcome.value} | {name: getattr(observation, name) for name in _MEASURES}


def trial_value(observation: Observation) -> float:
    """Optuna fails a trial that is told NaN, so a burst without a final loss is infinitely bad."""
    return math.inf if observation.final_loss is None else observation.final_loss


def finished_trial(observation: Observation, space: Space) -> FrozenTrial:
    """A burst that ran outside the study, for `study.add_trial`."""
    return optuna.trial.create_trial(
        params=_parameters(observation.settings, space),
        distributions=distributions(space),
        value=trial_value(observation),
        user_attrs=attributes(observation),
    )


class SobolSampler(optuna.samplers.BaseSampler):
    """Spreads trials evenly over a space, whatever their outcomes. Other parameters are drawn at random."""

    def __init__(self, space: Space, *, seed: int = 0) -> None:
        self._space = space
        self._swept = {name: found for name, found in distributions(space).items() if not found.single()}
        self._proposer = Proposer(space, seed=seed)
        self._other = optuna.samplers.RandomSampler(seed=seed)
        self._lock = threading.Lock()

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return dict(self._swept)

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        with self._lock:
            self._update(study, trial.number)
            aim = Aim(trial.user_attrs.get(AIM, Aim.EXPLORE))
            parameters = _parameters(self._proposer.propose(trial.number, aim), self._space)
        return {name: parameters[name] for name in search_space}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._other.sample_independent(study, trial, param_name, param_distribution)

    def _update(self, study: optuna.Study, trials: int) -> None:
        """Learn from the study before a proposal; Sobol points need nothing."""


class EdgeSampler(SobolSampler):
    """Puts trials where the edge between learning and diverging probably is.

    A trial diverged if its user attribute "outcome" says so, or else if its value is infinite. Optuna fails a
    trial that returns NaN, and failed or pruned trials are left out, so return infinity for a NaN loss.
    """

    def __init__(self, space: Space, *, seed: int = 0, constant_loss: float | None = None) -> None:
        super().__init__(space, seed=seed)
        self._constant_loss = constant_loss
        self._refit_at = STARTUP_TRIALS

    @property
    def doubt(self) -> float:
        """The factor within which the edge is known, in a usual slice."""
        return self._proposer.doubt

    def _update(self, study: optuna.Study, trials: int) -> None:
        if trials < self._refit_at:
            return
        finished = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.FAIL))
        observations = self._observations(finished)
        if len(observations) >= STARTUP_TRIALS:
            self._proposer.learn(reconcile(observations, constant_loss=self._constant_loss))
            growth = REFIT_GROWTH if trials < SETTLED_TRIALS else SETTLED_GROWTH
            self._refit_at = trials + max(MIN_REFIT_TRIALS, int(trials * growth))

    def _observations(self, trials: Sequence[FrozenTrial]) -> list[Observation]:
        observations = []
        for trial in trials:
            stated = trial.user_attrs.get("outcome")
            if stated is None and trial.state is TrialState.FAIL:
                continue
            outcome = Outcome(stated or (Outcome.NON_FINITE if finite(trial.values[0]) is None else Outcome.STABLE))
            measures = {name: trial.user_attrs[name] for name in _MEASURES if name in trial.user_attrs}
            observations.append(Observation(settings=_settings(trial.params, self._space), outcome=outcome, **measures))
        return observations
