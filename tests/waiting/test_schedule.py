"""The schedule of naps, with no clock and no device."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiotensor._base._core import waiter_nap

QUERY = 1e-6  # seconds for one query
durations = st.floats(0, 10)


def follow(actual, expected, spread=0):
    """Gives how late the end of the work is seen, the time spent spinning, and the naps taken."""
    waited = spun = naps = 0
    while waited < actual:
        pause = waiter_nap(waited, expected, expected + spread)
        spun += QUERY * (pause == 0)
        naps += pause > 0
        waited += pause or QUERY
    return waited - actual, spun, naps


@pytest.mark.parametrize("length", [20e-6, 100e-6, 1e-3, 5e-3, 0.1, 5])
def test_a_right_guess_is_seen_at_once_after_a_few_naps(length):
    late, spun, naps = follow(length, expected=length)
    assert late <= QUERY
    assert spun <= 100e-6 + length / 50
    assert naps <= 16


@given(durations, durations)
def test_a_wrong_guess_costs_a_bounded_delay_and_a_bounded_spin(actual, expected):
    late, spun, _ = follow(actual, expected)
    assert late <= max(actual, 200e-6)
    assert spun <= 1.05e-3


@given(st.floats(0.7e-3, 1.3e-3))
def test_uneven_work_is_seen_at_once_anywhere_in_its_range(actual):
    late, _, _ = follow(actual, expected=0.7e-3, spread=0.6e-3)
    assert late <= QUERY


@given(st.floats(0, 5e-3), st.floats(0, 5e-3))
def test_a_range_adds_no_more_spinning_than_the_waiter_has_slept(expected, spread):
    _, spun, _ = follow(0.02, expected, spread)
    _, spun_without, _ = follow(0.02, expected)
    assert spun - spun_without <= min(expected, 1e-3) + 2 * QUERY


@given(st.floats(1e-3, 10))
def test_work_that_is_overdue_is_seen_within_a_sixteenth_of_its_time(actual):
    late, _, _ = follow(actual, expected=0)
    assert late <= actual / 16


def test_a_short_wait_after_long_ones_is_not_slept_through():
    late, _, _ = follow(actual=1e-3, expected=0.1)
    assert late <= 1e-3
