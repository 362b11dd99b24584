"""A short `make soak`."""

import pytest

from tests.soak import churn, endings


@pytest.mark.parametrize("route", ["native", "portable"], indirect=True)
def test_churn(route, child):
    report = child(churn.churn, 6000, 0, 4).stdout
    assert "6,000 operations" in report
    assert "every kind ran" in report


@pytest.mark.parametrize("resource", churn.SLACK)
def test_the_churn_notices_growth(resource):
    samples = [dict.fromkeys(churn.SLACK, 1) for _ in range(4)]
    churn.check_flat(samples)
    samples[-1][resource] += churn.SLACK[resource] + 1
    with pytest.raises(AssertionError, match=resource):
        churn.check_flat(samples)


def some_endings():
    """Each of the first four activities ends in every way, and each of the others in one."""
    for offset, activity in enumerate(endings.ACTIVITIES):
        for seed, ending in enumerate(endings.STATUSES):
            if offset < 4 or seed + offset == 7:
                yield ending, activity, seed + offset


@pytest.mark.simulated
@pytest.mark.parametrize("route", ["native"], indirect=True)
@pytest.mark.parametrize(("ending", "activity", "seed"), list(some_endings()))
def test_endings(ending, activity, seed, route, child):
    endings.check(child, ending, activity, seed)
