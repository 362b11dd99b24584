"""Sends the tensors of a chunk's results as columns, when a `batch` is about to stack them.

The worker copies each row's tensors straight into one block for each column. The parent then has
one block to open for a column, and not one for each item. Its rows are views, which the user never
sees. The rest of a row is encoded as any result is.
"""

import ctypes
from typing import Any, NamedTuple

import torch

from aiotensor._pipeline.processes.arena import Block
from aiotensor._pipeline.processes.link import Link
from aiotensor._trees.nest import COMMON_CONTAINERS
from aiotensor._trees.tensors import is_whole


class Column(NamedTuple):
    place: Any  # in each row: an index or a key
    block: Block
    dtype: torch.dtype
    shape: tuple[int, ...]  # with the number of rows first


class Columns(NamedTuple):
    container: type | None  # of each row, or None for a lone tensor
    columns: list[Column]

    @property
    def nbytes(self) -> int:
        return sum(column.block[1] for column in self.columns)


NO_COLUMNS = Columns(None, [])


class ColumnWriter:
    """In the worker, for one chunk. It has a column for each plain tensor of the first row."""

    def __init__(self, link: Link, first: Any, count: int) -> None:
        self.written = Columns(type(first) if type(first) in COMMON_CONTAINERS else None, [])
        # Each column's place, the dtype, shape and bytes of a row, the column and its address.
        self._slots: list[tuple[Any, torch.dtype, torch.Size, int, torch.Tensor, int]] = []
        self._kind = type(first)
        values = _values_of(first)
        for place, value in values.items() if type(values) is dict else enumerate(values):
            if type(place) not in (int, str) or not (is_whole(value) and value.is_cpu):
                continue
            if value.nbytes and (block := link.outgoing.allocate(count * value.nbytes)):
                column = Column(place, block, value.dtype, (count, *value.shape))
                self.written.columns.append(column)
                whole = _as_tensor(link.outgoing.view(block), column)
                self._slots.append(
                    (place, value.dtype, value.shape, value.nbytes, whole, whole.data_ptr())
                )

    def take_tensors(self, row: Any, number: int) -> Any:
        """Returns the rest of the chunk's row `number`, or None if that is unlike the first."""
        if not self._slots or type(row) is not self._kind:
            return None
        rest = _values_of(row)
        for place, dtype, shape, nbytes, whole, address in self._slots:
            try:
                value = rest[place]
            except LookupError:
                return None
            if not (is_whole(value) and value.is_cpu):
                return None
            if value.dtype is not dtype or value.shape != shape:
                return None
            if value.is_contiguous() and not (value.is_conj() or value.is_neg()):
                # After the user's function the caches are cold, and `copy_` takes much longer.
                ctypes.memmove(address + number * nbytes, value.data_ptr(), nbytes)
            else:
                whole[number].copy_(value)
            rest[place] = None
        return rest


class ColumnReader:
    """In the parent, for one chunk."""

    def __init__(self, link: Link, written: Columns) -> None:
        self._container = written.container
        self._rows = [
            (column.place, _as_tensor(link.incoming.lease(column.block), column).unbind())
            for column in written.columns
        ]

    def with_tensors(self, rest: Any, number: int) -> Any:
        """Undoes `take_tensors`."""
        for place, rows in self._rows:
            rest[place] = rows[number]
        if self._container is None:
            return rest[0]
        return tuple(rest) if self._container is tuple else rest


def _values_of(row: Any) -> Any:
    """A new dict or list."""
    if type(row) is dict:
        return row.copy()
    return list(row) if type(row) in COMMON_CONTAINERS else [row]


def _as_tensor(memory: memoryview, column: Column) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=column.dtype).view(column.shape)
