import pytest

from stability import Axis, Observation, Outcome, Settings, bracket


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
