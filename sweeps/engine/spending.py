"""How long each burst of the search is, and when there have been enough."""

from collections.abc import Sequence

from stability import Observation, Outcome, Space, short_bursts
from stability.inference import ROUGH, EdgeFitter
from stability.observation import reconcile
from stability.proposal import Aim
from sweeps.config import Config

# One burst in so many is a full one near the safe limit, so that even a sweep which is cut short has some.
LIMIT_EVERY = 15
# Short bursts find the edge in this share of the most that may run. From then on, one in so many is a full one there.
# Both strides are odd, since every even one meets the same corner of a Sobol sequence.
FINDING_SHARE, FULL_EVERY = 1 / 8, 5
# The user's own settings are settled by up to this many bursts, of which one in so many is a full one.
SETTLING_BURSTS, SETTLING_FULL_EVERY = 16, 4
# The steps of this many full bursts are set aside for them.
SETTLING_WORTH = 8
# The opening checks' steps are taken from the search's, but leave it this share.
LEAST_SHARE = 0.8
# However sure the edge seems, so many full bursts must have had the chance to fail late.
MIN_FULL_BURSTS = 8


def search_steps(config: Config, checked: int) -> float:
    """What a search with short bursts may train, after the opening checks have trained so many steps."""
    whole = config.bursts_worth * config.steps
    return max(whole - checked, LEAST_SHARE * whole)


class Spending:
    """Without `short_steps`, every burst is a full one, and all of `bursts` run."""

    def __init__(self, config: Config, space: Space, *, checked: int) -> None:
        self._config, self._space, self._short = config, space, config.short_steps
        self._budget = search_steps(config, checked)

    def burst(self, index: int) -> tuple[Aim, int]:
        """The aim and the patience of the sweep's burst of this index."""
        if not self._short:
            return Aim.EXPLORE, 0
        if index % FULL_EVERY or (index % LIMIT_EVERY and index < FINDING_SHARE * self._config.bursts):
            return Aim.EXPLORE_SHORT, self._short
        return Aim.EDGE if index % LIMIT_EVERY else Aim.LIMIT, 0

    def settling(self, most: int) -> list[int]:
        """The patience of each burst that settles the user's own settings."""
        count = min(most, SETTLING_BURSTS) if self._short else most
        return [self._short if index % SETTLING_FULL_EVERY else 0 for index in range(count)]

    def affords(self, heard: Sequence[Observation], *, more: int) -> bool:
        """Whether so many more bursts fit into the budget, even if each runs to its end."""
        return not self._config.short_steps or self._spent(heard) + more * self._config.steps <= self._budget

    def is_sure(self, heard: Sequence[Observation], doubt: float) -> bool:
        """Whether it will do that the edge is known within the factor `doubt`."""
        full = sum(not one.is_short for one in heard)
        return bool(self._short) and full >= MIN_FULL_BURSTS and doubt <= self._config.precision

    def begins_anew(self, heard: Sequence[Observation]) -> bool:
        """If failures turn out to come late, the search runs again with full bursts, whatever that costs."""
        if misled := bool(self._short) and self._misleads(heard):
            self._short, self._budget = 0, self._spent(heard) + self._budget
        return misled

    def _spent(self, heard: Sequence[Observation]) -> int:
        """A burst that crashed counts as a short one that stalled, so that crashes end a search too."""
        return sum(one.steps or self._config.short_steps for one in heard)

    def _misleads(self, heard: Sequence[Observation]) -> bool:
        settled = reconcile(heard, constant_loss=self._config.constant_loss)
        if not (measured := [one for one in settled if one.outcome is not Outcome.ERROR]):
            return False
        fitter = EdgeFitter(self._space, seed=self._config.seed)
        return short_bursts.mislead(fitter, fitter.fit(measured, ROUGH), measured)
