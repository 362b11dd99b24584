"""Every private name that we use of torch's CUDA graph trees, behind `mode="reduce-overhead"`.

A tree manager owns the graphs that one thread has recorded on one device, and their memory.
tests/workers/test_graphs.py checks each name.
"""

import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

import torch

from aiotensor._base import _core


class TreeManager(Protocol):
    device_index: int
    current_node: Any


def trees_module() -> ModuleType | None:
    """None until torch has imported it, which it does when it first compiles for graphs."""
    module = sys.modules.get("torch._inductor.cudagraph_trees")
    return module if hasattr(module, "CUDAGraphTreeManager") else None


@functools.cache
def install(trees: Any, before_run: Callable[[TreeManager], None]) -> None:
    """For the whole process: calls `before_run(manager)` before any graph is run or recorded."""
    run = trees.CUDAGraphTreeManager._run

    @functools.wraps(run)
    def announced_run(manager: TreeManager, *args: object, **kwargs: object) -> object:
        before_run(manager)
        return run(manager, *args, **kwargs)

    trees.CUDAGraphTreeManager._run = announced_run
    if not hasattr(trees, "_initialize_tls"):
        _allow_any_thread(trees)


def _allow_any_thread(trees: Any) -> None:
    """Older torch asserts on any thread but the one that imported the module."""
    get_obj = trees.get_obj

    def get_or_make(local: threading.local, name: str) -> object:
        if not hasattr(local, name) and not torch._C._is_key_in_tls(name):
            local.tree_manager_containers = {}
            local.tree_manager_locks = defaultdict(threading.Lock)
            for key, value in vars(local).items():
                _core.leak(value)  # older torch gives up a reference that it never took
                torch._C._stash_obj_in_tls(key, value)  # which autograd's threads inherit
        return get_obj(local, name)

    trees.get_obj = get_or_make


def this_threads_managers(trees: Any) -> list[TreeManager]:
    containers = getattr(trees.local, "tree_manager_containers", {}).values()
    return [container.tree_manager for container in containers if container.tree_manager]


def output_addresses(manager: TreeManager) -> set[int]:
    """The addresses of the storages that the manager's next run will overwrite."""
    if manager.current_node is None:
        return set()
    return {storage.data_ptr() for storage in manager.current_node.path_live_weakrefs()}
