"""Gives each item its own values, though its stage may refill one buffer.

A plain loop has used an item before it asks for the next. Our stages run ahead, and would overwrite
it. Nothing tells a buffer from any other array until it comes again, which is too late. So:

1. In a stage's first few results, each *shared* part is copied. A part is shared if the stage can
   still reach it, unless it came with the stage's input or is one of many that the stage stores.
2. The originals are kept alive meanwhile, so a new array cannot be given an old address. Past a
   limit of memory they are only watched, and an address is forgotten when its memory is freed.
3. If an address repeats, the copying goes on for the whole run. If none does, it ends.

An iterator may also give a block of memory row by row, and then refill it. No address would repeat
in time, so there a second result from one block counts as a repeat. What is read by index is spared
that, or every row of a dataset in memory would be copied.
"""

import contextlib
import itertools
import operator
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch

from aiotensor import backends
from aiotensor._base import _torch
from aiotensor._base._core import is_plain_data
from aiotensor._pipeline.guards import parts
from aiotensor._pipeline.running.channel import MISSING
from aiotensor._pipeline.running.stage_worker import StageWorker
from aiotensor._pipeline.running.weight import HEAVY
from aiotensor._trees.nest import ATOMS
from aiotensor._waiting.ready import run_blocking, wait
from aiotensor._workers.graphs import call_and_copy_graph_outputs

RING = 8  # the most buffers that a stage may use in turn

_MAX_KEPT = 256 << 20  # bytes of originals
_MAX_DEPTH = 32  # containers inside each other
_RECENT_INPUTS = 4096  # parts
_LARGE_TABLE = 1024  # entries


@dataclass
class _Original:
    shape: object
    thread: int
    state: object  # see `_state_of`
    fingerprint: int | None  # if several threads call the stage's function
    is_freed: Callable[[], bool]  # which keeps the part alive, or else watches its memory


class BufferGuard:
    """One stage's guard, for one run. The stage's threads share it."""

    def __init__(
        self,
        producer: object,
        concurrency: int = 1,
        *,
        threaded: bool = False,
        by_block: bool = False,
    ) -> None:
        """`producer` is the stage's function or iterator. `by_block` is for one thread only."""
        self.is_needed = True
        self._producer = producer
        self._concurrency = concurrency
        self._calls_overlap = threaded and concurrency > 1
        self._results = itertools.count(1)
        self._originals: dict[Hashable, _Original] = {}  # by address
        self._kept = 0  # bytes
        self._by_block = by_block
        self._blocks: dict[Hashable, _Original] = {}  # by `parts.next_blocks`
        self._is_on_trial = True
        self._reuses = False

    def call(self, fn: Callable[..., object], item: object, *args: object) -> Any:
        """Returns `fn(item, *args)` with values of its own. It is for a stage's thread."""
        if not self.is_needed:
            return fn(item, *args)
        given = parts.memory_in(item)
        box = [call_and_copy_graph_outputs(partial(fn, item, *args), on_use=self._convict)]
        return run_blocking(self.own(box, given))

    async def call_async(self, fn: Callable[[Any], Any], item: object) -> Any:
        given = parts.memory_in(item)
        return await self.own([await fn(item)], given)

    def over(self, items: Iterator[Any]) -> Iterator[Any]:
        """The items of an iterator, with values of their own. It is for a stage's thread."""

        def first_items() -> Iterator[Any]:
            while self.is_needed:
                box = [next(items, MISSING)]
                if box[0] is MISSING:
                    rest.clear()
                    return
                yield run_blocking(self.own(box))

        rest = [items]
        return itertools.chain.from_iterable(itertools.chain([first_items()], rest))

    async def own(self, box: list[Any], given: Container[Hashable] = ()) -> Any:
        """Takes a result out of `box`, which must be the caller's only reference to it.

        `given` has the `memory_of` each part of the stage's input.
        """
        if self.is_needed and type(box[0]) not in ATOMS:
            size = len(parts.memory_in(box[0])) if self._is_on_trial else 0
            copying = _Copying(self, given, size)
            box[0] = await copying.member(list(box), 0, in_shared=False, depth=0)
            for part in copying.originals:
                self._note(part)
            if self._by_block and self._is_on_trial:
                self._note_blocks(list(filter(parts.is_array, copying.originals)))
        self._count_result()
        return box.pop()

    def leaves_alone(self, part: Any, size: int, *, is_new_view: bool = False) -> bool:
        """Whether a shared part, of a result with `size` parts, is known to be no buffer."""
        if self._originals and (original := self._original_at(parts.address_of(part))):
            return original.state is not None and original.state == _state_of(part)
        if is_new_view or not self._is_on_trial:
            return False
        if self._by_block and parts.is_piece_of_a_block(part):
            return False  # though it may be stored: iterating a tensor makes a tuple of its rows
        # A short list may be a ring of buffers, unless it has only dicts of plain values.
        # A longer one may hold the buffers of one result.
        among = 1 if type(part) is dict and is_plain_data(part) else RING + size
        return parts.is_stored(part, self._producer, among=among)

    def _original_at(self, address: Hashable) -> _Original | None:
        original = self._originals.get(address)
        return None if original is None or original.is_freed() else original

    def _note(self, part: Any) -> None:
        if not self._is_on_trial:
            return
        is_array, address = parts.is_array(part), parts.address_of(part)
        is_kept = not is_array or self._kept < _MAX_KEPT
        new = _Original(
            getattr(part, "shape", None),
            threading.get_ident(),
            _state_of(part),
            parts.fingerprint(part) if is_array and self._calls_overlap else None,
            partial(_is_never_freed, part) if is_kept else parts.watch(part),
        )
        old = self._originals.setdefault(address, new)
        if old is new or old.is_freed():
            if not is_kept:  # its address may pass to a new array unnoticed, which is no mix-up
                new.fingerprint = None
            self._originals[address] = new
            self._kept += getattr(part, "nbytes", 0) if is_array else 0
            return
        self._convict()
        is_refilled = old.shape == new.shape and old.fingerprint not in (None, new.fingerprint)
        if old.thread != new.thread and is_refilled:
            raise RuntimeError(
                "several threads refill one buffer, and so mix up their items: return a new array "
                "each time, or pass concurrency=1 or processes=True"
            )

    def _note_blocks(self, arrays: list[Any]) -> None:
        """Takes the arrays of one result, which may well be views of one new block."""
        earlier = (self._blocks.get(parts.memory_of(array)) for array in arrays)
        if any(original and not original.is_freed() for original in earlier):
            self._convict()
        for array in arrays:
            original = self._originals[parts.address_of(array)]
            self._blocks |= dict.fromkeys(parts.next_blocks(array), original)

    def _convict(self) -> None:
        self._reuses = self.is_needed = True

    def _count_result(self) -> None:
        """Each thread may have buffers of its own, so the trial is longer with more of them."""
        if self._is_on_trial and next(self._results) >= self._concurrency + RING:
            self._is_on_trial = False
            self._blocks = {}
            self._originals = {
                a: o for a, o in list(self._originals.items()) if o.state is not None
            }
            if not self._reuses:
                self._originals = {}
                self.is_needed = False


class GuardedAsyncItems:
    """The items of an async source or of a `pipe`, with values of their own."""

    def __init__(self, items: AsyncIterator[Any]) -> None:
        self._items = items
        self._guard = BufferGuard(items, by_block=True)
        self._has_ended = False
        self._recent_inputs = deque[Hashable](maxlen=_RECENT_INPUTS)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        box = [await anext(self._items)]
        return await self._guard.own(box, self._recent_inputs)

    async def write_rest(self, worker: StageWorker) -> None:
        # A `pipe` reads its inbox itself. What it only passes on must not be copied.
        inbox: Any = worker.inbox
        get = inbox.get
        inbox.get = partial(self._get_and_note, get)
        try:
            async with contextlib.aclosing(self._while_guarded()) as items:
                await worker.write_async(items)
        finally:
            inbox.get = get
        if not self._has_ended:
            await worker.write_async(self._items)

    async def _while_guarded(self) -> AsyncGenerator[Any, None]:
        while self._guard.is_needed:
            box = [await anext(self, MISSING)]
            if box[0] is MISSING:
                self._has_ended = True
                return
            yield box.pop()

    def _get_and_note(self, get: Callable[[int, Any], Any], number: int, default: object) -> Any:
        item = get(number, default)
        self._recent_inputs.extend(parts.memory_in(item))
        return item


def _is_never_freed(kept_alive: object) -> bool:
    return False


def _state_of(part: Any) -> object:
    """Stays equal while a part is unchanged. It is None unless that is certain and worth knowing.

    With it, a large table that goes with every item is copied once, and not for each.
    """
    if type(part) is dict:
        is_table = len(part) >= _LARGE_TABLE and ATOMS.issuperset(map(type, part.values()))
        return part.copy() if is_table else None
    if type(part) is not torch.Tensor or not part.is_cpu or part.nbytes < HEAVY:
        return None
    # torch does not count a write through NumPy, but forbids resizing what NumPy can reach.
    is_counted = part.untyped_storage().resizable() and not part.is_inference()
    return _torch.version(part) if is_counted else None


class _Copying:
    """One walk over a result, which replaces its shared parts."""

    def __init__(self, guard: BufferGuard, given: Container[Hashable], size: int) -> None:
        self._size = size
        self.originals: list[Any] = []
        self._guard = guard
        self._given = given
        self._done: dict[int, object] = {}  # what stands for each part, by its id

    async def member(self, siblings: list[Any], index: int, *, in_shared: bool, depth: int) -> Any:
        """Returns what stands for `siblings[index]`. They are the members of one container."""
        is_shared = in_shared or parts.is_referred_to_elsewhere(siblings, index)
        node = siblings[index]
        if id(node) not in self._done:
            self._done[id(node)] = node  # which ends a cycle
            if parts.is_array(node):
                self._done[id(node)] = await self._array(node, is_shared)
            elif depth < _MAX_DEPTH and (inside := parts.members(node)) is not None:
                self._done[id(node)] = await self._container(node, inside, is_shared, depth)
        return self._done[id(node)]

    async def _array(self, array: Any, is_shared: bool) -> Any:
        if not (is_shared or parts.shares_memory(array)) or not _size_of(array):
            return array
        if self._given and parts.memory_of(array) in self._given:
            return array
        if self._guard.leaves_alone(array, self._size, is_new_view=not is_shared):
            return array
        if isinstance(array, torch.Tensor) and _torch.is_pinned(array):
            await wait(backends.place([array]), None)  # a download may be filling it
        self.originals.append(array)
        return parts.copy_of(array)

    async def _container(self, node: Any, inside: list[Any], is_shared: bool, depth: int) -> Any:
        is_shared = is_shared and id(node) not in self._given
        if is_shared and (parts.is_a_message(node) or self._guard.leaves_alone(node, self._size)):
            return node
        new = inside
        if not ATOMS.issuperset(map(type, inside)):
            new = []
            for index in range(len(inside)):
                if type(inside[index]) in ATOMS:
                    new.append(inside[index])
                else:
                    new.append(
                        await self.member(inside, index, in_shared=is_shared, depth=depth + 1)
                    )
        must_copy = is_shared and not _is_frozen(node)
        if must_copy:
            self.originals.append(node)
        elif new is inside or all(map(operator.is_, new, inside)):
            return node
        return parts.with_members(node, new, in_place=not is_shared)


def _size_of(array: Any) -> int:
    """Empty arrays all have one address."""
    return len(array) if isinstance(array, bytearray) else int(array.nbytes)


def _is_frozen(container: object) -> bool:
    options = getattr(container, "__dataclass_params__", None)
    return isinstance(container, tuple) or getattr(options, "frozen", False)
