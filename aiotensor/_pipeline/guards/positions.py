"""Lets one run at a time read a source that keeps its position on itself.

A run that is left open, as after `next(items)`, goes on reading ahead, and would take the next
run's items. So a new run *takes over*: it waits for the older one's present read, and that one
raises if it has to read again.
"""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self, TypeVar

from torch.utils.data import DataLoader, Dataset

from aiotensor._base.process import after_fork
from aiotensor._completion.completion import Completion
from aiotensor._pipeline.describing.source_kinds import parts_of, rewinds, saves_its_position

T = TypeVar("T")

_open: list["Reading"] = []  # the oldest first
after_fork(_open.clear)


def position_keepers(source: object) -> list[object]:
    """The parts of a source that cannot be at two positions at once."""
    parts = list(parts_of(source))
    if isinstance(source, DataLoader) and source.num_workers:  # each of which has its own dataset
        parts = [part for part in parts if not isinstance(part, Dataset)]
    return list(filter(_keeps_its_position, parts))


def _keeps_its_position(part: object) -> bool:
    if isinstance(part, DataLoader):
        return part.persistent_workers  # it has one iterator, which it rewinds
    is_iterator = isinstance(part, (Iterator, AsyncIterator))
    return saves_its_position(part) or (is_iterator and rewinds(part))


def read_twice(keeper: object) -> RuntimeError:
    return RuntimeError(
        f"the source's {type(keeper).__name__} keeps its position on itself, so it cannot be read "
        "twice at once: make one for each reader, or pass a function that makes a new one"
    )


class Reading:
    """One run's turn at the `keepers`.

    A reader says that it is busy and then looks whether it is overtaken. A new one overtakes it and
    then looks whether it is busy. So one of the two sees the other.
    """

    def __init__(self, keepers: list[object]) -> None:
        self._keepers = {id(keeper): keeper for keeper in keepers}
        self._items: Any = None
        self._has_begun = False
        self._is_busy = False
        self._lost: object = None  # the keeper that a later run has taken over
        self._has_let_go = Completion()

    def __enter__(self) -> Self:
        _open.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        with contextlib.suppress(ValueError):  # the process has forked
            _open.remove(self)

    def take_over(self) -> list[Completion]:
        """Returns what to wait for before touching the source."""
        older = itertools.takewhile(lambda other: other is not self, _open.copy())
        rivals = {
            other: keeper
            for other in older
            for key, keeper in self._keepers.items()
            if key in other._keepers
        }
        for other, keeper in rivals.items():
            if not other._has_begun:  # it may have loaded a state, which it has yet to use up
                raise read_twice(keeper)
        for other, keeper in rivals.items():
            other._lost = keeper
        return [other._has_let_go for other in rivals if other._is_busy]

    def over(self, items: T) -> T | Self:
        """Returns the sync or async iterator to read in the place of `items`."""
        self._items = items
        return self if self._keepers else items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            self._begin_read()
            return next(self._items)
        finally:
            self._end_read()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            self._begin_read()
            return await anext(self._items)
        finally:
            self._end_read()

    def _begin_read(self) -> None:
        self._is_busy = True
        if self._lost is not None:
            raise read_twice(self._lost)
        self._has_begun = True

    def _end_read(self) -> None:
        self._is_busy = False
        if self._lost is not None:
            self._has_let_go.finish()
