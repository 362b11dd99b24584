"""Which guards a source needs."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from aiotensor._pipeline.describing.source_kinds import is_in_memory, is_indexable, rewinds
from aiotensor._pipeline.guards.buffers import BufferGuard
from aiotensor._pipeline.guards.draws import Pacer
from aiotensor._pipeline.running.stage_worker import StageWorker

_COLLECTIONS = [[], (), range(0), set(), deque[object](), {}, {}.values(), {}.items()]
# Reading one of these runs none of the user's code.
_PLAIN_ITERATORS = frozenset(type(iter(collection)) for collection in _COLLECTIONS)


def guarded(
    source: object, items: Iterator[Any], worker: StageWorker, pacer: Pacer | None
) -> Iterator[Any]:
    """Returns the iterator for `worker` to read in the place of `items`, which is the source's."""
    if is_in_memory(source) or _is_plain(items):
        return items
    producer = items
    if rewinds(items):  # a `for` loop over it would call `__iter__` again
        items = map(next, itertools.repeat(items))
    if not (isinstance(source, DataLoader) and source.num_workers > 0):  # those send copies
        items = BufferGuard(producer, by_block=not is_indexable(source)).over(items)
    return items if pacer is None else pacer.over(items, worker, source)


def _is_plain(iterator: Any) -> bool:
    if type(iterator) is zip:  # of tensors, say, whose iterators are those of tuples
        return all(map(_is_plain, iterator.__reduce__()[1]))
    return type(iterator) in _PLAIN_ITERATORS
