"""Lists the private torch names that the `_torch*.py` modules use, and checks that torch has them.

Another version of torch may have moved one. Going on without it could skip a wait and give a wrong
value, so whatever needs the name raises `ImportError` instead. The names of `aiotensor` and `CUDA`
are checked at import. Those of any other feature are checked as that feature is used.

A name is written `module:attribute`. One that only instances have cannot be looked up beforehand,
so it is written `module:function uses attribute`, with a function of torch's that relies on it.
"""

import functools
import importlib.util
import inspect
import pkgutil
import sys

import torch

OLDEST, NEWEST = (2, 9), (2, 14)  # the versions of torch that we test

COLLECTIVES_MODULE = "torch.distributed._functional_collectives"
TREES_MODULE = "torch._inductor.cudagraph_trees"


def _in(owner: str, names: str) -> list[str]:
    return [owner + name for name in names.split()]


NAMES = {  # by the feature that needs them
    "aiotensor": [
        *_in("torch:", "_is_functional_tensor _from_functional_tensor _functionalize_sync"),
        *_in("torch:", "_neg_view _GLOBAL_DEVICE_CONTEXT UntypedStorage._cdata"),
        *_in("torch:UntypedStorage.", "_fix_weakref _weak_ref _free_weak_ref _new_with_weak_ptr"),
        *_in("torch:Tensor.", "_base _cdata _version _make_subclass _indices _values"),
        *_in("torch:Tensor.", "_backward_hooks _post_accumulate_grad_hooks"),
        *_in("torch._C:", "Future DisableTorchFunction _DisableTorchDispatch _storage_Use_Count"),
        *_in("torch._C:", "_accelerator_getStream _accelerator_maybeExchangeDevice"),
        "torch.autograd.profiler:_is_profiler_enabled",
        "torch.utils._pytree:SUPPORTED_NODES",
        *_in("torch.utils._pytree:NodeDef.", "flatten_fn unflatten_fn"),
        # The modes.
        *_in("torch._C:", "_is_any_autocast_enabled _InferenceMode _get_function_stack_at"),
        *_in("torch._C:", "_len_torch_function_stack _len_torch_dispatch_stack"),
        *_in("torch._C:_dispatch_tls_", "is_dispatch_key_included set_dispatch_key_included"),
        *_in("torch._C:DispatchKey.", "Python PythonTLSSnapshot"),
        "torch._C:_autograd._top_saved_tensors_default_hooks",
        "torch._C:_autograd._push_saved_tensors_default_hooks",
        "torch._C:_autograd._pop_saved_tensors_default_hooks",
        *_in("torch:", "autocast_increment_nesting autocast_decrement_nesting"),
        "torch:autocast.__enter__ uses autocast_increment_nesting",
        "torch:set_default_device uses device_context",
        "torch:set_grad_enabled.__exit__ uses prev",
        "torch.utils._device:DeviceContext.__init__ uses device",
    ],
    "CUDA": [
        *_in("torch._C:_cuda_", "getCurrentStream getCurrentRawStream getDevice hasPrimaryContext"),
        *_in("torch._C:_cuda_", "memoryStats isHistoryEnabled"),
    ],
    "a generator in a worker": [
        *_in("torch:autocast.__exit__ uses ", "prev prev_fastdtype prev_cache_enabled device"),
        *_in("torch.cuda:StreamContext.__exit__ uses ", "src_prev_stream dst_prev_stream stream"),
        "torch.cuda:device.__exit__ uses prev_idx",
        "torch:no_grad.__exit__ uses prev",
        "torch:enable_grad.__exit__ uses prev",
    ],
    "a model compiled for CUDA graphs": [
        *_in(f"{TREES_MODULE}:", "mark_step_begin CUDAGraphNode.path_live_weakrefs"),
        *_in(f"{TREES_MODULE}:CUDAGraphTreeManager.", "_run get_curr_generation"),
        f"{TREES_MODULE}:CUDAGraphTreeManager.user_invoked_mark_step",
        *_in(f"{TREES_MODULE}:CUDAGraphTreeManager.__init__ uses ", "current_node device_index"),
        "torch._dynamo.eval_frame:install_generation_tagging_init",
    ],
    "a model compiled for CUDA graphs on another thread": [
        f"{TREES_MODULE}:get_obj",
        *_in("torch._C:", "_is_key_in_tls _stash_obj_in_tls"),
    ],
    "a functional collective": _in(
        f"{COLLECTIVES_MODULE}:AsyncCollectiveTensor.", "trigger_wait completed elem"
    ),
    "a collective's result": ["torch._C:_distributed_c10d.WorkResult"],
    "a pipeline on several ranks": ["torch.distributed.distributed_c10d:_get_process_group_store"],
    "a DataLoader in a pipeline": [
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers",
        "torch.utils.data.dataloader:_BaseDataLoaderIter.__init__ uses _persistent_workers",
    ],
    "a pipeline's worker process": [
        "torch.utils.data._utils.worker:WorkerInfo",
        "torch.utils.data._utils.worker:get_worker_info uses _worker_info",
    ],
    "collating": _in(
        "torch.utils.data._utils.collate:",
        "collate default_collate_fn_map collate_tensor_fn collate_numpy_array_fn",
    ),
    "tracing": ["torch._C:_activate_gpu_trace"],
    "detect_blocking": [
        *_in("torch._C:_cuda_", "get_sync_debug_mode set_sync_debug_mode synchronize"),
        "torch._C:_accelerator_synchronizeDevice",
    ],
    "offload": ["torch._C:_autograd._get_sequence_nr"],
    "XLA": [
        *_in("torch_xla:_XLAC.", "_check_tensor_need_materialization _unique_id_for_ir_and_data"),
        *_in("torch_xla:_XLAC.", "_get_graph_hash _xla_warm_up_cache _xla_counter_value"),
        *_in("torch_xla:_XLAC.", "_get_tensors_xla_device_data_node _xla_set_default_device"),
        *_in("torch_xla:_XLAC.", "_run_cached_graph _replace_xla_tensor _xla_get_cpu_tensors"),
    ],
}


@functools.cache
def require(feature: str) -> None:
    """Raises unless torch has all the names that `feature` needs. It imports their modules."""
    for name in NAMES[feature]:
        require_name(feature, name)


def require_name(feature: str, name: str) -> None:
    path, _, used = name.partition(" uses ")
    try:
        found = pkgutil.resolve_name(path)
        is_there = not used or used in inspect.unwrap(found).__code__.co_names
    except (AttributeError, ImportError):
        is_there = False
    if not is_there:
        raise moved(feature, f"{used} in {path}" if used else path)


def is_in_use(feature: str, module: str) -> bool:
    """Whether the program has imported `module`, for a feature that can be used only after that.

    If so, it requires the feature's names. Otherwise it requires that the module exists, since one
    that has moved would never seem to be imported.
    """
    if module not in sys.modules:
        _require_module(feature, module)
        return False
    if getattr(sys.modules[module].__spec__, "_initializing", False):  # on this or another thread
        return False
    require(feature)
    return True


@functools.cache
def _require_module(feature: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise moved(feature, module)


def moved(feature: str, name: str) -> ImportError:
    """It is no `RuntimeError`, which could be taken for the device's and passed over."""
    oldest, newest = ("{}.{}".format(*version) for version in (OLDEST, NEWEST))
    return ImportError(
        f"{feature} needs the private {name.replace(':', '.')}, which torch {torch.__version__} "
        f"has moved or changed. aiotensor supports torch {oldest} to {newest}: install one of "
        "those, or a newer aiotensor"
    )


def is_tested() -> bool:
    major, minor = torch.__version__.split(".")[:2]
    return OLDEST <= (int(major), int(minor)) <= NEWEST


require("aiotensor")
if torch.backends.cuda.is_built():
    require("CUDA")
