"""The library's exceptions, and the checks on arguments that several entry points share."""

import contextlib
import functools
import inspect
import operator
from typing import NoReturn, SupportsIndex


class DeviceError(RuntimeError):
    """The device faulted. On CUDA that is permanent: the process has to be restarted."""

    __module__ = "aiotensor"


class ClosedError(RuntimeError):
    """The object was closed, or was inherited through a fork, or the interpreter is exiting."""

    __module__ = "aiotensor"


class OverloadedError(RuntimeError):
    """A batcher's queue is full. The request was not accepted, and may be tried again."""

    __module__ = "aiotensor"


class AsyncOnly:
    """Turns a plain `with` into an error that says what to write."""

    __slots__ = ()

    def __enter__(self) -> NoReturn:
        raise TypeError(f"enter a {type(self).__name__} with `async with`, not `with`")

    def __exit__(self, *exc_info: object) -> None:
        pass


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(Exception):  # a frozen dataclass takes none
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def require_function(fn: object, name: str) -> None:
    if not callable(fn):
        hint = "" if isinstance(fn, str) else ": pass `f`, without calling it"
        raise TypeError(f"{name} must be a function, not {type(fn).__name__}{hint}")


def is_async(fn: object) -> bool:
    """Whether calling `fn` is known to give a coroutine."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def require_plain_function(fn: object, name: str, instead: str) -> None:
    """Refuses what a thread cannot call. `instead` says what to do with an async function."""
    require_function(fn, name)
    if is_async(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{name} runs on a thread, so it cannot be an async function: {instead}")


def require_count(value: object, name: str, least: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
    count = operator.index(value)
    if least is not None and count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    return count


def require_seconds(value: object, name: str) -> float:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not value >= 0:
        raise ValueError(f"{name} must be 0 seconds or more, not {value}")
    return min(value, 1e9)  # 30 years: more would overflow a timer


def refuse_coroutine(result: object, name: str) -> None:
    """Catches the async function that `require_plain_function` could not see, as in a lambda."""
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(
            f"{name} returned a coroutine, which a thread cannot await: pass the async function "
            "itself, where one is taken"
        )


def name_of(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))
