"""Turn it on with `pytest_plugins = ["aiotensor.pytest_plugin"]` in conftest.py."""

from collections.abc import Iterator

import pytest

from aiotensor.trace import detect_blocking


@pytest.fixture
def no_blocking() -> Iterator[None]:
    """Makes a call that blocks an event loop on the device raise."""
    with detect_blocking(action="raise"):
        yield
