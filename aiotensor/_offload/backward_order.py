"""Predicts the order in which backward will ask for the saved tensors, so they can be prefetched.

An *op* is one autograd operation of the forward pass. Backward takes the ops in reverse, and the
tensors of each op in the order in which they were saved. A wrong prediction costs only time.
"""

import threading
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

from aiotensor._base import _torch

T = TypeVar("T")

OpId = tuple[int, int]  # a thread's id, and autograd's sequence number on that thread


def current_op() -> OpId:
    """Identifies the op that is saving tensors on this thread."""
    return threading.get_ident(), _torch.autograd_sequence_number()


class Position(Generic[T]):
    """A node of a linked list. It refers to its item weakly, so autograd alone keeps that alive."""

    def __init__(self, item: T, following: "Position[T] | None") -> None:
        self.item = weakref.ref(item)
        self.following = following

    def later_items(self) -> Iterator[T]:
        """Yields the items after this one, and unlinks those that have been freed."""
        position = self
        while (following := position.following) is not None:
            item = following.item()
            if item is None:
                position.following = following.following
            else:
                position = following
                yield item


class BackwardOrder(Generic[T]):
    """The saved items, with the first that backward needs at the head. The caller locks it."""

    def __init__(self) -> None:
        self._head: Position[T] | None = None
        self._last_added: Position[T] | None = None
        self._last_op: OpId | None = None

    def add(self, item: T) -> Position[T]:
        """Inserts an item that the current op is saving."""
        op = current_op()
        if self._last_added is not None and op == self._last_op:
            position = Position(item, self._last_added.following)
            self._last_added.following = position
        else:
            # Without this, a block around many steps would keep a node for every tensor of each.
            while self._head is not None and self._head.item() is None:
                self._head = self._head.following
            position = Position(item, self._head)
            self._head = position
        self._last_added = position
        self._last_op = op
        return position
