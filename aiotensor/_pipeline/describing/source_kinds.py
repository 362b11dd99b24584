"""What can be told about a source without reading it."""

import inspect
import os
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence, Sized
from typing import TypeGuard

import torch
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

_RandomSampler = RandomSampler | SubsetRandomSampler | WeightedRandomSampler
_FIXED_SAMPLERS = {SequentialSampler, DistributedSampler, BatchSampler}


def is_readable(source: object) -> bool:
    """Whether it has items to give, as opposed to a class or a function."""
    if isinstance(source, type):
        return False
    return isinstance(source, (Iterable, AsyncIterable)) or is_indexable(source)


def is_indexable(source: object) -> bool:
    """Whether its items are `source[0]`, `source[1]` and so on, so that any can be read alone."""
    if not (isinstance(source, Sized) and hasattr(source, "__getitem__")):
        return False
    if isinstance(source, AsyncIterable) or has_own_state(source):
        return False
    is_dataset = not isinstance(source, Iterable) or hasattr(source, "__getitems__")
    return is_dataset or isinstance(source, Sequence) or is_in_memory(source)


def is_in_memory(source: object) -> bool:
    """Whether it is a sequence from which reading an item loads nothing."""
    is_numpy_array = type(source).__module__ == "numpy" and hasattr(source, "ndim")
    return is_numpy_array or type(source) in (list, tuple, range, torch.Tensor)


def rewinds(iterator: object) -> bool:
    """Whether it may start anew each time that it is iterated, though it is its own iterator."""
    start = getattr(type(iterator), "__aiter__", None) or getattr(type(iterator), "__iter__", None)
    code = getattr(start, "__code__", None)
    does_more_than_return_self = code is not None and bool(code.co_names)
    return isinstance(iterator, IterableDataset) or does_more_than_return_self


def saves_its_position(source: object) -> bool:
    """The `state_dict` of a container has its contents instead."""
    saves = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
    is_iterable = isinstance(source, (Iterable, AsyncIterable))
    return saves and is_iterable and not hasattr(source, "__setitem__")


def has_own_state(source: object) -> bool:
    """Whether it saves a position from which it goes on with the same items."""
    if not saves_its_position(source):
        return False
    steps = [getattr(part, "_ex_iterable", None) for part in parts_of(source)]
    return not any(map(_has_a_shuffle_buffer, steps))


def _has_a_shuffle_buffer(step: object) -> bool:
    """For a streaming Hugging Face dataset, whose state leaves out the items in that buffer."""
    if step is None:
        return False
    inner = [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]
    is_buffer = type(step).__name__ == "BufferShuffledExamplesIterable"
    return is_buffer or any(map(_has_a_shuffle_buffer, inner))


def state_is_current(source: object, items: object) -> bool:
    """Whether a source's own state is that of its new iterator, before that has given an item.

    Generators, and samplers and datasets that are built on them, still have that of the last run.
    """
    if inspect.isgenerator(items) or inspect.isasyncgen(items):
        return False
    _, *inner = parts_of(source)
    return not any(isinstance(part, (DistributedSampler, IterableDataset)) for part in inner)


def has_fixed_order(source: object) -> bool:
    """Whether its kind shows that it gives its items in the same order each time."""
    if not isinstance(source, DataLoader):
        return is_indexable(source)
    samplers = [part for part in parts_of(source) if isinstance(part, Sampler)]
    is_plain = {type(sampler) for sampler in samplers} <= _FIXED_SAMPLERS
    own = source.sampler if source.batch_sampler is None else source.batch_sampler
    return is_plain and isinstance(own, Sampler)


def obstacle_to_resuming(source: object) -> str | None:
    """What shows that the source will have another order the next time, if anything does."""
    for part in parts_of(source, also=("root", "source")):  # as torchdata's nodes have
        name = type(part).__name__
        if isinstance(part, DataLoader) and part.num_workers > 1 and not part.in_order:
            return f"the order of the source's {name} depends on timing"
        if is_random_sampler(part):
            return (
                f"the source's {name} has another order each time: use the pipeline's shuffle(), "
                "a DistributedSampler, or a StatefulDataLoader with shuffle=True"
            )
        if is_unordered_set(part):
            return f"the source's {name} has another order in each process: sort it"
    return None


def is_unordered_set(part: object) -> bool:
    """Each process hashes strings in its own way, unless `PYTHONHASHSEED` is set."""
    if not isinstance(part, (set, frozenset)):
        return False
    has_fixed_hashes = os.environ.get("PYTHONHASHSEED", "").isdigit()
    return not all(isinstance(item, (int, str) if has_fixed_hashes else int) for item in part)


def is_random_sampler(part: object) -> TypeGuard[_RandomSampler]:
    return isinstance(part, _RandomSampler)


def parts_of(source: object, also: tuple[str, ...] = ()) -> Iterator[object]:
    """Yields the source and the samplers and datasets inside it, each once."""
    parts, known = [source], {id(source)}
    for part in parts:  # which grows as we go
        yield part
        fields = getattr(part, "__dict__", {})
        inside = [fields.get(name) for name in ("sampler", "batch_sampler", "dataset", *also)]
        if isinstance(part, (ConcatDataset, ChainDataset)) and isinstance(part.datasets, Sequence):
            inside += part.datasets
        for inner in inside:
            if inner is not None and id(inner) not in known:
                known.add(id(inner))
                parts.append(inner)
