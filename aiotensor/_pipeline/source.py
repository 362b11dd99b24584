"""The first stage."""

import contextlib
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any

from aiotensor import _torch
from aiotensor._errors import is_async
from aiotensor._loops import wait
from aiotensor._markers import Marker
from aiotensor._pipeline.port import Port
from aiotensor._pipeline.stages import Post


class Source:
    """Shared by every pipeline that is built on it, so that any of them can use it up."""

    def __init__(self, source: Any) -> None:
        self._is_function = callable(source) and not _is_iterable(source)
        self._source = source if self._is_function else _checked(source)
        self._unused = [True]

    def length(self) -> int | None:
        with contextlib.suppress(Exception):  # a dataset may not know
            return None if self._is_function else len(self._source)
        return None

    def start(self, post: Post) -> None:
        source = self._source
        if isinstance(source, (Iterator, AsyncIterator)):
            _refuse_finished(source)
            try:
                self._unused.pop()
            except IndexError:
                raise _used_up(source) from None
        if not self._is_function:
            _spawn_reader(post, source)
        elif is_async(source) or inspect.isasyncgenfunction(source):
            post.spawn(partial(_open_on_loop, post, source), threaded=False, closes=False)
        else:
            _Opener(post, source)


def _spawn_reader(post: Post, source: Any) -> None:
    if isinstance(source, AsyncIterable):
        post.spawn(lambda port: post.drain_async(port, source), threaded=False)
    else:
        post.spawn(partial(_read, post, source), threaded=True)


async def _open_on_loop(post: Post, make: Callable[[], Any], port: Port) -> None:
    with post.crew.interruptible():
        source = make()
        if inspect.isawaitable(source) and not _is_iterable(source):
            if post.crew.stopping:
                getattr(source, "close", tuple)()
                return
            source = await source
    _refuse_finished(_checked(source))
    post.ports.remove(port)
    _spawn_reader(post, source)


class _Opener:
    """A plain function may block, so a thread calls it. A task stands by for an async result."""

    def __init__(self, post: Post, make: Callable[[], Any]) -> None:
        self._post, self._make = post, make
        self._made = Marker()
        self._for_loop: list[object] = []
        post.spawn(self._call, threaded=True, closes=False)
        post.spawn(self._stand_by, threaded=False, closes=False)

    async def _call(self, port: Port) -> None:
        try:
            source = self._make()
            if isinstance(source, AsyncIterable) or inspect.isawaitable(source):
                self._for_loop.append(source)
                self._post.ports.remove(port)
                return
        finally:
            self._made.finish()
        await _read(self._post, _checked(source), port)  # here, as a sqlite cursor demands
        port.outbox.close(port.items)

    async def _stand_by(self, port: Port) -> None:
        self._post.ports.remove(port)
        await wait(self._made, None, on_threads=True)
        if self._for_loop:
            self._post.ports.append(port)
            await _open_on_loop(self._post, self._for_loop.pop, port)


async def _read(post: Post, source: Any, port: Port) -> None:
    if isinstance(source, Iterable):
        items = iter(source)
    else:  # a dataset need not raise IndexError at its end
        items = (source[index] for index in range(len(source)))
    _refuse_finished(items)
    try:
        post.drain(port, items)
    finally:
        _torch.stop_loader(items)


def _is_iterable(source: object) -> bool:
    is_dataset = hasattr(source, "__getitem__")
    return not isinstance(source, type) and (
        isinstance(source, (Iterable, AsyncIterable)) or (is_dataset and isinstance(source, Sized))
    )


def _checked(source: Any) -> Any:
    if isinstance(source, (str, bytes)) or not _is_iterable(source):
        raise TypeError(
            "a pipeline's source must be an iterable of items, an async iterable, or a function "
            f"that makes one, not {type(source).__name__}"
        )
    return source


def _refuse_finished(items: object) -> None:
    if getattr(items, "gi_frame", True) is None or getattr(items, "ag_frame", True) is None:
        raise _used_up(items)


def _used_up(items: object) -> RuntimeError:
    return RuntimeError(
        f"the pipeline's source, a {type(items).__name__}, is used up: pass a list, or a function "
        "that makes a new one each time"
    )
