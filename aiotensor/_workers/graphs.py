"""Keeps the results of a compiled model that replays CUDA graphs from being overwritten.

With `torch.compile(mode="reduce-overhead")`, each call of a model writes into the same buffers. Our
threads start the next call before the last one's caller has read its result. So a result that lives
in those buffers is cloned as soon as the user's function returns.

Models warmed up on one thread share one set of buffers, whichever thread calls them later.
So from its first graph to its clones, a call has the graphs to itself.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from aiotensor._base import _torch, _torch_graphs
from aiotensor._base._torch_graphs import TreeManager
from aiotensor._base.process import per_process
from aiotensor._trees.nest import Nest
from aiotensor._trees.rebuild import rebuild

T = TypeVar("T")


# Held from a call's first graph until its clones are queued. With a lock for each manager, two
# calls that use two managers in opposite orders would deadlock.
_lock = per_process(threading.RLock)


class _Turns:
    """Lets calls use one manager's buffers in turn, on the host and on the device."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._last_use = torch.cuda.Event()  # the next call may be on another stream

    def begin(self) -> None:
        _lock().acquire()
        with contextlib.suppress(torch.AcceleratorError):  # a fault, which the graph will report
            self._last_use.wait(torch.cuda.current_stream(self._device))

    def end(self) -> None:
        try:
            with contextlib.suppress(torch.AcceleratorError):
                self._last_use.record(torch.cuda.current_stream(self._device))
        finally:
            _lock().release()


_turns = weakref.WeakKeyDictionary[TreeManager, _Turns]()


class _ThisThread(threading.local):
    used: dict[TreeManager, _Turns] | None = None  # by the running call, if there is one


_this_thread = _ThisThread()


def call_and_copy_graph_outputs(fn: Callable[[], T]) -> T:
    """Returns `fn()`, with a clone in the place of each tensor that a graph would overwrite."""
    trees = _torch_graphs.trees_module()
    if trees is not None:
        _torch_graphs.install(trees, _take_turn)
    used = _this_thread.used = {}
    try:
        result = fn()
        if trees is None and (trees := _torch_graphs.trees_module()):  # `fn` made torch import it
            _torch_graphs.install(trees, _take_turn)
            for manager in _torch_graphs.this_threads_managers(trees):
                _take_turn(manager)
        return _with_clones(result, list(used)) if used else result
    finally:
        _this_thread.used = None
        for turns in used.values():
            turns.end()


def _take_turn(manager: TreeManager) -> None:
    used = _this_thread.used
    if used is not None and manager not in used:
        turns = _turns.get(manager) or _turns.setdefault(manager, _Turns(manager.device_index))
        turns.begin()
        used[manager] = turns


def _with_clones(result: T, managers: list[TreeManager]) -> T:
    addresses: set[int] = set()
    for manager in managers:
        addresses |= _torch_graphs.output_addresses(manager)

    def is_output(tensor: torch.Tensor) -> bool:
        inside = Nest(tensor, passive=True).tensors  # a subclass may wrap others
        parts = [part for t in inside if t.is_cuda for part in _torch.memory_of(t)]
        return any(part.untyped_storage().data_ptr() in addresses for part in parts)

    nest = Nest(result, passive=True)
    clones = {id(tensor): tensor.clone() for tensor in nest.outer_tensors if is_output(tensor)}
    return rebuild(nest, clones)  # type: ignore[no-any-return]
