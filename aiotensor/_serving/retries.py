"""What a batcher needs in order to try a failed batch again, in halves.

The function may have changed its items before it raised. So it gets copies of their lists and
dicts, and whatever else is in an item is *marked* before the call, and compared after a failure.

Nothing shows a change to an iterator, or to an inference tensor on a device, so those count as
changed. Reading a PIL image that is not yet loaded does change it. With one of torch's own collate
functions, the user's code never sees the items, so nothing is marked.
"""

import contextlib
import io
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch

from aiotensor._base import _torch
from aiotensor._base._core import without_atoms
from aiotensor._base.errors import BatchError
from aiotensor._serving.failures import batch_error
from aiotensor._transfers.changes import sample_of
from aiotensor._trees.nest import ATOMS, attributes, is_numpy
from aiotensor._trees.plans import plan_of
from aiotensor._trees.tensors import can_stage

T = TypeVar("T")

_TENSOR = frozenset({torch.Tensor})
_DEEPEST = 2  # objects within objects: an item may refer to a whole application
_SAMPLE_SIZE = 1024  # of an array's elements


def halves(batch: list[T]) -> list[list[T]]:
    middle = (len(batch) + 1) // 2
    return [part for part in (batch[:middle], batch[middle:]) if part]


def not_retried(cause: BaseException) -> BatchError:
    detail = ", and its item cannot be tried again: the function may have changed it in place"
    return batch_error(cause, detail)


class Originals:
    """Some items, as they were before a call."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items
        self._seen: list[object] = []  # kept alive, so that the ids among the marks are not reused
        self._first_attributes: dict[int, dict[str, Any]] = {}  # by the object's id
        self._marks = self._mark_all()

    def are_intact(self) -> list[bool]:
        """For each item, whether it is known to be as it was."""
        return [old == new for old, new in zip(self._marks, self._mark_all(), strict=True)]

    def _mark_all(self) -> list[object]:
        if _TENSOR.issuperset(map(type, self._items)):
            with contextlib.suppress(RuntimeError):  # for an inference tensor
                return list(map(_torch.version, self._items))
        return [None if type(item) in ATOMS else self._mark_item(item) for item in self._items]

    def _mark_item(self, item: object) -> object:
        try:
            return self._mark(item, _DEEPEST, set())
        except Exception:  # from the code of a container or a file
            return _unknown()

    def _mark(self, x: Any, depth: int, visited: set[int]) -> object:
        """Returns what will compare equal to its later mark if `x` has not changed."""
        if type(x) in ATOMS:
            return x
        if isinstance(x, torch.Tensor):
            self._seen.append(x)
            return id(x), _mark_of_tensor(x)
        if id(x) in visited:
            return id(x)
        visited.add(id(x))
        self._seen.append(x)
        if isinstance(x, (list, tuple, dict, set, deque)):
            members = [*dict.keys(x), *dict.values(x)] if isinstance(x, dict) else list(x)
            if without_atoms(members):
                members = [self._mark(member, depth, visited) for member in members]
            return id(x), members
        inside = self._attributes(x) if depth and not plan_of(type(x)).is_opaque else {}
        marks = {name: self._mark(value, depth - 1, visited) for name, value in inside.items()}
        return id(x), _mark_of_contents(x), marks

    def _attributes(self, x: object) -> dict[str, Any]:
        """Shows as empty the caches that were so before the call, since reading `x` may fill them.

        A cache is a private attribute, such as a `Path` has for its text, or a cached property.
        """
        now = attributes(x)
        if (first := self._first_attributes.setdefault(id(x), now)) is now:
            return now
        cached = plan_of(type(x)).cached
        for name in [name for name in now if name in cached or str(name).startswith("_")]:
            if name not in first:
                del now[name]
            elif first[name] is None:
                now[name] = None
        return now


def _mark_of_tensor(tensor: torch.Tensor) -> object:
    if type(tensor) is torch.Tensor:
        try:  # which, unlike asking whether it is an inference tensor, keeps the GIL
            return _torch.version(tensor)
        except RuntimeError:
            pass
    if versions := _torch.versions([tensor]):
        return versions
    # torch counts no changes to an inference tensor, and we cannot read one on a device.
    return sample_of(tensor) if tensor.is_cpu and can_stage(tensor) else _unknown()


def _mark_of_contents(x: Any) -> object:
    if is_numpy(x):
        return x.shape, x.flat[:: x.size // _SAMPLE_SIZE | 1].tobytes()
    if isinstance(x, bytearray):
        return bytes(x)
    if isinstance(x, io.IOBase):
        return x.tell() if not x.closed and x.seekable() else _unknown()
    return _unknown() if isinstance(x, Iterator) else None


def _unknown() -> object:
    """Equal to no other mark."""
    return object()
