"""`Cursor`: puts the source at a saved position, and notes what is needed to save the next one.

The source runs ahead of the consumer. So if it has a `state_dict` of its own, the cursor takes a
snapshot wherever the consumer could come to need one, and keeps it until the consumer has passed.
The pipelines that a nested source reads have cursors of their own, which this one keeps.
"""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import threading
import warnings
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from aiotensor._pipeline.describing import source_kinds
from aiotensor._pipeline.describing.nested import Mix, Nested, Repeat
from aiotensor._pipeline.describing.stages import (
    KeepSkipped,
    Map,
    Shuffle,
    Stage,
    all_sources,
    all_stages,
    length_of,
)
from aiotensor._pipeline.planning import nesting, ranks, web_shards
from aiotensor._pipeline.planning.agreement import compare_with_other_ranks
from aiotensor._pipeline.planning.digests import HEAD, Head, whole_digest
from aiotensor._pipeline.planning.loader_turns import Turns, turns_at
from aiotensor._pipeline.planning.marks import START, Ledger, Mark
from aiotensor._pipeline.planning.plan import Plan, timing_obstacle
from aiotensor._pipeline.planning.saved_state import SavedState, cannot_resume, too_few_items
from aiotensor._pipeline.planning.source_epochs import tell_epoch
from aiotensor._pipeline.running.channel import MISSING
from aiotensor._pipeline.running.stage_worker import StageWorker

_NO_VOUCHER = (
    "nothing shows that the source will have the same order again, since its items hold no names, "
    "numbers or arrays: make the source a list of names or indices, and load them in a map()"
)

# Snapshots that take longer than this are spaced out. Resuming then reads a few items again.
_SAVING_SHARE = 0.1  # of the time
_FREE_SECONDS = 0.1

_run_numbers = itertools.count()


class Cursor:
    """The source's thread or task writes to it, and the consumer calls `state`."""

    def __init__(self, plan: Plan, root: "Cursor | None" = None) -> None:
        """`root` is that of the outermost pipeline, if this is not it."""
        self.plan = plan
        self._root: Cursor = weakref.proxy(self) if root is None else root
        # Saving and forgetting hold the root's, so no mark is forgotten while it is being saved.
        self._lock = threading.RLock()
        self._saved = saved = plan.start
        self.run_number: int = next(_run_numbers) if root is None else root.run_number
        self.epoch = saved.epoch
        self.skip = plan.first  # the source's items that this run leaves out
        self.has_ended = False
        self.unsaveable: str | None = None  # why no position would be true, if that is so

        # The consumer's side.
        self.items_read: Callable[[], int] = int  # in this run
        self.is_open = True
        self.is_exhausted = False  # it has been told that there are no more
        self.checks: list[Callable[[], None]] = []  # to make once, as the run comes to count
        self._was_saved = False

        self._count = 0  # of the source's items so far
        self._length = saved.source_length
        self._in_memory: Any = None  # the source, if it is a list or the like
        self._digests: list[int | None] = []  # of all the source, once that is known
        self._head = Head(saved)
        self._has_fixed_order = False  # which its kind shows, so its items need not
        self._obstacle = timing_obstacle(plan.described)  # to resuming
        self._held: deque[Any] = deque()  # items that are waiting to go on
        self._stateful: Any = None  # the source, if it has a state of its own
        self._turns, self._turn = Turns(), 0  # at asking it for that, and which of them is ours
        # A snapshot counts once another item has followed it. Given one from their very end, some
        # sources would begin their next epoch.
        self._latest: Mark | None = None
        self._saving_times: deque[float] = deque(maxlen=4)  # of the latest snapshots
        self._may_save_at = perf_counter() - _FREE_SECONDS / _SAVING_SHARE
        # Each is a mark whose `extra` has the source's state. `START` has none.
        self._snapshots = Ledger(START, min(plan.spacing, 1))
        # Another rank's snapshot is too late for this one, if this one has to replay.
        if saved.source_position is not None and saved.source_position <= self.skip:
            first = _snapshot(saved.source_position, saved.source_state)
            self._snapshots = Ledger(first, min(plan.spacing, 1))
        for ledger in (self._snapshots, *(stage.ledger for stage, _, _ in plan.trace(0)[0])):
            ledger.when_long = partial(_forget_the_past, self._root)

        source = plan.stages[0]
        plans = nesting.first_plans(plan, source) if isinstance(source, Nested) else {}
        self.inner = {key: Cursor(each, self._root) for key, each in plans.items()}
        # A replay may run on into later passes, and must skip there what this run has skipped.
        may_skip = any(isinstance(s, Map) and s.on_error for s in all_stages([source]))
        is_resumable = not (self._obstacle or self._root._obstacle)
        self._saves_later_passes = isinstance(source, Repeat) and may_skip and is_resumable

        self._shard = shard = ranks.first_shard(plan.described)
        is_shared = shard and shard.world_size > 1 and ranks.is_distributed()
        if shard and is_shared and (shard.rank, shard.world_size) == ranks.distributed_rank():
            self.checks.append(self._compare_with_other_ranks)

    def counts(self) -> bool:
        """Whether the run is more than a peek. A peek is not saved, and ends no resumed epoch."""
        count = self.items_read()
        if self.is_exhausted or count != 1:
            return self.is_exhausted or count > 1
        with contextlib.suppress(TypeError):
            if self._saved.position and self._position() == length_of(self.plan.described):
                return True
        return self._was_saved

    def state(self, unused: int = 0) -> SavedState:
        """The last `unused` items that the consumer has read are still to come."""
        with self._lock:
            position = max(self._position() - unused, self._saved.position)
            self._was_saved = position > self._saved.position
            return self._state_at(position)

    def add_inner(self, key: int) -> "Cursor":
        """For a later pass of `repeat`."""
        source = self.plan.stages[0]
        assert isinstance(source, Repeat)
        self._root.forget_the_past()  # the cursor of an old pass keeps its source alive
        if (cursor := self.inner.get(key)) is None:  # unless it was saved
            cursor = Cursor(nesting.inner_plan(self.plan, source, key), self._root)
        cursor.checks.clear()  # the ranks have compared the first pass
        if self.plan.spacing or self._saves_later_passes:  # or it would be kept for nothing
            self.inner[key] = cursor
        return cursor

    def forget_the_past(self) -> None:
        """Drops the marks that no position from the consumer's on could need."""
        with self._lock:
            self._forget_before(max(self._position() - 1, self._saved.position))  # see `unused`

    def _trace(self, position: int) -> tuple[list[tuple[Stage, int, Mark]], int]:
        """`Plan.trace`, but a `repeat` goes no further than it has read: its pass may end there.

        A `skip`, a `shard` or a short batch can ask for items that have not been made.
        """
        found, needed = self.plan.trace(position)
        if isinstance(source := self.plan.stages[0], Repeat):
            _, outputs, mark = found.pop()
            [(key, wanted)] = source.positions(mark).items()
            outputs -= max(wanted - self.inner[key]._position(), 0)
            found.append((source, outputs, source.mark_for(outputs)))
        return found, needed

    def _forget_before(self, position: int) -> None:
        found, needed = self._trace(position)
        self._snapshots.forget_before(needed)
        for stage, outputs, mark in found:
            stage.ledger.forget_before(outputs)
            if isinstance(stage, Nested):
                positions = stage.positions(mark)
                for key, cursor in self.inner.copy().items():
                    if key in positions:
                        cursor._forget_before(positions[key])
                    elif key < mark.inputs and isinstance(stage, Repeat):
                        del self.inner[key]

    def _state_at(self, position: int) -> SavedState:
        if self.unsaveable is not None:
            raise RuntimeError(f"cannot save this run's position: {self.unsaveable}")
        found, needed = self._trace(position)
        marks: list[Mark | None] = [None] * len(self._saved.seeds)
        skips, nested = [], []
        for stage, _, mark in reversed(found):
            marks[stage.place] = mark
            if isinstance(stage, KeepSkipped):
                skips.append(stage.skips.to_list(mark.inputs))
            if isinstance(stage, Nested):
                nested = [self.inner[k]._state_at(at) for k, at in stage.positions(mark).items()]
                while self._saves_later_passes and mark.inputs + len(nested) in self.inner:
                    nested.append(self.inner[mark.inputs + len(nested)]._state_at(0))
        snapshot = self._snapshots.at(needed)
        [source_state] = snapshot.extra or [None]
        if isinstance(source_state, Exception):
            raise RuntimeError("the source's own state_dict() failed") from source_state
        head_count, head_digest = self._head.longest()
        has_voucher = head_count or self._has_fixed_order or snapshot.extra or self.inner
        is_vouched_for = bool(has_voucher) or position == self._saved.position
        if obstacle := self._obstacle or (None if is_vouched_for else _NO_VOUCHER):
            warnings.warn(f"this state cannot be resumed: {obstacle}", RuntimeWarning, stacklevel=1)
        return dataclasses.replace(
            self._saved,
            position=position,
            source_length=self._length,
            head_count=head_count,
            head_digest=head_digest,
            source_position=snapshot.inputs if snapshot.extra else None,
            source_state=source_state,
            source_digest=self._saved.source_digest or self._whole_digest(),
            is_vouched_for=is_vouched_for,
            skips=skips,
            marks=marks,
            dealt=self.plan.dealt_at(position),
            nested=nested,
        )

    def prepare(self, source: Any) -> None:
        """Refuses a source that cannot be resumed. It reads no item."""
        if self.plan.epoch.saved is None:
            ranks.check_sharded_source(source, self._shard or self.plan.reader.shard)
        if source_kinds.has_own_state(source):
            self._stateful = source
            if isinstance(source, DataLoader):
                self._turns = turns_at(source)
        if source_kinds.has_fixed_order(source):
            self._has_fixed_order, self._head.looks_at_arrays = True, False
        if source_kinds.is_in_memory(source):
            self._in_memory = source
        self._obstacle = self._obstacle or source_kinds.obstacle_to_resuming(source)
        if self.plan.epoch.saved is None or self._saved.source_digest is not None:
            web_shards.catch_up(source, self.epoch)  # which a run of version 1 did not do
        if (digest := web_shards.order_digest(source)) is not None:
            self._digests.append(digest)
            self._obstacle = self._obstacle or web_shards.obstacle_to_resuming(source)
        is_unsafe = self._obstacle or not self._saved.is_vouched_for
        if self.plan.epoch.saved is not None and is_unsafe:
            raise cannot_resume(self._obstacle or _NO_VOUCHER)
        if digest is not None and self._saved.source_digest not in (None, digest):
            raise cannot_resume(web_shards.OTHER_ORDER)

    def tell_epoch(self, source: object) -> None:
        tell_epoch(source_kinds.parts_of(source), self.epoch, is_named=self.plan.epoch.is_named)

    def is_read_twice(self, source: object) -> bool:
        """Whether a `mix` has this very object among its sources more than once."""
        return sum(each.value is source for each in all_sources(self._root.plan.described)) > 1

    def check_indexable(self, source: Any, length: int, share: int) -> None:
        """For a source that is read by index, and so needs no watching. A rank gets a `share`."""
        self._note_length(length)
        self._require_enough(share)
        if source is self._in_memory:
            for item in itertools.islice(source, HEAD):
                self._head.add(item)
            self._head.end()
            if self._saved.source_digest and self._saved.source_digest != self._whole_digest():
                raise cannot_resume("the source's items are not those that it had before")

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Surrounds `restore` and `iter`. An earlier run of a loader takes no more snapshots."""
        with self._turns.lock:
            self._turns.opened += 1
            self._turn = self._turns.opened
            yield

    def restore(self, source: object) -> None:
        """Gives the source its own state back, before it is iterated."""
        if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
            with contextlib.suppress(TypeError, NotImplementedError):  # its sampler has no length
                self._note_length(len(source))
        if self._stateful is not None and (snapshot := self._snapshots.start).extra:
            self._count, [state] = snapshot.inputs, snapshot.extra
            self._stateful.load_state_dict(copy.deepcopy(state))
            self._head.is_open = self._count == 0

    def release(self, items: Iterator[Any]) -> None:
        """Keeps the source from starting its next pass at the state that `restore` gave it."""
        if self._stateful is None or not self._snapshots.start.extra:
            return
        if inspect.isgenerator(items) and inspect.getgeneratorstate(items) == inspect.GEN_CREATED:
            next(items, None)  # the run has ended before the generator could use it up

    def watch(self, items: Iterator[Any], worker: StageWorker) -> Iterator[Any]:
        """Yields the items that the run needs, for as long as there is something to note."""
        while self._is_watching():
            worker.outbox.ending()  # which raises once the run has stopped, as a skip may be long
            self._admit(next(items, MISSING))
            while self._may_pass_on():
                yield self._held.popleft()

    async def watch_async(
        self, items: AsyncIterator[Any], worker: StageWorker
    ) -> AsyncGenerator[Any, None]:
        while self._is_watching():
            await worker.yield_if_due()
            self._admit(await anext(items, MISSING))
            while self._may_pass_on():
                yield self._held.popleft()

    def _position(self) -> int:
        return self._saved.position + self.items_read()

    def _note_length(self, length: int) -> None:
        if self._length not in (None, length):
            raise cannot_resume(f"the source had {self._length:,} items, and now has {length:,}")
        self._length = length

    def _whole_digest(self) -> int | None:
        """It takes a while for a long list, so a run that is never saved does without."""
        if self._in_memory is not None and not self._digests:
            self._digests.append(whole_digest(self._in_memory))
        return self._digests[0] if self._digests else None

    def _compare_with_other_ranks(self) -> None:
        assert self._shard is not None
        earlier = self.plan.described[: self._shard.number]
        seeds = [stage.seed for stage in all_stages(earlier) if isinstance(stage, Shuffle | Mix)]
        items: dict[str, Any] = {"seed": seeds, "items": self._whole_digest()}
        if self.inner:  # whose own cursors may not have seen their sources yet
            values = [source.value for source in all_sources(earlier)]
            items["items"] = [whole_digest(v) for v in values if source_kinds.is_in_memory(v)]
        # A source may augment its arrays at random, each rank in its own way.
        head = [] if self._head.has_seen_arrays else self._head.digests.copy()
        name = f"{self._shard.written_at}/{self._length}/{self.plan.reader.path}"
        compare_with_other_ranks(name, self._root.plan.epoch, self.epoch, items, head)

    def begin(self, items: object) -> None:
        """Takes the source's own iterator, before `watch` reads that through the guards."""
        is_first = self._stateful is not None and not self._snapshots.start.extra
        if is_first and source_kinds.state_is_current(self._stateful, items):
            self._take_snapshot()

    def _is_watching(self) -> bool:
        takes_snapshots = self._stateful is not None and self.plan.spacing > 0
        has_more_to_note = takes_snapshots or self._head.is_open or self._count < self.skip
        return has_more_to_note and not self.has_ended

    def _may_pass_on(self) -> bool:
        """No item goes on until the head is known to be the saved one."""
        return bool(self._held) and self._head.has_matched()

    def _admit(self, item: object) -> None:
        if item is MISSING:
            self.has_ended = True
            self._head.end()
            self._require_enough(self._count)
            return
        if self._latest is not None:
            self._snapshots.add(self._latest)
            self._latest = None
        self._count += 1
        self._head.add(item)
        if self._count > self.skip:
            self._held.append(item)
        spacing = self.plan.spacing
        if self._stateful is not None and spacing and self._count % spacing == 0:
            self._take_snapshot()

    def _require_enough(self, length: int) -> None:
        if length < self.plan.least:
            raise too_few_items(length, self.plan.least)

    def _take_snapshot(self) -> None:
        start = perf_counter()
        if start < self._may_save_at:
            return
        try:
            with self._turns.lock:
                if self._turns.opened != self._turn:  # a resume replays from the last snapshot
                    self._stateful = None
                    return
                self._latest = _snapshot(self._count, copy.deepcopy(self._stateful.state_dict()))
        except (AttributeError, NotImplementedError):  # it is a wrapper of something that has none
            self._stateful = None
        except Exception as error:  # which must not fail a run that never saves
            self._latest = _snapshot(self._count, error)
        # One call may be held up by another thread, which must not stop the snapshots for long.
        self._saving_times.append(perf_counter() - start)
        self._may_save_at += min(self._saving_times) / _SAVING_SHARE


def _snapshot(position: int, state: object) -> Mark:
    return Mark(position, position, position, [state])


def _forget_the_past(root: Cursor) -> None:
    """A stage has only a weak reference to the root, or the plan would be in a cycle."""
    with contextlib.suppress(ReferenceError):
        root.forget_the_past()
