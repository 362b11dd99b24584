"""Lets one run at a time read a source that keeps its position on itself.

A run that is left open, as after `next(items)`, goes on reading ahead, and would take the next
run's items. So a new run *takes over*: it ends the older one's source with an error, and waits
until that has been closed.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from typing import Self

from torch.utils.data import DataLoader, Dataset

from aiotensor._base.process import after_fork
from aiotensor._completion.completion import Completion
from aiotensor._pipeline.describing.source_kinds import parts_of, rewinds, saves_its_position

_open: list["Reading"] = []
after_fork(_open.clear)

# A source may run a pipeline over its own dataset. That run is part of this one, and not its rival.
_enclosing: ContextVar[tuple["Reading", ...]] = ContextVar("readings", default=())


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


def read_twice(keeper: object, *, by_a_later_run: bool = False) -> RuntimeError:
    name = type(keeper).__name__
    cause = "a later run has taken over the source" if by_a_later_run else "a mix repeats a source"
    return RuntimeError(
        f"{cause}, whose {name} has one position and cannot be read twice at once: make a new "
        f"{name} for each reader, in a function that you pass as the source"
    )


class Reading:
    """One run's use of a source, from before it touches that until it has closed it.

    Each lists itself and then looks for rivals. So of any two, one sees the other.
    """

    def __init__(self, source: object, run: int, end: Callable[[Exception], None]) -> None:
        """A later `run` has a higher number. Any thread may call `end`, to make the reader stop."""
        self._keepers = {id(keeper): keeper for keeper in position_keepers(source)}
        self._run = run
        self._end = end
        self._has_left = Completion()

    def __enter__(self) -> Self:
        if self._keepers:
            _open.append(self)
            _enclosing.set((*_enclosing.get(), self))  # each reader has a context of its own
        return self

    def __exit__(self, *exc_info: object) -> None:
        with contextlib.suppress(ValueError):  # it was not listed, or the process has forked
            _open.remove(self)
        self._has_left.finish()

    def take_over(self) -> list[Completion]:
        """Returns what to wait for before touching the source."""
        others = [other for other in _open.copy() if other not in _enclosing.get()]
        rivals = {
            other: keeper
            for other in others
            for key, keeper in self._keepers.items()
            if key in other._keepers
        }
        for other, keeper in rivals.items():
            if other._run >= self._run:
                raise read_twice(keeper, by_a_later_run=other._run > self._run)
        for other, keeper in rivals.items():
            other._end(read_twice(keeper, by_a_later_run=True))
        return [other._has_left for other in rivals]
