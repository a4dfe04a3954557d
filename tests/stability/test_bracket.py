import pytest

from stability import Axis, Observation, Outcome, Settings, Space, bracket
from stability.proposal import Proposer


def bracketed(outcome_at, allowed=None):
    seen = []
    while rates := bracket.next_rates(seen, start=1e-3, allowed=allowed):
        seen += [Observation(settings=Settings(learning_rate=r, batch_size=32), outcome=outcome_at(r)) for r in rates]
        assert len(seen) <= bracket.budget(128)
    return seen


def around(edge):
    return lambda rate: Outcome.EXPLODED if rate > edge else Outcome.STABLE if rate > edge / 100 else Outcome.SLOW


@pytest.mark.parametrize("edge", [3e-15, 2e-7, 4e-3, 0.3, 5e4])
def test_the_edge_is_bracketed_however_far_it_lies(edge):
    seen = bracketed(around(edge))
    rates = [observation.settings.learning_rate for observation in seen]
    assert min(rate for rate in rates if rate > edge) / max(rate for rate in rates if rate <= edge) <= bracket.TIGHT
    found = bracket.rate_range(seen)
    assert all(found.contains(rate) for rate in (edge / 100, edge * 100, 1e-3))


def test_a_stray_collapse_below_rates_that_learn_does_not_end_the_search():
    seen = bracketed(lambda rate: Outcome.COLLAPSED if rate == 0.1 else around(300)(rate))
    assert any(observation.outcome is Outcome.STABLE for observation in seen)
    assert bracket.rate_range(seen).contains(300)


@pytest.mark.parametrize("outcome", [Outcome.STABLE, Outcome.NON_FINITE, Outcome.ERROR])
@pytest.mark.parametrize("allowed", [None, Axis.between(0.01, 0.5), Axis.of(0.2)])
def test_bracketing_ends_without_an_edge_and_keeps_to_a_given_range(outcome, allowed):
    assert all(
        (allowed or bracket.RATE_LIMITS).contains(o.settings.learning_rate)
        for o in bracketed(lambda _: outcome, allowed)
    )


def test_a_window_between_a_slow_bottom_and_a_harmless_looking_top_is_found():
    """The range's middle did not learn and showed no harm, so both it and the bottom look too slow."""

    def observed(rate):
        outcome = Outcome.NON_FINITE if rate > 0.5 else Outcome.STABLE if 3e-3 < rate < 0.2 else Outcome.SLOW
        return Observation(settings=Settings(learning_rate=rate, batch_size=32), outcome=outcome)

    allowed, tried = Axis.between(1e-4, 1e3), []
    while rates := bracket.next_rates(tried, start=0.01, allowed=allowed):
        tried += map(observed, rates)
    assert Outcome.STABLE in {one.outcome for one in tried}

    pinned = {"init_scale": Axis.of(1.0), "clip": Axis.of(None)}
    proposer = Proposer(Space(learning_rate=allowed, batch_size=Axis.of(32, 128), **pinned))
    learned = Observation(settings=Settings(learning_rate=0.1, batch_size=128), outcome=Outcome.STABLE)
    proposer.learn([learned, *map(observed, (1e-4, 0.6, 2, 1e3))])
    retried = [one for one in map(proposer.propose, range(8)) if one.batch_size == 32]
    assert {observed(one.learning_rate).outcome for one in retried} == {Outcome.STABLE}
