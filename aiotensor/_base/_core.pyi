"""The native core. Any thread may call anything here; the headers in csrc/ have the details."""

from collections.abc import Callable, Sequence
from typing import Any, Final, Protocol, TypeAlias

DONE: Final[int]
PENDING: Final[int]
INHERITED: Final[int]
MOST_PER_TURN: Final[int]

class Mailbox:
    """Carries tokens to one reader, and wakes it. Finalizers may post too."""

    def __init__(self, watchable: bool) -> None: ...
    def fileno(self) -> int: ...
    def post(self, token: int = 0) -> bool:
        """True if there is no descriptor to signal, and this is the first token since `take`."""

    def take(self) -> list[int]:
        """The oldest tokens, up to `MOST_PER_TURN` of them."""

    def wait(self, timeout: float = ...) -> list[int]:
        """`take`, once there is a token or the time is up. It sleeps for an hour at most."""

class Latch:
    """A one-shot outcome: one of the constants above, or a positive error code."""

    @property
    def status(self) -> int: ...
    @property
    def seconds_since_finish(self) -> float: ...
    def finish(self, status: int) -> None: ...
    def follow(self, parts: Sequence[Latch]) -> None: ...
    def notify(self, mailbox: Mailbox, token: int) -> None: ...
    def forget(self, token: int) -> None: ...

class InlinePoller:
    """Lets one waiting thread or event loop query its own fences."""

    def __init__(self, watchable: bool) -> None: ...
    def fileno(self) -> int: ...
    def watch(self, latch: Latch, /) -> None: ...
    def poll(self) -> None: ...
    def wait(self, mailbox: Mailbox, timeout: float, /) -> None: ...

class ReorderBuffer:
    """A pipeline's items between two stages, by their number."""

    full: int
    low: int
    chunk: int
    heaviest: int
    def __init__(self, floor: int, /) -> None: ...
    def put(self, number: int, item: object, /) -> bool: ...
    def get(self, number: int, missing: object, /) -> Any: ...
    def take(self, number: int, limit: int, marked: object, /) -> list[Any]: ...
    def oldest(self) -> int: ...
    def arrival(self, number: int, /) -> Latch | None: ...
    def room(self) -> Latch | None: ...
    def resize(self, chunk: int, /) -> None: ...
    def make_room_for(self, count: int, for_reader: bool, /) -> None: ...
    def stop_writers(self) -> None: ...
    def clear(self) -> list[object]: ...
    def __len__(self) -> int: ...

class Capturing(Exception):
    """The stream is capturing a graph, so it takes no fence."""

class StreamWaiter:
    """The pending fences of one CUDA stream."""

    def place(self) -> Latch | None: ...
    def capturing(self) -> bool: ...
    def poll(self) -> None: ...
    def depth(self) -> int: ...
    def describe(self, status: int, /) -> str: ...

class Device:
    """A CUDA device's context, event pool and poller."""

    def __init__(self, ordinal: int, linger: float) -> None: ...
    def waiter(self, stream: int, max_events: int) -> StreamWaiter: ...
    def new_stream(self) -> int: ...

class _Bytes(Protocol):
    """One run of bytes, such as a dense tensor."""

    @property
    def nbytes(self) -> int: ...
    def data_ptr(self) -> int: ...

# Runs on the host, and the run on the device in which they are end to end.
_Pair: TypeAlias = tuple[Sequence[_Bytes], _Bytes]

class Copier:
    """Queues copies on one CUDA stream, between device memory and pinned memory."""

    def __init__(self, device: Device, stream: int, /) -> None: ...
    def pack(self, parts: Sequence[_Bytes], whole: _Bytes, /) -> None:
        """Puts the parts end to end in `whole`. `unpack` takes them from there."""

    def unpack(self, whole: _Bytes, parts: Sequence[_Bytes], /) -> None: ...
    def stage(self, upload: bool, pairs: Sequence[_Pair], slabs: Sequence[_Bytes], /) -> None:
        """Copies ordinary host memory through the pinned slabs, and blocks until it has arrived."""

    def has_faulted(self) -> bool: ...

def plain_size_of(
    tensor_type: type, strided: object, is_functional: Callable[[Any], bool], /
) -> Callable[[Sequence[Any], object], int]:
    """Makes a function that gives the bytes of some tensors together, or 0 unless all are *plain*.

    That is: of `tensor_type`, on the given device, contiguous, no more than their bytes, in no need
    of a gradient, and with a storage that is large enough.
    """

def pack(parts: Sequence[_Bytes], whole: _Bytes, /) -> None:
    """As `Copier.pack`, but at once, on the host."""

def unpack(whole: _Bytes, parts: Sequence[_Bytes], /) -> None: ...
def counters() -> dict[str, Callable[[], int]]: ...
def waiter_nap(waited: float, shortest: float, longest: float, /) -> float: ...
def open_driver() -> None: ...
def foreign_context() -> int: ...
def are_pageable(tensors: Sequence[Any], /) -> bool:
    """Whether the driver knows none of their addresses. Unlike `is_pinned`, it keeps the GIL."""

def buffer_id(address: int, /) -> int: ...
def takes_primary_events() -> bool: ...
def exchange_capture_mode(mode: int) -> int: ...
def is_plain_data(container: object, /) -> bool: ...
def without_atoms(container: dict[Any, Any] | list[Any] | tuple[Any, ...], /) -> list[Any]: ...
def permuted(seed: int, length: int, place: int, count: int, /) -> list[int]:
    """Up to `count` numbers of a seeded permutation of `range(length)`, from `place` on."""

def same_answers(
    questions: list[tuple[Callable[..., object], tuple[object, ...]]], /
) -> Callable[[], bool]:
    """Calls each function with its arguments. The result says whether all give the same again."""

def leak(x: object) -> None:
    """Keeps `x` from ever being freed, even at exit."""

def finalizer(finalize: Callable[[Any], None], /) -> Callable[[Any], None]:
    """Makes a `__del__`, or another callback that must not raise, that does not lose a Ctrl-C.

    If `finalize` is interrupted, it is called again, and the code that follows gets the exception.
    """

def finalizer_unless_done(finalize: Callable[[Any], None], /) -> Callable[[Any], None]:
    """Like `finalizer`, but runs no Python at all if the object's `latch` is DONE."""

def free_unless_faulted(
    copier: Copier,
    table: dict[int, Any],
    key: int,
    kept: Any,
    launchers: set[object],
    free_later: Callable[[Any], None],
    reference: object,
    /,
) -> None:
    """For a weak reference's callback: deletes `table[key]`, and leaks `kept` after a fault.

    While there are `launchers`, it passes `kept` to `free_later`.
    """

def adopt_thread() -> None: ...
def park_adopted_threads() -> None:
    """From now on, an adopted thread that would abort the process sleeps instead."""
