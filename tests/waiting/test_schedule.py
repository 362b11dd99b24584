"""The schedule of naps, with no clock and no device."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiotensor._base._core import LONGEST_NAP, poller_nap, waiter_nap

QUERY = 1e-6  # seconds for one query
durations = st.floats(0, 10)


def follow(nap, actual, expected):
    """Gives how late the end of the work is seen, the time spent spinning, and the naps taken."""
    waited = spun = naps = 0
    while waited < actual:
        pause = nap(waited, expected)
        spun += QUERY * (pause == 0)
        naps += pause > 0
        waited += pause or QUERY
    return waited - actual, spun, naps


@pytest.mark.parametrize("length", [20e-6, 100e-6, 1e-3, 5e-3, 0.1, 5])
def test_a_right_guess_is_seen_at_once_after_a_few_naps(length):
    late, spun, naps = follow(waiter_nap, length, expected=length)
    assert late <= QUERY
    assert spun <= 100e-6 + length / 50
    assert naps <= 16


@given(durations, durations)
def test_a_wrong_guess_costs_a_bounded_delay_and_a_bounded_spin(actual, expected):
    late, spun, _ = follow(waiter_nap, actual, expected)
    assert late <= max(actual, 200e-6)
    assert spun <= 1.05e-3


@given(st.floats(1e-3, 10))
def test_work_that_is_overdue_is_seen_within_a_sixteenth_of_its_time(actual):
    late, _, _ = follow(waiter_nap, actual, expected=0)
    assert late <= actual / 16


def test_a_short_wait_after_long_ones_is_not_slept_through():
    late, _, _ = follow(waiter_nap, actual=1e-3, expected=0.1)
    assert late <= 1e-3


@given(durations, durations)
def test_the_poller_never_spins_and_never_sleeps_for_long(waited, expected):
    assert 20e-6 <= poller_nap(waited, expected) <= LONGEST_NAP == 1e-3


def test_the_poller_wakes_about_once_a_millisecond_during_a_long_wait():
    _, _, naps = follow(poller_nap, actual=5, expected=0)
    assert 5000 <= naps <= 5100
