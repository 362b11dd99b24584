"""A quick guess at the memory that an item holds. What it cannot see into counts as heavy."""

import io
import os
import weakref
from collections.abc import Collection
from typing import Any

from torch import Tensor

from aiotensor._trees.nest import attributes

HEAVY = 1 << 20  # bytes
_SCALARS = frozenset({type(None), bool, int, float, range})
_CONTAINERS = (list, tuple, dict)

_OVERHEAD = 64  # bytes for any object
# An object that Python's garbage collector tracks counts for more, so a channel holds few of them.
# Thousands would outlive the young collections, and so keep causing full ones. With torch loaded,
# each of those stops every thread for about 100 ms.
_TRACKED = HEAVY // 512
_FEW = 8  # members of a container
_MAX_NODES = 256
_MAX_BASES = 64

Bases = dict[int, weakref.ref[object]]  # by id, which a freed one's successor may have


def weigh(item: object, bases: Bases) -> int:
    """Bytes, up to about `HEAVY`. The memory behind a view counts unless `bases` has met it."""
    total, todo = 0, [item]
    node: Any
    try:
        for node in todo:  # which grows as we go
            cls = type(node)
            if cls in _SCALARS:
                total += _OVERHEAD
            elif cls is str or cls is bytes:
                total += _OVERHEAD + len(node)
            elif cls is Tensor:
                total += _TRACKED + _held_by_tensor(node, bases)
            elif isinstance(node, _CONTAINERS):
                total += _OVERHEAD if cls is tuple else _TRACKED
                values = node.values() if isinstance(node, dict) else node
                if len(node) > _FEW and _are_counted_at_once(values):
                    total += _OVERHEAD * len(node)
                else:
                    todo += values
                if len(todo) > _MAX_NODES:
                    return HEAVY
            elif hasattr(cls, "nbytes"):
                total += _OVERHEAD + _held_by_array(node, bases)
            elif isinstance(node, os.PathLike):
                total += _OVERHEAD
            elif isinstance(node, io.IOBase) or not (fields := attributes(node)):
                return HEAVY
            else:
                todo.append(fields)
    except Exception:  # such as a sparse tensor's nbytes, or a base that takes no weak reference
        return HEAVY
    return min(total, HEAVY)


def _are_counted_at_once(values: Collection[object]) -> bool:
    return _OVERHEAD * len(values) >= HEAVY or _SCALARS.issuperset(map(type, values))


def _held_by_tensor(tensor: Tensor, bases: Bases) -> int:
    """The bytes that it keeps alive."""
    if tensor.grad_fn is not None:
        return HEAVY
    own, storage = tensor.nbytes, tensor.untyped_storage()
    whole = storage.nbytes()
    return whole if whole > own and _is_new(storage, bases) else own


def _held_by_array(array: Any, bases: Bases) -> int:
    """The same for a NumPy array, a memoryview or a tensor's subclass."""
    if isinstance(array, Tensor):
        return _TRACKED + _held_by_tensor(array, bases)
    if getattr(getattr(array, "dtype", None), "hasobject", False):
        return HEAVY
    base = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    own, whole = int(array.nbytes), 0 if base is None else getattr(base, "nbytes", HEAVY)
    return whole if whole > own and _is_new(base, bases) else own


def _is_new(base: object, bases: Bases) -> bool:
    """From now on it is not."""
    if (known := bases.get(id(base))) is not None and known() is base:
        return False
    if len(bases) >= _MAX_BASES:
        bases.clear()
    bases[id(base)] = weakref.ref(base)
    return True
