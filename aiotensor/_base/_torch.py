"""What we do with private torch names. `_torch_names.py` lists them, and checks that they exist."""

import ctypes
import functools
import pkgutil
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import profiler as _profiler

from aiotensor._base._core import leak
from aiotensor._base._torch_names import COLLECTIVES_MODULE, is_in_use, require, require_name

LIBRARY = torch._C.__file__  # depends on the device's runtime, so its symbols are found through it

Future = torch._C.Future  # what `then` and `get_future` return; torch.futures.Future extends it

is_functional = torch._is_functional_tensor
# `torch.inference_mode(False)`, in a tenth of the time. It turns gradients on, as that does.
outside_inference_mode = functools.partial(torch._C._InferenceMode, False)
negative_view = torch._neg_view  # as `conj()` is for `is_conj()`, this is for `is_neg()`
# `torch.accelerator.current_stream` of an index, less the checks that take most of its time.
current_stream: Callable[[int], torch.Stream] = torch._C._accelerator_getStream
# Takes a device's index, and gives its stream's `stream_id`, `device_index` and `device_type`.
# A build without CUDA lacks it, and has no CUDA tensor to call it for.
current_cuda_stream: Any = getattr(torch._C, "_cuda_getCurrentStream", None)

WORKS = (torch.distributed.Work,) if torch.distributed.is_available() else ()


def is_xla(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.is_xla  # type: ignore[attr-defined]


def collective_type() -> Any:
    """`AsyncCollectiveTensor` if the user has imported it, and else what matches nothing."""
    if WORKS and torch.distributed.is_initialized():  # or no such tensor can be pending
        is_in_use("a functional collective", COLLECTIVES_MODULE)
    return getattr(sys.modules.get(COLLECTIVES_MODULE), "AsyncCollectiveTensor", ())


def work_result_name(code: int) -> str:
    """Of the value of `Work.get_future_result()`: SUCCESS, TIMEOUT, COMM_ERROR or UNKNOWN."""
    require("a collective's result")
    return str(torch._C._distributed_c10d.WorkResult(int(code)).name)  # type: ignore[attr-defined]


def up_to_date(tensor: torch.Tensor) -> torch.Tensor:
    """Replays onto a functional tensor the changes to its base. Gives what holds its data."""
    while is_functional(tensor):
        torch._functionalize_sync(tensor)
        if is_xla(tensor):  # torch_xla wants the wrapper
            break
        tensor = torch._from_functional_tensor(tensor)
    return tensor


class WeakStorage:
    """`weakref.ref`, for a storage that another thread may free.

    In torch 2.9, Python's own reference gives an object that does not keep its memory.
    """

    __slots__ = ("__del__", "_cdata")  # a built-in finalizer cannot lose a Ctrl-C

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._cdata = storage._weak_ref()
        self.__del__ = functools.partial(torch.UntypedStorage._free_weak_ref, self._cdata)

    def __call__(self) -> torch.UntypedStorage | None:
        return torch.UntypedStorage._new_with_weak_ptr(self._cdata)


def leak_storage(reference: "weakref.ref[torch.UntypedStorage]") -> None:
    """Makes sure that a storage is never freed, unless another thread is freeing it already."""
    if (storage := reference()) is not None:
        storage._fix_weakref()  # type: ignore[attr-defined]  # see `WeakStorage`
        leak(storage)


def has_context(device_type: str, index: int) -> bool:
    """Whether the process has used the device. Asking does not start it."""
    if device_type != "cuda":
        return True
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


def select_device(index: int) -> None:
    """Makes a device current without starting it, which torch's public setters would."""
    torch._C._accelerator_maybeExchangeDevice(index)


def default_stream(like: torch.Stream) -> torch.Stream:
    """The stream with id 0 on the same device. Not every device's module has a function for it."""
    return torch.Stream(stream_id=0, device_index=like.device_index, device_type=like.device_type)


def is_pinned(tensor: torch.Tensor) -> bool:
    """`is_pinned` that does not ask a subclass, which may not implement it."""
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided:
        return tensor.is_pinned()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        try:
            return tensor.is_pinned()
        except RuntimeError:  # it has no storage of its own
            return False


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class carries out torch's operators itself, as a `DTensor` does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_hooks(tensor: torch.Tensor) -> bool:
    """Whether it has any from `register_hook` or `register_post_accumulate_grad_hook`."""
    with torch._C.DisableTorchFunction():
        return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def as_class(
    tensor: torch.Tensor, cls: type[torch.Tensor], *, requires_grad: bool = False
) -> torch.Tensor:
    """Returns a new leaf of class `cls` over the same memory. No code of either class runs."""
    with torch._C.DisableTorchFunction():
        return torch.Tensor._make_subclass(cls, tensor, requires_grad)


def open_pytree(node: object) -> tuple[list[Any], Callable[[Iterable[Any]], Any]] | None:
    """The children of a registered pytree node, and a function that makes one from others."""
    entry = torch.utils._pytree.SUPPORTED_NODES.get(type(node))
    if entry is None:
        return None
    children, context = entry.flatten_fn(node)
    return list(children), lambda new: entry.unflatten_fn(list(new), context)


def memory_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Plain tensors over the storages that `tensor` itself owns. A wrapper subclass owns none."""
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized:
        return [tensor]
    with torch._C.DisableTorchFunction():
        if tensor.layout is torch.sparse_coo:
            return [tensor._indices(), tensor._values()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        try:
            storage = tensor.untyped_storage()
            owned = storage.data_ptr() != 0
        except RuntimeError:
            return []
    return [torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)] if owned else []


def stop_loader(iterator: Any) -> None:
    """Ends a DataLoader's worker processes now, and not when the last traceback lets go of them."""
    if not any(cls.__module__.startswith("torch.utils.data") for cls in type(iterator).__mro__):
        return
    require("a DataLoader in a pipeline")
    kind = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    if isinstance(iterator, kind) and not iterator._persistent_workers:
        iterator._shutdown_workers()


def set_worker_info(worker_id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """In a worker process: sets what `torch.utils.data.get_worker_info` answers."""
    require("a pipeline's worker process")
    require("collating")
    utils = torch.utils.data._utils
    utils.worker._worker_info = utils.worker.WorkerInfo(
        id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset
    )
    # Seeing that, `default_collate` would stack into /dev/shm, which only a DataLoader has use for.
    functions = utils.collate.default_collate_fn_map
    if functions[torch.Tensor] is utils.collate.collate_tensor_fn:
        functions[torch.Tensor] = _stack_privately


def _stack_privately(column: Any, *, collate_fn_map: Any = None) -> Any:
    if column[0].layout is torch.strided and not column[0].is_nested:
        return torch.stack(column)
    return torch.utils.data._utils.collate.collate_tensor_fn(column, collate_fn_map=collate_fn_map)


def store_of(group: Any) -> Any:
    """The key-value store that a process group's ranks share, under the group's own prefix."""
    require("a pipeline on several ranks")
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def default_collate_with(stack: Callable[[Any], Any], items: list[Any]) -> Any:
    """`default_collate(items)`, but with `stack` for each column of tensors."""
    require("collating")
    module = torch.utils.data._utils.collate
    usual = module.default_collate_fn_map

    def collate_as_usual(fn: Any, column: Any, collate_fn_map: object) -> Any:
        """A user's own entry may collate tensors and then read them."""
        return fn(column, collate_fn_map=usual)

    functions: Any = {kind: functools.partial(collate_as_usual, fn) for kind, fn in usual.items()}
    if usual[torch.Tensor] is module.collate_tensor_fn:
        functions[torch.Tensor] = lambda column, collate_fn_map: stack(column)
        for kind, fn in usual.items():
            if fn is module.collate_numpy_array_fn:  # which makes tensors, and collates those
                functions[kind] = fn
    return module.collate(items, collate_fn_map=functions)


def add_trace_callback(kind: str, callback: Callable[..., None]) -> None:
    """For good: torch cannot remove one."""
    require("tracing")
    register = f"torch.cuda._gpu_trace:register_callback_for_{kind}"
    require_name("tracing", register)
    pkgutil.resolve_name(register)(callback)


@functools.cache
def start_tracing() -> Callable[[bool], None]:
    """Turns on torch's CUDA tracing, and gives a switch for it, which torch does not offer.

    The switch does nothing if its flag cannot be found, or someone else had turned tracing on.
    """
    require("tracing")
    try:
        flag = ctypes.c_bool.in_dll(ctypes.CDLL(LIBRARY), "_ZN3c104impl8GPUTrace9haveStateE")
    except (OSError, ValueError):
        flag = ctypes.c_bool()
    if flag.value:
        flag = ctypes.c_bool()
    torch._C._activate_gpu_trace()
    return functools.partial(setattr, flag, "value")


def set_sync_debug_mode(mode: int) -> int:
    """Without starting CUDA, which the public setter would. Returns the previous mode."""
    require("detect_blocking")
    previous = torch._C._cuda_get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch._C._cuda_set_sync_debug_mode(mode)
    return previous


def silent_synchronizers() -> list[tuple[object, str]]:
    """The functions that the sync debug mode misses, by their owner and name."""
    native = [(torch._C, name) for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice")]
    return [(torch.cuda.Event, "synchronize"), *native]


def is_profiling() -> bool:
    return _profiler._is_profiler_enabled


def enter_profiler(name: str) -> Callable[[], object]:
    """Starts a span in torch's profiler, if that is on. Returns what ends it."""
    if not is_profiling():
        return lambda: None
    span = _profiler.record_function(name)
    span.__enter__()
    return lambda: span.__exit__(None, None, None)


def version(tensor: torch.Tensor) -> int:
    """Rises with each change in place."""
    return tensor._version


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Of those that have one, which an inference tensor has not. No subclass's code runs."""
    with torch._C.DisableTorchFunction():
        return [tensor._version for tensor in tensors if not tensor.is_inference()]


def version_owner(tensor: torch.Tensor) -> int:
    """Tensors with the same one share a version. Those that only share a storage may not."""
    return int(base_of(tensor)._cdata)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def owns_memory(tensor: torch.Tensor) -> bool:
    """torch cannot resize memory that is not its own. Nor can it resize some pinned memory."""
    return tensor.untyped_storage().resizable() or is_pinned(tensor)


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether anything but this tensor may reach its memory. If it errs, it says True."""
    with torch._C.DisableTorchFunction():
        return not owns_memory(tensor) or _holders(tensor) not in _sole_holders()


def _holders(tensor: torch.Tensor) -> tuple[int, int]:
    """How many refer to the tensor's storage, and to the tensor of which it is a view."""
    users = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return users, 0 if tensor._base is None else sys.getrefcount(tensor._base)


@functools.cache
def _sole_holders() -> list[tuple[int, int]]:
    """The counts differ between versions, so we take them from a new tensor and a new view."""
    with torch.inference_mode(False):
        return [_holders(torch.empty(2, device="cpu")), _holders(torch.empty(2, device="cpu")[1:])]


def bytes_of(tensor: torch.Tensor) -> bytes:
    """All of a CPU tensor's storage. It needs no NumPy."""
    storage = tensor.untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def autograd_sequence_number() -> int:
    """The same for everything that one op saves."""
    require("offload")
    return torch._C._autograd._get_sequence_nr()
