"""The life cycle that everything with an `async with` block shares.

- A block is open from its entry until its exit begins. Only a batcher's can be entered again.
- A normal exit first drains it: the work that it has accepted is finished.
- Every exit then aborts whatever is left, and waits for the code that is running.
- Any task may make the exit, as the one that closes an async generator does.
- In a forked child the block has no threads, so every use raises, and the exit does nothing.
"""

import inspect
from types import TracebackType
from typing import ClassVar, Literal, NoReturn

from aiotensor._base.errors import ClosedError
from aiotensor._base.process import inherited, this_process
from aiotensor._completion.loops import running_on


class AsyncOnly:
    """Turns a plain `with` into an error that says what to write."""

    _KIND: ClassVar[str]  # what messages call it

    def __enter__(self) -> NoReturn:
        raise TypeError(f"enter a {self._KIND} with `async with`, not `with`")

    def __exit__(self, *exc_info: object) -> None:
        pass


class Block:
    """A subclass calls `_open`, and supplies the three steps of the exit."""

    _KIND: ClassVar[str]  # what messages call it
    _USAGE: ClassVar[str]  # the line that enters one

    def __init__(self) -> None:
        self._state: Literal["not entered", "open", "closed"] = "not entered"
        self._process: object = None  # the one that entered it

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._close(exc_type, traceback)

    def _stop_accepting(self) -> None:
        """The first step of every exit. It must not wait."""

    async def _drain(self) -> None:
        """Waits for the accepted work. Only a normal exit calls it."""

    async def _abort(self, *, failing: bool, may_wait: bool) -> None:
        """Drops the work that is left, and if it `may_wait`, waits for the code that is running."""
        raise NotImplementedError

    def _open(self) -> None:
        if self._state == "closed":
            raise ClosedError(f"this {self._KIND} is closed: make a new one")
        if self._state == "open":
            self._require_open()
            raise RuntimeError(f"this {self._KIND} is in use already: enter it once, and share it")
        self._state = "open"
        self._process = this_process()

    def _require_open(self) -> None:
        if self._state == "not entered":
            raise RuntimeError(f"enter the {self._KIND} first: `{self._USAGE}`")
        if self._process is not this_process():
            raise inherited(self._KIND)
        if self._state == "closed":
            raise self._closed_error()

    def _closed_error(self) -> ClosedError:
        return ClosedError(f"this {self._KIND} is closed: use it inside its `async with` block")

    async def _close(
        self, exc_type: type[BaseException] | None, traceback: TracebackType | None
    ) -> None:
        if self._state != "open" or self._process is not this_process():
            return
        self._state = "closed"
        self._stop_accepting()
        may_wait = exc_type is not GeneratorExit or _closes_a_generator(traceback)
        del traceback
        try:
            if exc_type is None:
                await self._drain()
        except BaseException as error:  # the exit itself was cancelled, or closed
            await self._abort(failing=True, may_wait=not isinstance(error, GeneratorExit))
            raise
        await self._abort(failing=exc_type is not None, may_wait=may_wait)


def _closes_a_generator(traceback: TracebackType | None) -> bool:
    """For a `GeneratorExit`. An async generator may await while it closes, and a coroutine may not.

    The end of the traceback is the frame into which the exception was thrown.
    """
    if traceback is None or running_on() is None:
        return False
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    return bool(traceback.tb_frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR)
