"""Copies a nest with some of its tensors replaced. The original is not touched."""

import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import torch

from aiotensor import _torch
from aiotensor._nest import Nest, attributes

# Each comes before its own bases.
_MUTABLE_BASES = (OrderedDict, defaultdict, dict, list, deque, set, types.SimpleNamespace, object)


def rebuild(nest: Nest, replacements: Mapping[int, torch.Tensor]) -> Any:
    """`replacements` is keyed by id. Whatever holds none of them is shared with the original."""
    if not replacements:
        return nest.root
    if id(nest.root) in replacements:
        return replacements[id(nest.root)]
    copier = _Copier(nest, replacements)
    try:
        result = copier.copy(nest.root)
    except RecursionError:
        raise ValueError("this nest is too deep to copy: pass its tensors in a list") from None
    if copier.copied_custom_type:
        _check_replaced(nest, result, replacements)
    return result


class _Copier:
    """Builds instances field by field: `__init__` and `__setattr__` may refuse, or do work."""

    def __init__(self, nest: Nest, replacements: Mapping[int, torch.Tensor]) -> None:
        self.copied_custom_type = False
        self._copies: dict[int, Any] = dict(replacements)
        self._stale = _holders(nest, replacements)

    def copy(self, node: Any) -> Any:
        if id(node) in self._copies:
            return self._copies[id(node)]
        if id(node) not in self._stale:
            return node
        self.copied_custom_type |= type(node) not in (list, tuple, dict)
        # If a cycle led back to an immutable node, the copy made there is the one in use.
        return self._copies.setdefault(id(node), self._make(node))

    def _make(self, node: Any) -> Any:
        cls = type(node)
        if cls is types.MappingProxyType:
            return cls({key: self.copy(value) for key, value in node.items()})
        if cls is types.MethodType:
            return cls(node.__func__, self.copy(node.__self__))
        new: Any
        if isinstance(node, functools.partial):
            new = cls(self.copy(node.func), *self.copy(node.args), **self.copy(node.keywords))
        elif isinstance(node, (tuple, frozenset)):
            base: Any = tuple if isinstance(node, tuple) else frozenset
            items = [self.copy(item) for item in base.__iter__(node)]
            is_struct = hasattr(cls, "n_sequence_fields")  # such as what `torch.max` returns
            new = cls(items) if is_struct else base.__new__(cls, items)
        elif not isinstance(node, (dict, list, deque)) and (tree := _torch.open_pytree(node)):
            return tree[1](map(self.copy, tree[0]))
        else:
            new = self._make_mutable(node)
        for name, value in attributes(node).items():
            if isinstance(getattr(cls, name, None), types.MemberDescriptorType):
                object.__setattr__(new, name, self.copy(value))
            else:
                vars(new)[name] = self.copy(value)
        return new

    def _make_mutable(self, node: Any) -> Any:
        base: Any = next(base for base in _MUTABLE_BASES if isinstance(node, base))
        try:
            new = self._copies[id(node)] = base.__new__(type(node))
        except TypeError:
            raise _cannot_copy(node) from None
        if base is defaultdict:
            defaultdict.__init__(new, self.copy(node.default_factory))
        if isinstance(node, dict):
            for key, value in list(base.items(node)):
                base.__setitem__(new, self.copy(key), self.copy(value))
        elif base is deque:
            deque.__init__(new, map(self.copy, deque.__iter__(node)), node.maxlen)
        elif base is list or base is set:
            base.__init__(new, map(self.copy, base.__iter__(node)))
        return new


def _holders(nest: Nest, replacements: Mapping[int, torch.Tensor]) -> set[int]:
    """The ids of the nodes that must be copied."""
    parents = defaultdict(list)
    todo = list(replacements)
    for parent, children in nest.children.items():
        for child in children:
            parents[id(child)].append(parent)
        if isinstance(nest.nodes[parent], torch.nn.Module):
            # Shared, they would let `eval()` or a new hook on the copy change the original.
            todo += [id(child) for child in children if isinstance(child, (dict, set))]
    stale: set[int] = set()
    while todo:
        if (key := todo.pop()) not in stale:
            stale.add(key)
            todo += parents[key]
    return {key for key in stale if not isinstance(nest.nodes[key], torch.Tensor)}


def _check_replaced(nest: Nest, result: object, replacements: Mapping[int, torch.Tensor]) -> None:
    """A container that keeps its items out of our sight still has the old ones."""
    old = {tensor.device for tensor in nest.tensors if id(tensor) in replacements}
    old -= {new.device for new in replacements.values() if isinstance(new, torch.Tensor)}
    tensors = Nest(result, passive=nest.passive).outer_tensors
    if any(id(t) in replacements or t.device in old for t in tensors):
        raise _cannot_copy(result)


def _cannot_copy(node: object) -> TypeError:
    return TypeError(
        f"cannot make a copy of this {type(node).__name__} with its tensors moved: pass them in a "
        "list or dict, or register the class that holds them as a pytree node"
    )
