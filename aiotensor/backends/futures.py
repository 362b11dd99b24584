"""Waits for a `torch.futures.Future`, and then for the device work in its value.

A finished future may only mean that its kernels are queued, so its value needs a fence too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from aiotensor._base import _torch
from aiotensor._completion.completion import Completion
from aiotensor.backends._base import Backend


class FuturesBackend(Backend):
    """`place_value(value, stream)` fences a future's value, through the back ends that it needs."""

    def __init__(self, place_value: Callable[[object, torch.Stream | None], Completion]) -> None:
        self._place_value = place_value

    def claims(self, leaf: object) -> bool:
        return isinstance(leaf, _torch.Future)

    def place(
        self, leaves: Sequence[torch.futures.Future[Any]], stream: torch.Stream | None
    ) -> list[Completion]:
        completions = [Completion() for _ in leaves]
        for future, completion in zip(leaves, completions, strict=True):
            future.add_done_callback(partial(self._fence_value, completion, stream))
        return completions

    def _fence_value(
        self, completion: Completion, stream: torch.Stream | None, future: torch.futures.Future[Any]
    ) -> None:
        """Runs on the thread that completes the future, or inline if it was complete.

        If the future knows its devices, torch has made the current streams wait for its work. So
        those are fenced even when the user names another stream.
        """
        try:
            value = future.value()
            parts = [self._place_value(value, None)]
            if stream is not None:
                parts.append(self._place_value(value, stream))
        except BaseException as error:
            completion.finish(error)
        else:
            completion.follow(parts)
