"""A short `make soak`."""

import pytest

from tests.soak import churn, endings


@pytest.mark.parametrize("route", ["native", "portable"], indirect=True)
def test_churn(route, child):
    assert "6,000 operations" in child(churn.churn, 6000, 0, 4).stdout


@pytest.mark.parametrize("resource", churn.SLACK)
def test_the_churn_notices_growth(resource):
    samples = [dict.fromkeys(churn.SLACK, 1) for _ in range(4)]
    churn.check_flat(samples)
    samples[-1][resource] += churn.SLACK[resource] + 1
    with pytest.raises(AssertionError, match=resource):
        churn.check_flat(samples)


@pytest.mark.simulated
@pytest.mark.parametrize("route", ["native"], indirect=True)
@pytest.mark.parametrize(("seed", "ending"), list(enumerate(endings.STATUSES)))
@pytest.mark.parametrize(("offset", "activity"), list(enumerate(endings.ACTIVITIES)))
def test_endings(seed, ending, offset, activity, route, child):
    endings.check(child, ending, activity, seed + offset)
