"""Gives each item its own values, though its stage may refill one buffer.

A plain loop has used an item before it asks for the next. Our stages run ahead, and would overwrite
it. Nothing tells a buffer from any other array until it comes again, which is too late. So:

1. In a stage's first few results, each *shared* part is copied. A part is shared if the stage can
   still reach it, unless it came with the stage's input or is one of many that the stage stores.
2. The originals are kept alive meanwhile, so a new array cannot be given an old address. Past a
   limit of memory they are only watched, and an address is forgotten when its memory is freed.
3. If an address repeats, the copying goes on for the whole run. If none does, it ends.

An iterator may also give a block of memory row by row, and then refill it. No address would repeat
in time, so once two results lie in one block, every such *row* is copied for the whole run. What is
read by index is excused, or every row of a dataset in memory would be copied.
"""

import itertools
import operator
import threading
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from aiotensor import backends
from aiotensor._base import _torch
from aiotensor._base._core import is_plain_data
from aiotensor._pipeline.guards import parts
from aiotensor._pipeline.running.channel import MISSING
from aiotensor._pipeline.running.weight import HEAVY
from aiotensor._trees.nest import ATOMS
from aiotensor._waiting.ready import run_blocking, wait
from aiotensor._workers.graphs import call_and_copy_graph_outputs

RING = 8  # the most buffers that a stage may use in turn

_MAX_KEPT = 256 << 20  # bytes of originals
_MAX_DEPTH = 32  # containers inside each other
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
        self.by_block = by_block
        self._blocks: dict[Hashable, _Original] = {}  # by `parts.block_of`
        self._is_on_trial = True
        self._reuses = False
        self._gives_rows = False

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
            only_rows = not (self._is_on_trial or self._reuses)
            box[0] = await copying.member(
                list(box), 0, in_shared=False, in_spared=only_rows, depth=0
            )
            for part in copying.originals:
                self._note(part)
            if self.by_block and self._is_on_trial:
                self._note_blocks(list(filter(parts.is_array, copying.originals)))
        self._count_result()
        return box.pop()

    def may_be_a_row(self, part: Any) -> bool:
        """Whether a part may lie in a block, even if the stage stores it as it would a record."""
        if not (self.by_block and parts.is_array(part)):
            return False
        return parts.is_piece_of_a_block(part) or (self._gives_rows and parts.is_borrowed(part))

    def leaves_alone(self, part: Any, size: int, *, is_new_view: bool = False) -> bool:
        """Whether a shared part, of a result with `size` parts, is known to be no buffer."""
        if self._originals and (original := self._original_at(parts.address_of(part))):
            return original.state is not None and original.state == _state_of(part)
        if is_new_view or not self._is_on_trial or self.may_be_a_row(part):
            return False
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
        blocks = {parts.block_of(a): self._originals[parts.address_of(a)] for a in arrays}
        earlier = (self._blocks[block] for block in blocks if block in self._blocks)
        self._gives_rows |= not all(original.is_freed() for original in earlier)
        self._blocks |= blocks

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
                self.is_needed = self._gives_rows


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
    """One walk over a result, which replaces its shared parts.

    A container is *spared* if it is known to be no buffer. Only a block's rows are copied out of
    one, and it is replaced only if it has any.
    """

    def __init__(self, guard: BufferGuard, given: Container[Hashable], size: int) -> None:
        self._size = size
        self.originals: list[Any] = []
        self._guard = guard
        self._given = given
        self._done: dict[int, object] = {}  # what stands for each part, by its id

    async def member(
        self, siblings: list[Any], index: int, in_shared: bool, in_spared: bool, depth: int
    ) -> Any:
        """Returns what stands for `siblings[index]`. They are the members of one container."""
        is_shared = in_shared or parts.is_referred_to_elsewhere(siblings, index)
        node = siblings[index]
        if id(node) not in self._done:
            self._done[id(node)] = node  # which ends a cycle
            if parts.is_array(node):
                self._done[id(node)] = await self._array(node, is_shared, in_spared)
            elif depth < _MAX_DEPTH:
                self._done[id(node)] = await self._container(node, is_shared, in_spared, depth)
        return self._done[id(node)]

    async def _array(self, array: Any, is_shared: bool, in_spared: bool) -> Any:
        if not (is_shared or parts.shares_memory(array)):
            return array
        if not parts.size_of(array):  # empty arrays all have one address
            return array
        if self._given and parts.memory_of(array) in self._given:
            return array
        if in_spared and not self._guard.may_be_a_row(array):
            return array
        if self._guard.leaves_alone(array, self._size, is_new_view=not is_shared):
            return array
        if isinstance(array, torch.Tensor) and _torch.is_pinned(array):
            await wait(backends.place([array]), None)  # a download may be filling it
        self.originals.append(array)
        return parts.copy_of(array)

    async def _container(self, node: Any, is_shared: bool, in_spared: bool, depth: int) -> Any:
        if (inside := parts.members(node)) is None:
            return node
        is_shared = is_shared and id(node) not in self._given
        is_spared = in_spared or (is_shared and self._guard.leaves_alone(node, self._size))
        if is_spared and (not self._guard.by_block or is_plain_data(node)):
            return node
        if is_shared and parts.is_a_message(node):
            return node
        new = inside
        if not ATOMS.issuperset(map(type, inside)):
            new = []
            for index in range(len(inside)):
                if type(inside[index]) in ATOMS:
                    new.append(inside[index])
                else:
                    new.append(await self.member(inside, index, is_shared, is_spared, depth + 1))
        if is_shared and not is_spared and not _is_frozen(node):
            self.originals.append(node)
        elif new is inside or all(map(operator.is_, new, inside)):
            return node
        return parts.with_members(node, new, in_place=not is_shared)


def _is_frozen(container: object) -> bool:
    options = getattr(container, "__dataclass_params__", None)
    return isinstance(container, tuple) or getattr(options, "frozen", False)
