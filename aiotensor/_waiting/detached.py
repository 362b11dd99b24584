"""Runs one of our coroutines with no loop and no waiter, for work that must finish by itself.

One thread takes the steps of all such coroutines. Where one would sleep, `wait` hands its latch to
`_Detached.step`, and the dispatcher queues the next step when that latch finishes.
"""

import types
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any

from aiotensor._base._core import Latch
from aiotensor._base.process import per_process
from aiotensor._base.shutdown import EXIT_GRACE, at_exit
from aiotensor._completion.completion import Completion, join
from aiotensor._completion.dispatch import block, dispatcher, new_token
from aiotensor._completion.loops import running_on
from aiotensor._completion.threads import SerialExecutor
from aiotensor._waiting.ready import this_thread

_thread = per_process(lambda: SerialExecutor("detached"))
_unfinished = per_process(set[Latch])


def run_detached(
    coroutine: Coroutine[Any, Any, Any], on_result: Callable[[Any], None], done: Completion
) -> None:
    """Passes the coroutine's result to `on_result`, and then finishes `done`, or else fails it."""
    # At exit no thread can start, so this one steps in, unless `wait` would find a loop on it.
    _thread().submit(_Detached(coroutine, on_result, done).step, borrow=running_on() is None)


class _Detached:
    def __init__(
        self,
        coroutine: Coroutine[Any, Any, Any],
        on_result: Callable[[Any], None],
        done: Completion,
    ) -> None:
        self._coroutine = coroutine
        self._on_result = on_result
        self._done = done
        _unfinished().add(done.latch)

    def step(self) -> None:
        previous = this_thread.blocking_waker
        this_thread.blocking_waker = _SuspendingWaker()
        try:
            latch = self._coroutine.send(None)
            dispatcher().add(latch, new_token(), partial(_thread().submit, self.step, borrow=True))
            return
        except StopIteration as stop:
            self._on_result(stop.value)
            self._done.finish()
        except BaseException as error:
            self._done.finish(error)
        finally:
            this_thread.blocking_waker = previous
        _unfinished().discard(self._done.latch)


class _SuspendingWaker:
    polls_inline = False

    async def checkpoint(self) -> None:
        pass

    async def add_waiter(self, latch: Latch, token: int, on_threads: bool) -> None:
        await _suspend(latch)

    def remove_waiter(self, latch: Latch, token: int) -> None:
        pass


@types.coroutine
def _suspend(latch: Latch) -> Generator[Latch, None, None]:
    yield latch


def _let_them_finish() -> None:
    unfinished = [Completion(latch=latch) for latch in _unfinished().copy()]
    block([join(unfinished).latch], EXIT_GRACE)


at_exit("downloads", _let_them_finish)
