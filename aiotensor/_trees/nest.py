"""Finds the tensors, streams, events and futures in a nest of containers and objects.

- A *nest* is any value, together with everything that can be reached from it.
- A *node* is one object in a nest. Its *children* are its *members*, such as a dict's keys and
  values, and its *attributes*.
- A *leaf* is a node that can be waited for: a tensor, stream, event, fence, torch future,
  collective or JAX array. Only a tensor subclass is a leaf and has children too. A NumPy view of
  pinned memory adds a leaf that is no node: a tensor over that memory.
- An *atom* is a value such as a number or a string, which holds nothing. The walk skips atoms.
- A *custom container* gives its members through its own code, as a `Mapping` or a pytree node does.
  The members of a built-in container, or of a subclass of one, are read without running such code.
- A *mover* is an object, other than a tensor, with a `to` method that takes a device, such as a
  module. Only the mover knows which of its tensors belong on the CPU, and what else must change.
"""

import dataclasses
import functools
import itertools
import sys
import types
from collections import defaultdict, deque
from collections.abc import Container, Mapping
from typing import Any

import torch

from aiotensor._base import _torch
from aiotensor._base._core import is_plain_data, without_atoms
from aiotensor._trees.arrays import foreign_memory_error, is_foreign_memory, pinned_memory_of
from aiotensor._trees.plans import CONTAINERS, Plan, plan_of

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
COMMON_CONTAINERS = frozenset({list, tuple, dict})

_BARE_TENSORS = frozenset({torch.Tensor})
# Custom containers can make their members on demand, and so go on for ever.
_MAX_CUSTOM_DEPTH = 1000


class Nest:
    """One walk over `root`, without recursion, that visits each object once.

    An ordinary walk is for what the user asked us to wait for or to move. It raises `TypeError` for
    what it cannot search, such as an iterator, for what it cannot wait for, such as CuPy's array,
    and for a root that is neither a leaf nor a nest.

    A `passive` walk is for other values, such as a function's arguments. It differs in these ways:

    - It raises no such `TypeError`.
    - If a custom container has attributes, it reads those instead of the members.
    - It passes over the streams, events, fences and futures that it finds in attributes.
    - It does not look inside an exception.

    With `opens_parameters`, a plain `Parameter` has its attributes for children, as a subclass has.

    Attributes:
        nodes: By id. This also keeps alive the nodes that were made on demand, so no id is reused.
        children: By the parent's id.
        movers: By id.
        is_simple: Whether it has only plain tensors, in holders that are no more than their
            children, such as a dict, a dataclass or a `ModelOutput`.
    """

    __slots__ = ("children", "is_simple", "leaves", "movers", "nodes", "passive", "root")

    def __init__(self, root: Any, *, passive: bool = False, opens_parameters: bool = False) -> None:
        self.root = root
        self.passive = passive
        self.leaves: list[Any] = []
        self.nodes: dict[int, Any] = {}
        self.children: dict[int, list[Any]] = {}
        self.movers: dict[int, Any] = {}
        self.is_simple = True
        plain = _BARE_TENSORS if opens_parameters else PLAIN_TENSORS
        if type(root) in plain:  # the usual case
            self.leaves.append(root)
            self.nodes[id(root)] = root
        elif type(root) in COMMON_CONTAINERS and self._add_if_flat(
            root, without_atoms(root), plain
        ):
            self.nodes[id(root)] = root
        elif not (passive and type(root) in ATOMS):
            self._walk(plain)
            if not self.leaves and not passive:
                _require_container(root)

    @property
    def has_a_module(self) -> bool:
        return any(issubclass(type(node), torch.nn.Module) for node in self.nodes.values())

    @property
    def tensors(self) -> list[torch.Tensor]:
        if self.is_simple:
            return self.leaves.copy()
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def array_memory(self) -> list[torch.Tensor]:
        """The leaves that stand for NumPy's views of pinned memory."""
        return [] if self.is_simple else [x for x in self.leaves if id(x) not in self.nodes]

    @property
    def outer_tensors(self) -> list[torch.Tensor]:
        """The tensors, without those that are found only inside a tensor subclass."""
        tensors = self.tensors
        if self.is_simple or PLAIN_TENSORS.issuperset(map(type, tensors)):
            return tensors
        ids = set(map(id, tensors))
        return [node for key, node in self.reach([self.root], ids).items() if key in ids]

    def reach(self, roots: list[Any], closed: Container[int] = ()) -> dict[int, Any]:
        """Returns `roots` and the nodes beneath them, by id and in order.

        It does not go beneath a node whose id is in `closed`.
        """
        reached: dict[int, Any] = {}
        stack = roots[::-1]
        while stack:
            node = stack.pop()
            if id(node) not in reached:
                reached[id(node)] = node
                if id(node) not in closed:
                    stack += reversed(self.children.get(id(node), ()))
        return reached

    def _walk(self, plain: frozenset[type]) -> None:
        nodes, leaves = self.nodes, self.leaves
        # Each node comes with the number of custom containers above it, and with whether the path
        # to it goes through an attribute.
        stack: list[tuple[Any, int, bool]] = [(self.root, 0, False)]
        attrs: list[object]
        while stack:
            node, depth, in_attribute = stack.pop()
            if id(node) in nodes:
                continue
            nodes[id(node)] = node
            cls = type(node)
            if cls in plain:
                leaves.append(node)
                continue
            if cls in COMMON_CONTAINERS:
                if is_plain_data(node):
                    continue
                members, attrs = without_atoms(node), []
            else:
                plan = plan_of(cls)
                members, attrs = self._visit(node, plan, in_attribute)
                depth += bool(members) and plan.base is object
                if depth > _MAX_CUSTOM_DEPTH:
                    raise ValueError(
                        f"{cls.__name__} containers are nested more than {_MAX_CUSTOM_DEPTH} deep: "
                        "pass the tensors in a list instead"
                    )
            if self._add_if_flat(node, members + attrs, plain):
                continue
            self.children[id(node)] = members + attrs
            # Pushed in reverse, so that the members are visited first, and in order.
            stack += [(child, depth, True) for child in reversed(attrs)]
            stack += [(child, depth, in_attribute) for child in reversed(members)]

    def _add_if_flat(self, parent: object, children: list[Any], plain: frozenset[type]) -> bool:
        """If all are plain tensors, does what the walk would do with them, in less time."""
        if not plain.issuperset(map(type, children)):
            return False
        if children:
            self.children[id(parent)] = children
        for tensor in children:
            if (key := id(tensor)) not in self.nodes:
                self.nodes[key] = tensor
                self.leaves.append(tensor)
        return True

    def _visit(self, node: Any, plan: Plan, in_attribute: bool) -> tuple[list[Any], list[Any]]:
        """Notes a leaf or a mover. Returns the node's members and attributes, without atoms."""
        self.is_simple &= plan.is_simple
        if plan.is_leaf or (plan.may_be_array and is_jax_array(node)):
            return [], self._visit_leaf(node, in_attribute)
        if plan.refusal and not (in_attribute or self.passive):
            raise TypeError(plan.refusal)
        if plan.is_opaque or (self.passive and issubclass(type(node), BaseException)):
            return [], []

        by_name = attributes(node)
        if plan.may_be_array or "__cuda_array_interface__" in by_name:
            self._visit_array(node)
        if plan.is_transformers_batch:
            by_name.pop("_encodings", None)  # the tokenizer's record of each text
        attrs = without_atoms(by_name)
        if plan.hides_attributes:
            attrs += without_atoms(_native_attributes(node))
        if plan.to and not (plan.is_transformers_batch and _moves_like_a_dict(attrs)):
            self.movers[id(node)] = node
            self.is_simple = False

        if plan.base not in (object, types.SimpleNamespace):
            return stored_members(node, plan), attrs
        # Asking may be costly: a dataset would load every sample.
        members = [] if self.passive and by_name else without_atoms(_custom_members(node, plan))
        self.is_simple &= not members
        return members, attrs

    def _visit_leaf(self, leaf: Any, in_attribute: bool) -> list[Any]:
        if isinstance(leaf, torch.Tensor):
            if not _is_only_a_holder(leaf):
                self.leaves.append(leaf)
            return without_atoms([*inner_tensors(leaf).values(), *attributes(leaf).values()])
        # An object may keep a future or an event for work that nobody has asked for yet. A wait for
        # that might never end, so it takes an explicit request.
        if not (in_attribute and self.passive) or is_jax_array(leaf):
            self.leaves.append(leaf)
        return []

    def _visit_array(self, node: object) -> None:
        if is_numpy(node):
            if (memory := pinned_memory_of(node)) is not None:
                self.leaves.append(memory)
        elif not self.passive and is_foreign_memory(node) and not Nest(node, passive=True).leaves:
            raise foreign_memory_error(node)  # unless it wraps a tensor, for which we can wait


def _moves_like_a_dict(attrs: list[Any]) -> bool:
    """For a batch of transformers': whether its `to` would move all its tensors, and no more."""
    if len(attrs) != 1 or type(attrs[0]) is not dict:
        return False
    return all(type(x) is torch.Tensor or is_plain_data(x) for x in attrs[0].values())


def _require_container(root: object) -> None:
    """Raises for a root with no leaves, unless it is a container, which may well have none."""
    is_container = (
        isinstance(root, (*CONTAINERS, torch.nn.Module, types.SimpleNamespace))
        or dataclasses.is_dataclass(root)
        or _torch.open_pytree(root) is not None
    )
    if is_container and not plan_of(type(root)).is_opaque:
        return
    name = type(root).__name__
    message = (
        "expected a tensor, or a nest with tensors or other device work in it, but got "
        f"{name}, which holds none"
    )
    if callable(root):
        message += ": call it, and pass its result"
    if name == "ndarray":
        message += ": use torch.from_numpy"
    raise TypeError(message)


def imported_type(module: str, name: str) -> Any:
    """Returns a class of an optional library, for `isinstance`, without importing the library.

    Until the user has imported it, this returns `()`, which matches nothing. The same goes for a
    module that another thread is still importing, and that does not have the class yet.
    """
    return getattr(sys.modules.get(module), name, ())


def is_jax_array(x: object) -> bool:
    return isinstance(x, imported_type("jax", "Array"))


def is_numpy(node: object) -> bool:
    """Whether `node` is a NumPy array, or a row of a structured one, which is a view too."""
    kinds = (imported_type("numpy", "ndarray"), imported_type("numpy", "void"))
    return issubclass(type(node), kinds)


def attributes(node: object) -> dict[str, Any]:
    """Returns what an instance stores in its `__dict__` and its slots, by name."""
    state: Any = object.__getstate__(node)
    if type(state) is tuple:
        in_dict, in_slots = state
        return {**(in_dict or {}), **in_slots}
    return dict(state or {})


def set_attribute(node: object, name: str, value: object) -> None:
    """Stores what `attributes` reads, without running the class's own `__setattr__`."""
    if name in plan_of(type(node)).slots:
        object.__setattr__(node, name, value)
    else:
        vars(node)[name] = value


def inner_tensors(tensor: Any) -> dict[str, Any]:
    """Returns the tensors that a subclass declares it is made of, by the attribute's name."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return {}
    return {name: getattr(tensor, name, None) for name in tensor.__tensor_flatten__()[0]}


def stored_members(node: Any, plan: Plan) -> list[Any]:
    """Reads the members through the built-in base, since a subclass may override `__iter__`."""
    if plan.base in (set, frozenset, deque):
        return without_atoms(list(plan.base.__iter__(node)))
    return without_atoms(node)


def _is_only_a_holder(tensor: Any) -> bool:
    """Whether a subclass refuses to say where it is, as a `ShardedTensor` does."""
    try:
        _ = tensor.is_cpu, tensor.is_xla
    except (RuntimeError, TypeError):
        return bool(attributes(tensor))
    return False


def _custom_members(node: Any, plan: Plan) -> list[object]:
    """Returns the members of a custom container, and none for any other object."""
    if pytree := _torch.open_pytree(node):
        children, _ = pytree
        return children
    if plan.is_custom and isinstance(node, Mapping):
        return list(node.values())
    if plan.is_custom:
        return list(itertools.islice(node, len(node)))  # its iterator may never stop
    if plan.may_be_array and is_numpy(node) and node.dtype == object:
        return node.ravel().tolist()  # type: ignore[no-any-return]
    return []


def _native_attributes(node: Any) -> list[object]:
    """For a type that `hides_attributes`."""
    cls = type(node)
    if issubclass(cls, functools.partial):
        return [node.func, node.args, node.keywords]
    if cls is types.MethodType:
        return [node.__self__]
    if issubclass(cls, defaultdict):
        return [node.default_factory]
    return [*node.parameters(), *node.buffers()]  # of a ScriptModule
