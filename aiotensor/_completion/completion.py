"""`Completion`, the one-shot outcome that a back end returns for the work that it was asked about.

A completion wraps a native latch, which holds the status and wakes the waiters without the GIL. The
Python side adds the exception, and the tensors that must stay alive until the device is done.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Protocol

import torch

from aiotensor._base._core import DONE, INHERITED, PENDING, Latch, finalizer_unless_done, leak
from aiotensor._base._torch import leak_storage
from aiotensor._base.errors import DeviceError
from aiotensor._base.process import after_fork, inherited
from aiotensor._base.shutdown import WaitsFor
from aiotensor._completion.dispatch import block, dispatcher, new_token

FAILED = 1  # the status of a latch whose error is kept on the Python side


class Completion:
    """Finishes once, with or without an error. Any thread may finish it, or wait on its latch.

    `source` is the stream or device whose work it stands for. The callbacks of completions with
    equal sources run in order.
    """

    __slots__ = ("_error", "latch", "parts", "source")

    def __init__(self, source: Hashable = None, latch: Latch | None = None) -> None:
        self.latch = latch or Latch()
        self.source = source
        self.parts: Sequence[Completion] = ()
        self._error: BaseException | None = None

    def finish(self, error: BaseException | None = None) -> None:
        self._error = error  # first, so that whoever the latch wakes finds it
        self.latch.finish(DONE if error is None else FAILED)

    def follow(self, parts: Sequence["Completion"]) -> None:
        """Instead of `finish`: finishes when all of `parts` have, or when one of them fails."""
        self.parts = parts
        self.latch.follow([part.latch for part in parts])

    def poll(self) -> None:
        """Asks the device now, in case its poller is still napping."""
        for part in self.parts:
            part.poll()

    def waits_for(self) -> WaitsFor:
        """What has to act before this finishes, which decides how long the exit waits for it."""
        if self.latch.status != PENDING:
            return WaitsFor.THREAD
        if self.parts:
            causes = {part.waits_for() for part in self.parts} - {WaitsFor.THREAD}
            return max(causes, default=WaitsFor.THREAD)
        return WaitsFor.ANYONE if self.source is None else WaitsFor.DEVICE

    def error(self) -> BaseException | None:
        """The exception that a waiter should raise. It is None while the work is pending."""
        status = self.latch.status
        if status in (DONE, PENDING):
            return None
        if status == INHERITED:
            return inherited("wait")
        return self._failure(status)

    def _failure(self, status: int) -> BaseException | None:
        for part in self.parts:
            if (error := part.error()) is not None:
                return error
        return self._error


READY = Completion()
READY.finish()


class ThreadCompletion(Completion):
    """Stands for a job that a thread of ours is sure to run."""

    __slots__ = ()

    def waits_for(self) -> WaitsFor:
        return super().waits_for() if self.parts else WaitsFor.THREAD


class OtherWriter(Completion):
    """Stands for the fence of a stream that a wait covers only because it allocated a tensor.

    It does not count as a source, so the wait's callback keeps its place on the current stream.
    """

    __slots__ = ()

    def __init__(self, fence: Completion, source: Hashable = None) -> None:
        super().__init__(source, fence.latch)
        self.parts = (fence,)


class HasCompletion:
    """The base of `Fence`, by which the layers below it can tell one in a nest."""

    __slots__ = ()

    def _own_completion(self) -> Completion:
        raise NotImplementedError


class _Joined(Completion):
    __slots__ = ()


def join(completions: Sequence[Completion]) -> Completion:
    """One completion that finishes when all of these have, or when one of them fails.

    So after a failure the others may still be pending. To outlast them all, wait for each in turn.
    """
    if len(completions) > 1:
        completions = [completion for completion in completions if completion is not READY]
    if not completions:
        return READY
    if len(completions) == 1:
        return completions[0]

    # The parts are kept flat, so that a long chain of fences cannot overflow the stack.
    parts: list[Completion] = []
    for completion in completions:
        parts += completion.parts if isinstance(completion, _Joined) else [completion]

    sources = frozenset(part.source for part in parts) - {None}
    joined = _Joined(sources if len(sources) > 1 else next(iter(sources), None))
    joined.follow([part for part in dict.fromkeys(parts) if part.latch.status != DONE])
    return joined


def block_on(completion: Completion) -> None:
    """Blocks this thread until `completion` finishes, and raises its error."""
    block([completion.latch])
    if (error := completion.error()) is not None:
        raise error


class DeviceStream(Hashable, Protocol):
    def poll(self) -> None: ...
    def describe(self, status: int) -> str: ...


class DeviceCompletion(Completion):
    """A point in a device's stream. It keeps `held` alive until the device has passed it."""

    __slots__ = ("_held",)
    source: DeviceStream

    def __init__(self, latch: Latch, source: DeviceStream, held: Iterable[object]) -> None:
        self.latch = latch
        self.source = source
        self.parts = ()
        self._held = held

    def poll(self) -> None:
        self.source.poll()

    def _failure(self, status: int) -> BaseException:
        _release(self.latch, self._held)
        return DeviceError(self.source.describe(status))

    # `finalizing` is an argument because the module's globals may be gone at exit.
    def _abandon(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if finalizing():
            return
        release = partial(_release, self.latch, self._held)
        if self.latch.status != PENDING:
            release()
            return
        try:
            dispatcher().add(self.latch, new_token(), release)
        except RuntimeError:  # no thread can be started
            leak(release)

    # A finalizer is the only thing that sees every way of abandoning a wait: a coroutine that is
    # cancelled before its first step runs no `finally`, and nor does one whose loop was closed.
    __del__ = finalizer_unless_done(_abandon)


# torch records an event when it frees memory that it tracks across streams. If the device has
# faulted, or this is a forked child, that fails and aborts the process. These are such storages.
_tracked: set[weakref.ref[torch.UntypedStorage]] = set()


def leak_after_fault(tensor: torch.Tensor) -> None:
    """Says that we made torch track this memory, so it must never be freed after a fault."""
    _tracked.add(weakref.ref(tensor.untyped_storage(), _tracked.discard))


def _release(latch: Latch, held: Iterable[object]) -> None:
    """Lets `held` be freed when this returns, unless the work has failed."""
    if latch.status != DONE:
        leak(list(held))
        _leak_tracked()


def _leak_tracked() -> None:
    for reference in _tracked.copy():
        leak_storage(reference)
    _tracked.clear()


after_fork(_leak_tracked)
