"""What every registration returns."""

from collections.abc import Callable
from typing import Self


class Handle:
    """Cancels a registration, by `cancel()` or on leaving a `with` block. Dropping it does not."""

    __module__ = "aiotensor"
    __slots__ = ("_cancel",)

    def __init__(self, cancel: Callable[[], bool]) -> None:
        self._cancel = cancel

    def cancel(self) -> bool:
        """Returns whether this call stopped anything. Any thread may call it."""
        return self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()
