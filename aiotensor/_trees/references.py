"""Closures and weak references, which point at objects without owning them.

A walk does not look inside such a *reference*, so a tensor that only a closure holds is not moved.
But if a reference points at a node that is copied, the reference is copied too, and pointed at the
copy. Otherwise `self.forward = lambda x: self.net(x)` would run the original module.
"""

import contextlib
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from aiotensor._base._core import is_plain_data
from aiotensor._trees.nest import WEAK_REFERENCES, built_in_items

_LruCache: Any = type(functools.lru_cache(print))

REFERENCES: tuple[type, ...] = (
    types.FunctionType,
    types.CellType,
    types.MethodType,
    types.BuiltinMethodType,
    _LruCache,
    *WEAK_REFERENCES,
)
_CONTAINERS = (list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict)


def targets(node: Any) -> list[object]:
    """Returns what a reference, a partial or a built-in container points at, and else nothing."""
    cls = type(node)
    if cls is types.FunctionType:
        cells = node.__closure__ or ()
        return [*cells, node.__defaults__, node.__kwdefaults__, *vars(node).values()]
    if cls is types.CellType:
        with contextlib.suppress(ValueError):  # its variable has no value yet
            return [node.cell_contents]
    if cls is types.MethodType:
        return [node.__func__, node.__self__]
    if cls is types.BuiltinMethodType:
        return [node.__self__]
    if cls is _LruCache:
        return [node.__wrapped__]
    if cls is functools.partial:
        return [node.func, node.args, node.keywords]
    if issubclass(cls, WEAK_REFERENCES):
        return [_referent(node)]
    if cls in _CONTAINERS and not is_plain_data(node):
        return built_in_items(node)
    return []


def _referent(reference: Any) -> object:
    """Returns the object of a weak reference, or None if that has died."""
    if issubclass(type(reference), weakref.ref):
        return weakref.ref.__call__(reference)  # for a `WeakMethod`, the method's object
    try:
        # A proxy has no accessor, but it hands out the bound methods of its object.
        return getattr(reference.__repr__, "__self__", None)
    except ReferenceError:
        return None


def copy_reference(node: Any, copy: Callable[[Any], Any], copies: dict[int, object]) -> object:
    """Returns a reference like `node` to the `copy` of its targets, or None if none can be made.

    A function may refer to itself. So a cell or a function is put in `copies`, under the original's
    id, before its targets are copied.
    """
    cls = type(node)
    if cls is types.CellType:
        cell = copies[id(node)] = types.CellType()
        cell.cell_contents = copy(node.cell_contents)
        return cell
    if cls is types.FunctionType:
        return _copy_function(node, copy, copies)
    if cls is types.MethodType:
        return types.MethodType(copy(node.__func__), copy(node.__self__))
    if cls is types.BuiltinMethodType:
        return getattr(copy(node.__self__), node.__name__)
    if cls is _LruCache:  # the new cache is empty, so it is not stale
        return functools.lru_cache(**node.cache_parameters())(copy(node.__wrapped__))
    if cls in weakref.ProxyTypes:
        return weakref.proxy(copy(_referent(node)))
    if cls is weakref.WeakMethod:
        method = node()
        return weakref.WeakMethod(types.MethodType(method.__func__, copy(method.__self__)))
    if cls is weakref.ref:
        return weakref.ref(copy(node()), copy(node.__callback__))
    if cls is weakref.KeyedRef:  # an entry of a `WeakValueDictionary`
        return cls(copy(node()), copy(node.__callback__), copy(node.key))
    return None


def _copy_function(node: Any, copy: Callable[[Any], Any], copies: dict[int, object]) -> object:
    cells = tuple(map(copy, node.__closure__ or ()))
    if id(node) in copies:  # a cell led back to the function
        return copies[id(node)]
    function = types.FunctionType(node.__code__, node.__globals__, closure=cells)
    copies[id(node)] = function
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(function, name, getattr(node, name))
    function.__defaults__ = copy(node.__defaults__)
    function.__kwdefaults__ = copy(node.__kwdefaults__)
    vars(function).update({name: copy(value) for name, value in vars(node).items()})
    return function
