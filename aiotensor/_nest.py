"""Finds the tensors, streams, events and futures in a nest of containers and objects."""

import array
import asyncio
import concurrent.futures
import dataclasses
import functools
import inspect
import io
import itertools
import logging
import sys
import threading
import types
from collections import UserString, defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from typing import Any

import torch

from aiotensor import _torch
from aiotensor._markers import Marked

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
COLLECTIONS = (list, tuple, set, frozenset, deque)

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_LEAVES: tuple[type, ...] = (
    *(torch.Tensor, torch.Stream, torch.Event, _torch.Future, Marked),
    *(torch.cpu.Stream, torch.cpu.Event, torch.mps.Event),
    *_torch.WORKS,
)
_HOST_FUTURES = (asyncio.Future, concurrent.futures.Future)
# Data with no objects in it, and objects that lead to the whole program.
_SEALED = (
    *(str, bytes, bytearray, memoryview, range, array.array, UserString, io.IOBase),
    *(type, types.ModuleType, types.FunctionType, logging.Logger, threading.Thread),
    *(asyncio.AbstractEventLoop, *_HOST_FUTURES),
)
_CUSTOM_CONTAINERS = (Mapping, Sequence, Set, MappingView)
# Custom containers can make their items on demand, and so go on for ever.
_MAX_CUSTOM_DEPTH = 1000


class Nest:
    """One walk over `root`, without recursion, that visits each object once.

    A `passive` walk is for values that the user did not ask us to wait for, such as a function's
    arguments. It refuses nothing, reads a custom container's attributes instead of its items, and
    takes only tensors from attributes, and nothing from an exception.
    """

    def __init__(self, root: object, *, passive: bool = False) -> None:
        self.root = root
        self.leaves: list[Any] = []
        self.children: dict[int, list[Any]] = {}  # by the parent's id
        self.nodes: dict[int, Any] = {}  # also keeps the ids of temporaries from being reused
        self.passive = passive
        if type(root) in PLAIN_TENSORS:  # the usual case
            self.leaves.append(root)
            self.nodes[id(root)] = root
            return
        if passive and type(root) in ATOMS:
            return
        # Each node comes with its depth in custom containers, and whether it is in an attribute.
        stack: list[tuple[Any, int, bool]] = [(root, 0, False)]
        fields: list[Any]
        while stack:
            node, depth, private = stack.pop()
            if id(node) in self.nodes:
                continue
            self.nodes[id(node)] = node
            cls = type(node)
            if cls in PLAIN_TENSORS:
                self.leaves.append(node)
                continue
            if cls is list or cls is tuple:
                items, fields = _objects(node), []
            elif cls is dict:
                items, fields = _objects(node) + _objects(node.values()), []
            else:
                items, fields = self._open(node, private)
                depth += bool(items) and not issubclass(cls, (dict, *COLLECTIONS))
                if depth > _MAX_CUSTOM_DEPTH:
                    raise ValueError(
                        f"{cls.__name__} containers are nested more than {_MAX_CUSTOM_DEPTH} deep: "
                        "pass the tensors in a list instead"
                    )
            if items or fields:
                self.children[id(node)] = items + fields
                stack += [(child, depth, True) for child in reversed(fields)]
                stack += [(child, depth, private) for child in reversed(items)]
        if not self.leaves and not passive:
            self._check_empty()

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def outer_tensors(self) -> list[torch.Tensor]:
        """Leaves out those that are only found inside a tensor subclass."""
        tensors = self.tensors
        if PLAIN_TENSORS.issuperset(map(type, tensors)):
            return tensors
        tensors, todo, seen = [], [self.root], set()
        while todo:
            if id(node := todo.pop()) not in seen:
                seen.add(id(node))
                if isinstance(node, torch.Tensor):
                    tensors.append(node)
                else:
                    todo += self.children.get(id(node), ())
        return tensors

    def _open(self, node: Any, private: bool) -> tuple[list[Any], list[Any]]:
        """Returns a node's items and its attributes."""
        cls = type(node)
        if issubclass(cls, _LEAVES):
            if not issubclass(cls, torch.Tensor):
                if not (private and self.passive):  # it may be for work that is yet to be asked for
                    self.leaves.append(node)
                return [], []
            self.leaves.append(node)
            names = node.__tensor_flatten__()[0] if hasattr(cls, "__tensor_flatten__") else ()
            return [], _objects(
                [*(getattr(node, n, None) for n in names), *attributes(node).values()]
            )
        if is_jax_array(node):
            self.leaves.append(node)
            return [], []
        if not (private or self.passive):
            _refuse_lazy(node)
        if issubclass(cls, _SEALED) or (self.passive and issubclass(cls, BaseException)):
            return [], []
        fields = list(attributes(node).values())
        items: Iterable[Any] = ()
        if issubclass(cls, (dict, *COLLECTIONS)):
            items = _stored_items(node)
        elif not (self.passive and fields):
            items = _custom_items(node)
        return _objects(items), _objects(fields + _hidden_fields(node))

    def _check_empty(self) -> None:
        root = self.root
        is_nest = isinstance(root, (*_CUSTOM_CONTAINERS, torch.nn.Module, types.SimpleNamespace))
        is_nest = is_nest or dataclasses.is_dataclass(root) or _torch.open_pytree(root) is not None
        if not is_nest or isinstance(root, _SEALED):
            raise TypeError(
                f"expected a tensor, or a nest with tensors or other device work in it, but got "
                f"{type(root).__name__}, which holds none"
                + (": call it, and pass its result" if callable(root) else "")
                + (": use torch.from_numpy" if type(root).__name__ == "ndarray" else "")
            )


def imported_type(module: str, name: str) -> Any:
    """What matches nothing, until the user has imported it. Another thread may be doing so now."""
    return getattr(sys.modules.get(module), name, ())


def is_jax_array(x: object) -> bool:
    return isinstance(x, imported_type("jax", "Array"))


def attributes(node: object) -> dict[str, Any]:
    """What an instance stores in its `__dict__` and its slots."""
    state: Any = object.__getstate__(node)
    if type(state) is tuple:
        return {**(state[0] or {}), **state[1]}
    return dict(state or {})


def _objects(values: Iterable[Any]) -> list[Any]:
    values = list(values)  # in one step, since another thread may be changing the container
    if ATOMS.issuperset(map(type, values)):
        return []
    return [value for value in values if type(value) not in ATOMS]


def _stored_items(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return [*dict.keys(node), *dict.values(node)]
    base: Any = next(base for base in COLLECTIONS if isinstance(node, base))
    return list(base.__iter__(node))


def _custom_items(node: Any) -> Iterable[Any]:
    cls = type(node)
    if pytree := _torch.open_pytree(node):
        return pytree[0]
    if issubclass(cls, Mapping):
        return list(node.values())
    if issubclass(cls, _CUSTOM_CONTAINERS):
        return itertools.islice(node, len(node))
    if issubclass(cls, imported_type("numpy", "ndarray")):
        return node.ravel().tolist() if node.dtype == object else ()
    return ()


def _hidden_fields(node: Any) -> list[Any]:
    """What types written in C hold outside their `__dict__`."""
    cls = type(node)
    if issubclass(cls, functools.partial):
        return [node.func, node.args, node.keywords]
    if cls is types.MethodType:
        return [node.__self__]
    if issubclass(cls, defaultdict):
        return [node.default_factory]
    if issubclass(cls, torch.jit.ScriptModule):
        return [*node.parameters(), *node.buffers()]
    return []


def _refuse_lazy(node: object) -> None:
    """Refuses what may produce tensors later, since passing it over would end the wait early."""
    name = type(node).__name__
    if inspect.iscoroutine(node):
        raise TypeError("got a coroutine: await it, and pass its result")
    if issubclass(type(node), _HOST_FUTURES):
        raise TypeError("got a task or future of the host: await it, and pass its result")
    if issubclass(type(node), (Iterator, AsyncIterator)) and not issubclass(type(node), _SEALED):
        raise TypeError(f"cannot look inside a {name} without using it up: make a list of it first")
