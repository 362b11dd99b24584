"""The *parts* of a stage's result: the arrays and containers that the stage could fill again.

Any other object, such as a model, a file or a future, is passed on as it is.
"""

import dataclasses
import gc
import itertools
import operator
import sys
import types
import weakref
import zlib
from collections import UserDict, deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch

from aiotensor import backends
from aiotensor._base import _torch
from aiotensor._base._core import is_plain_data
from aiotensor._trees.nest import ATOMS, COMMON_CONTAINERS, attributes, imported_type, set_attribute

_RECORDS = (types.SimpleNamespace, UserDict)  # a tokenizer's `BatchEncoding` is a `UserDict`
_MAX_STEPS = 6  # from a stage's function to the collections that it reads


def is_array(node: object) -> bool:
    """Whether `node` has memory that can be filled again. Weights and mapped files stay shared."""
    if type(node) in COMMON_CONTAINERS:
        return False
    if isinstance(node, torch.Tensor):
        if _torch.is_wrapper(node) or isinstance(node, torch.nn.Parameter):
            return False
        has_memory = node.layout is torch.strided and not (node.is_meta or _torch.is_xla(node))
        return has_memory and not (node.is_nested or (node.is_leaf and node.requires_grad))
    if isinstance(node, memoryview):
        return node.format == "B" and node.ndim == 1 and isinstance(node.obj, bytearray)
    if _is_numpy(node):
        return not isinstance(_owner(node), (bytes, imported_type("mmap", "mmap")))
    return type(node) is bytearray


def members(node: Any) -> list[Any] | None:
    """What a container holds, or None if `node` is no container."""
    if isinstance(node, (list, tuple, dict)):
        found = list(dict.values(node) if isinstance(node, dict) else node)
        return found + list(vars(node).values()) if hasattr(node, "__dict__") else found
    if isinstance(node, _RECORDS) or hasattr(type(node), "__dataclass_fields__"):
        return list(attributes(node).values())
    return None


def with_members(node: Any, new: list[Any], *, in_place: bool) -> Any:
    """`node`, or a new container like it, with `new` in the place of its `members`."""
    cls: Any = type(node)
    rest = iter(new)
    if isinstance(node, tuple):
        items = list(itertools.islice(rest, len(node)))
        # `tuple.__new__` refuses a struct sequence, such as what `torch.max` returns.
        copy = cls(items) if hasattr(cls, "n_sequence_fields") else tuple.__new__(cls, items)
    else:
        copy = node if in_place else cls.__new__(cls)
    if isinstance(node, list):
        list.__setitem__(copy, slice(None), list(itertools.islice(rest, len(node))))
    elif isinstance(node, dict):
        base = next(base for base in cls.__mro__ if base.__module__ in ("builtins", "collections"))
        for key in list(dict.keys(node)):
            base.__setitem__(copy, key, next(rest))
        if hasattr(base, "default_factory"):
            copy.default_factory = node.default_factory  # type: ignore[attr-defined]
    if cls not in COMMON_CONTAINERS:
        for name, value in zip(attributes(node), rest, strict=False):
            set_attribute(copy, name, value)
    return copy


def copy_of(array: Any) -> Any:
    """The copy of a tensor on a device is made in stream order."""
    if isinstance(array, (bytearray, memoryview)):
        return type(array)(bytearray(array))
    if not isinstance(array, torch.Tensor):
        return array.copy(order="K")
    if 0 in array.stride() and array.numel():  # it is expanded, and a clone would be full size
        once = tuple(slice(None if stride else 1) for stride in array.stride())
        unexpanded = array[once]
        if unexpanded.shape != array.shape:
            return copy_of(unexpanded).expand(array.shape)
    if not array.requires_grad and array.is_inference() == torch.is_inference_mode_enabled():
        return _clone(array)  # setting the modes takes longer than copying a small row
    with torch.inference_mode(array.is_inference()), torch.set_grad_enabled(array.requires_grad):
        return _clone(array)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    if _torch.is_pinned(tensor):
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    with backends.reading([tensor]):
        return tensor.clone()


def address_of(node: Any) -> Hashable:
    """Two live parts with one address are the same memory."""
    if isinstance(node, torch.Tensor):
        return node.data_ptr()
    if isinstance(node, memoryview):
        return id(node.obj)
    interface = getattr(node, "__array_interface__", None) if is_array(node) else None
    return id(node) if interface is None else interface["data"][0]


def memory_of(node: Any) -> Hashable:
    """Like `address_of`, but the same for all the views of one array."""
    if isinstance(node, torch.Tensor):
        return node.untyped_storage().data_ptr()
    owner = _owner(node) if is_array(node) else node
    return memory_of(owner) if isinstance(owner, torch.Tensor) else address_of(owner)


def is_piece_of_a_block(array: Any) -> bool:
    """Whether it is a view of less than the whole of some memory."""
    block = _owner(array)
    if isinstance(block, torch.Tensor):
        return block.untyped_storage().nbytes() > size_of(array)
    if isinstance(block, bytearray) or _is_numpy(block):
        return size_of(block) > size_of(array)
    return True  # of an object whose size is unknown


def size_of(array: Any) -> int:
    return len(array) if isinstance(array, bytearray) else int(array.nbytes)


def is_borrowed(array: Any) -> bool:
    """Whether it is a tensor over another's memory, as `from_numpy` makes. Its block is unknown."""
    return isinstance(array, torch.Tensor) and not _torch.owns_memory(array)


def block_of(array: Any) -> Hashable:
    """Like `memory_of`, but the same for all borrowed tensors, which may be rows of one block."""
    return None if is_borrowed(array) else memory_of(array)


def memory_in(item: object) -> dict[Hashable, Any]:
    """The parts of an item, outer ones first, by their `memory_of`.

    That is a part's alone only while the part lives, which the dict sees to.
    """
    found: dict[Hashable, Any] = {}
    todo = [item]
    while todo:
        node = todo.pop()
        if type(node) in ATOMS or id(node) in found:
            continue
        if is_array(node):
            found[memory_of(node)] = node
        elif (inside := members(node)) is not None:
            found[id(node)] = node
            todo += [] if is_plain_data(node) and ATOMS.issuperset(map(type, inside)) else inside
    return found


def watch(array: Any) -> Callable[[], bool]:
    """Returns a test of whether an array's memory has been freed. It may err, but only by False."""
    owner = array if isinstance(array, torch.Tensor) else _owner(array)
    if isinstance(owner, torch.Tensor):
        owner = owner.untyped_storage()
        frees_it = owner.resizable()  # or it may only borrow the memory
    else:
        frees_it = isinstance(owner, imported_type("numpy", "ndarray")) and owner.flags.owndata
    if not frees_it:
        return lambda: False
    reference = weakref.ref(owner)
    return lambda: reference() is None


def fingerprint(array: Any) -> int:
    """Differs if an array has been filled with other values. It never waits for a device."""
    if not isinstance(array, torch.Tensor):
        return zlib.crc32(array.tobytes() if hasattr(array, "tobytes") else array)
    if not array.is_cpu:
        return sum(_torch.versions([array]))
    return zlib.crc32(_torch.bytes_of(copy_of(array.detach())))


def is_referred_to_elsewhere(siblings: list[Any], index: int) -> bool:
    """Takes the `members` of a container. It may err, but only by saying True."""
    return sys.getrefcount(siblings[index]) > 3  # the container, `siblings` and the argument


def shares_memory(array: Any) -> bool:
    """Whether something other than this array may reach its memory."""
    if isinstance(array, torch.Tensor):
        return _torch.shares_memory(array)
    if isinstance(array, (bytearray, memoryview)):
        return isinstance(array, memoryview)
    if array.base is None:
        return False
    is_owner = type(array.base) is type(array) and array.base.base is None
    return not is_owner or sys.getrefcount(array.base) > 2  # the view and the argument


def is_a_message(container: object) -> bool:
    """Whether it holds a future, an event or a queue. Its sender may then wait to read it again."""
    packages = {type(member).__module__.partition(".")[0] for member in members(container) or ()}
    waiting = {"asyncio", "_asyncio", "concurrent", "threading", "queue", "_queue", "trio", "anyio"}
    return not packages.isdisjoint(waiting)


def is_stored(node: object, producer: object, *, among: int) -> bool:
    """Whether a stage's function reads `node` from a collection of at least that many."""
    for collection in _collections_of(producer):
        values = collection.values() if isinstance(collection, dict) else collection
        if len(values) >= among and type(next(iter(values), None)) is type(node):  # noqa: SIM102
            if any(map(operator.is_, values, itertools.repeat(node))):
                return True
    return False


def _collections_of(producer: object) -> Iterator[Any]:
    """The lists, tuples and dicts that a function, a generator or an object refers to."""
    seen: set[int] = set()
    level = [producer]
    for _ in range(_MAX_STEPS):
        level = [node for node in level if id(node) not in seen and type(node) not in ATOMS]
        seen.update(map(id, level))
        yield from (node for node in level if type(node) in (list, tuple, dict, deque))
        level = [inner for node in level for inner in _named_by(node)]


def _named_by(node: Any) -> list[Any]:
    if isinstance(node, (type, types.ModuleType, list, tuple, dict, set, deque, torch.nn.Module)):
        return []
    if isinstance(node, types.FunctionType):
        named = [node.__globals__.get(name) for name in node.__code__.co_names]
        return [*named, *(node.__closure__ or ()), *(node.__defaults__ or ())]
    if isinstance(node, partial):
        return [node.func, *node.args, *node.keywords.values()]
    if dataclasses.is_dataclass(node) or type(node).__dictoffset__:
        return list(attributes(node).values())
    return gc.get_referents(node)  # a generator's variables, a method's object, a cell's value


def _is_numpy(node: object) -> bool:
    """A row of a structured array is a scalar of type `void`, and is a view all the same."""
    is_ndarray = isinstance(node, imported_type("numpy", "ndarray"))
    return is_ndarray or isinstance(node, imported_type("numpy", "void"))


def _owner(array: Any) -> Any:
    """What holds the memory of a NumPy array or a memoryview."""
    while True:
        if isinstance(array, memoryview):
            array = array.obj
        elif _is_numpy(array) and array.base is not None:
            array = array.base
        else:
            return array
