"""State that belongs to one process, and does not survive a fork."""

import os
from collections.abc import Callable
from typing import TypeVar

from aiotensor import _core
from aiotensor._errors import ClosedError

T = TypeVar("T")


def after_fork(in_child: Callable[[], None]) -> Callable[[], None]:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)
    return in_child


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """Makes a value on first use, and again in a forked child.

    It takes no lock, so finalizers may use it. Threads that race may each call `make`, and all get
    the same value.
    """
    made: list[T] = []

    def get() -> T:
        if not made:
            made.append(make())
        return made[0]

    def start_afresh() -> None:
        _core.leak(made.copy())  # freeing the parent's tensors would call into a dead CUDA
        made.clear()

    after_fork(start_afresh)
    return get


this_process = per_process(object)


def inherited(what: str) -> ClosedError:
    return ClosedError(f"this {what} belongs to the parent process: make a new one after the fork")
