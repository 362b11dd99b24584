"""torch.futures.Future."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from aiotensor import _torch
from aiotensor._markers import Marker
from aiotensor.backends._base import Backend


class FuturesBackend(Backend):
    """A finished future may only mean that kernels are queued, so its value is fenced in turn."""

    def __init__(self, place_value: Callable[[object, torch.Stream | None], Marker]) -> None:
        self._place_value = place_value

    def claims(self, leaf: Any) -> bool:
        return isinstance(leaf, _torch.Future)

    def place(self, leaves: Sequence[Any], stream: torch.Stream | None) -> list[Marker]:
        markers = [Marker() for _ in leaves]
        for future, marker in zip(leaves, markers, strict=True):
            future.add_done_callback(partial(self._finished, marker, stream))
        return markers

    def _finished(self, marker: Marker, stream: torch.Stream | None, future: Any) -> None:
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
            marker.finish(error)
        else:
            marker.follow(parts)
