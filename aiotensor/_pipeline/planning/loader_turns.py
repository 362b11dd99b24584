"""A `StatefulDataLoader` may have many iterators, but its state is that of the latest."""

import threading
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from aiotensor._base.process import per_process


class Turns:
    """Hold the lock to open the source, or to ask for its state."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.opened = 0  # how many times


_known: Any = per_process(WeakIdKeyDictionary)


def turns_at(loader: object) -> Turns:
    turns: Turns = _known().setdefault(loader, Turns())
    return turns
