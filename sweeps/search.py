"""The search: an Optuna study proposes bursts, and hears of them in the order it proposed them."""

from collections import deque

import optuna

from stability import Settings, Space
from sweeps import sampler
from sweeps.session import Session
from sweeps.tasks import Mode, Phase

# Proposals run ahead of results by at least this many bursts for each worker, so that none waits.
AHEAD_PER_WORKER = 2
MIN_AHEAD = 4
# Later on a result changes the fit less, and proposals run this share ahead, which covers the time of a refit.
AHEAD_SHARE = 0.12
# Up to this share of them travel in one message, which costs Ray as much as a small burst does.
MESSAGE_SHARE = 0.2


def search(session: Session, space: Space, mode: Mode) -> None:
    """Spend the rest of the budget. Which results a proposal has seen does not depend on timing, so a seed repeats."""
    config = session.config
    if session.swept >= config.bursts:
        return
    study = _study(session, space)
    running: deque[tuple[int, optuna.Trial]] = deque()
    proposed: dict[optuna.Trial, Settings] = {}

    def launch() -> None:
        running.extend(
            zip(session.launch(Phase.SEARCH, proposed.values(), steps=config.steps, mode=mode), proposed, strict=True)
        )
        proposed.clear()

    for started in range(session.swept, config.bursts):
        ahead = max(MIN_AHEAD, AHEAD_PER_WORKER * session.pool.workers, int(AHEAD_SHARE * started))
        while len(running) + len(proposed) >= ahead:
            if running[0][0] not in session.records:
                launch()
            number, trial = running.popleft()
            session.wait_for([number], stage=Phase.SEARCH)
            observation = session.records[number].observation
            for name, value in sampler.attributes(observation).items():
                trial.set_user_attr(name, value)
            study.tell(trial, sampler.trial_value(observation))
        if not session.time_to_search(len(running) + len(proposed)):
            break
        trial = study.ask()
        proposed[trial] = sampler.suggest_settings(trial, space)
        if len(proposed) >= MESSAGE_SHARE * ahead:
            launch()
    launch()
    session.wait_for([number for number, _ in running], stage=Phase.SEARCH)


def _study(session: Session, space: Space) -> optuna.Study:
    """A study in memory that holds the ledger's bursts."""
    config = session.config
    chosen = (
        sampler.SobolSampler(space, seed=config.seed)
        if config.sampler == "sobol"
        else sampler.EdgeSampler(space, seed=config.seed, constant_loss=config.constant_loss)
    )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=chosen)
    optuna.logging.set_verbosity(verbosity)
    study.add_trials(sampler.finished_trial(r.observation, space) for r in session.of(Phase.BRACKET, Phase.SEARCH))
    return study
