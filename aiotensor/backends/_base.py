"""`Backend`, the interface between the library and one kind of asynchronous work.

A *leaf* is one thing to wait for, such as a tensor or a future, that was found in the user's nest
of containers. The interface is private, and may change.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from aiotensor._completion.completion import Completion


class Backend(ABC):
    """Turns leaves of one kind into completions. The layers above wake whoever waits for those."""

    @abstractmethod
    def claims(self, leaf: object) -> bool:
        """Whether this back end can tell when `leaf` is ready."""

    @abstractmethod
    def place(self, leaves: Sequence[Any], stream: torch.Stream | None) -> list[Completion]:
        """Returns completions that cover the work queued so far for `leaves`, which it has claimed.

        It runs on the caller's thread, so it must not wait. Every completion must finish, from any
        thread, and a failure of the work belongs in the completion and is not raised here.
        """

    def fetch(self, leaves: Sequence[Any], values: dict[int, Any]) -> Completion | None:
        """Starts to copy `leaves` to the host, for `to_host`.

        When the returned completion finishes, `values[id(leaf)]` is the copy of each leaf. The
        default, None, leaves the copying to `_transfers`, which handles tensors on streams.
        """
        return None
