"""`Handle`, which the registration of a callback, a hook or a counter returns."""

from collections.abc import Callable
from typing import Self


class Handle:
    """Cancels a registration, by `cancel()` or on leaving a `with` block. Dropping it does not.

    Example:
        with aiotensor.on_ready_callback(model(x), lambda y: print(y.shape)):
            ...  # the callback can start only until this block ends
    """

    __module__ = "aiotensor"
    __slots__ = ("_cancel",)

    def __init__(self, cancel: Callable[[], bool]) -> None:
        self._cancel = cancel

    def cancel(self) -> bool:
        """Ends the registration. Any thread may call it, any number of times.

        Returns:
            Whether this call stopped anything. It is False for a callback that has started.

        Example:
            handle = aiotensor.on_ready_callback(model(x), lambda y: print(y.shape))
            stopped = handle.cancel()
        """
        return self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()
