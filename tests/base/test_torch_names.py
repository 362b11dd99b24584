"""If a torch upgrade moves a private name, it shows here."""

import importlib.util
import re

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from aiotensor._base import _torch, _torch_modes, _torch_names
from tests.children import ROOT


def test_no_other_module_uses_a_private_torch_name():
    private = re.compile(r"torch(\.\w+)*\._(?!_)|from torch\S* import _")
    users = [p.name for p in (ROOT / "aiotensor").rglob("*.py") if private.search(p.read_text())]
    assert all(name.startswith("_torch") for name in users), users
    users = [p.name for p in (ROOT / "aiotensor").rglob("*.py") if "_XLAC" in p.read_text()]
    assert sorted(users) == ["_torch_names.py", "_torch_xla.py"]


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")  # as the compiler is imported
@pytest.mark.parametrize("feature", _torch_names.NAMES)
def test_this_torch_has_every_name(feature):
    if feature in ("CUDA", "detect_blocking") and not torch.backends.cuda.is_built():
        pytest.skip("only a build with CUDA has them")
    if feature == "XLA" and importlib.util.find_spec("torch_xla") is None:
        pytest.skip("torch_xla is not installed")
    _torch_names.require(feature)


def test_every_private_name_that_we_use_is_listed():
    listed = set(re.findall(r"\w+", str(_torch_names.NAMES))) | {"_gpu_trace"}
    private = re.compile(r"(?<!aiotensor)(?<!\._base)\.(_[a-zA-Z]\w*)")
    not_torchs = {"_getframe"}
    for path in (ROOT / "aiotensor/_base").glob("_torch*.py"):
        if path.name != "_torch_names.py":
            assert set(private.findall(path.read_text())) - listed - not_torchs == set(), path


def test_futures_and_function_modes():
    assert isinstance(torch.futures.Future().then(print), _torch.Future)
    assert not _torch_modes.has_function_modes()
    with torch.device("meta"):
        assert _torch_modes.has_function_modes()


def test_the_results_of_a_collective():
    assert [_torch.work_result_name(code) for code in range(3)] == [
        "SUCCESS",
        "TIMEOUT",
        "COMM_ERROR",
    ]


def test_wrappers_and_changes_of_class():
    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError("the class's own code ran")

    t = torch.ones(2)
    strict = _torch.as_class(t, Strict)
    plain = _torch.as_class(strict, torch.Tensor, requires_grad=True)
    assert (type(strict), type(plain)) == (Strict, torch.Tensor)
    assert (plain.data_ptr(), plain.is_leaf, plain.requires_grad) == (t.data_ptr(), True, True)
    kinds = [t, torch.nn.Parameter(t), strict, TwoTensor(t, t)]
    assert list(map(_torch.is_wrapper, kinds)) == [False, False, False, True]


def test_who_shares_a_tensors_memory():
    kept = torch.ones(2)
    shared = [kept[1:], kept.detach(), torch.frombuffer(bytearray(2), dtype=torch.uint8)]
    own = [torch.ones(2), torch.ones(2)[1:]]
    assert list(map(_torch.shares_memory, shared + own)) == [True] * 3 + [False] * 2


def test_hooks_versions_and_negative_views():
    t = torch.ones(1, requires_grad=True)
    assert not _torch.has_hooks(t)
    t.register_hook(print)
    assert _torch.has_hooks(t)
    with torch.inference_mode():
        uncounted = torch.ones(1)
    assert _torch.versions([uncounted, torch.ones(1).add_(1)]) == [1]
    assert _torch.negative_view(t).is_neg()


def test_worker_info(monkeypatch):
    utils = torch.utils.data._utils
    monkeypatch.setattr(utils.worker, "_worker_info", None)
    monkeypatch.setitem(
        utils.collate.default_collate_fn_map, torch.Tensor, utils.collate.collate_tensor_fn
    )
    _torch.set_worker_info(1, 2, 3, "data")
    info = torch.utils.data.get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "data")
    assert not torch.utils.data.default_collate([torch.ones(1)]).is_shared()


def test_pytrees():
    children, make = _torch.open_pytree({"a": 1})
    assert (children, make([2]), _torch.open_pytree(object())) == ([1], {"a": 2}, None)


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
def test_the_memory_of_each_layout():
    t = torch.eye(2)
    tagged = t.as_subclass(type("Tagged", (torch.Tensor,), {}))
    kinds = [t, tagged, t.to_sparse(), t.to_sparse_csr(), t.to_sparse_csc(), TwoTensor(t, t)]
    assert [len(_torch.memory_of(kind)) for kind in kinds] == [1, 1, 2, 3, 3, 0]
    assert not any(map(_torch.is_pinned, kinds))


@pytest.mark.two_devices
def test_devices():
    assert _torch.is_pinned(torch.nn.Parameter(torch.ones(1).pin_memory()))
    torch.ones(1, device="cuda:0")
    assert _torch.has_context("cuda", 0)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert _torch.current_cuda_stream(0) == (side.stream_id, 0, side.device_type)
        assert _torch.current_stream(0) == torch.accelerator.current_stream(0)
        assert _torch.current_stream(0).stream_id == side.stream_id
    _torch.select_device(1)
    selected = torch.cuda.current_device()
    _torch.select_device(0)
    assert selected == 1


def test_a_weak_storage_gives_one_that_keeps_its_memory():
    tensor = torch.ones(9)
    reference = _torch.WeakStorage(tensor.untyped_storage())
    storage = reference()
    del tensor
    assert torch.empty(0).set_(storage).tolist() == [1] * 9
    del storage
    assert reference() is None
