"""A pytest plugin with one fixture, `no_blocking`.

Turn it on with `pytest_plugins = ["aiotensor.pytest_plugin"]` in conftest.py.
"""

from collections.abc import Iterator

import pytest

from aiotensor.trace import detect_blocking


@pytest.fixture
def no_blocking() -> Iterator[None]:
    """During the test, a call that makes an event loop wait for CUDA raises `RuntimeError`."""
    with detect_blocking(action="raise"):
        yield
