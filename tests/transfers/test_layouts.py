"""Any strides, sizes and dtypes arrive right, and no small download launches a kernel."""

import asyncio
import threading

import pytest
import torch

from aiotensor import download, item, to_device, to_host, tolist
from aiotensor._transfers import buffers
from tests.cudasim.gate import Gate
from tests.helpers import PATIENCE, pin_buffer

pytestmark = pytest.mark.anyio

STRIDES = [0, 1, 2, 3, 7, 20_000, 20_001, 60_000, 170_000]


def test_any_view_is_downloaded_right(route):
    from hypothesis import given, settings
    from hypothesis import strategies as st

    host = torch.arange(6_000_000, dtype=torch.int32)
    device = host.cuda()
    dim = st.tuples(st.integers(1, 9), st.sampled_from(STRIDES))

    @given(st.lists(dim, min_size=1, max_size=4), st.integers(0, 5))
    @settings(max_examples=150)
    def check(dims, offset):
        shape, strides = zip(*dims, strict=True)
        expected = host.as_strided(shape, strides, offset)
        copy = download(device.as_strided(shape, strides, offset)).wait(PATIENCE)
        assert torch.equal(copy, expected)
        assert copy.stride() == expected.clone().stride()

    check()


async def test_a_large_view_is_gathered_on_the_device(route, monkeypatch):
    monkeypatch.setattr("aiotensor._transfers.download.copy_values", None)
    logits = torch.arange(8 * 64 * 1000.0).view(8, 64, 1000)
    assert torch.equal(await to_host(logits.cuda()[:, -1]), logits[:, -1])


def take_every_large_buffer():
    torch.zeros(1, device="cuda")
    taken = []
    while buffers.pool()._may_grow(buffers.SLAB_BYTES):
        taken.append(buffers.pool().borrow(buffers.SLAB_BYTES))
    pin_buffer(4)
    assert len(list(filter(None, taken))) > 16


@pytest.mark.cuda
def test_a_burst_of_one_size_does_not_starve_another(child):
    child(take_every_large_buffer)


async def test_conjugate_and_negative_views_are_resolved(route):
    host = torch.tensor([1 + 2j, 3 - 4j])
    device = await to_device(host, "cuda")
    assert await tolist(device.conj()) == [1 - 2j, 3 + 4j]
    assert await tolist(device.conj().imag) == [-2, 4]
    assert await tolist(await to_device(host.conj(), "cuda")) == [1 - 2j, 3 + 4j]


async def test_a_strided_download_works_in_inference_mode_and_under_autograd(route):
    leaf = torch.arange(12.0).view(3, 4).cuda().requires_grad_()
    with torch.inference_mode():
        inferred = to_host(leaf[:, 1])
    tracked = await to_host(leaf[:, 1])
    assert (await inferred).tolist() == tracked.tolist() == [1, 5, 9]
    assert (tracked.requires_grad, tracked._version) == (True, 0)


DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64"]
DTYPES += ["float16", "bfloat16", "float32", "float64", "complex64"]


@pytest.mark.parametrize("dtype", DTYPES)
async def test_numbers_have_torchs_types(dtype, size):
    host = torch.tensor([[0, 1, 100], [-1, 2, 3]]).to(getattr(torch, dtype))
    device = host.cuda()
    assert repr(await tolist(device)) == repr(host.tolist())
    assert repr(await tolist(device[1, 0])) == repr(host[1, 0].tolist())
    assert repr(await item(device[1:, :1])) == repr(host[1, 0].item())


@pytest.mark.parametrize("count", [3, 100, 700])
async def test_many_tensors_of_odd_sizes_keep_their_own_values(count, route):
    lengths = [(0, 1, 3, 1021, 5000)[i % 5] for i in range(count)] + [(1 << 20) + 5] * (count > 100)
    dtypes = [torch.uint8, torch.float64, torch.int16]
    hosts = [torch.randint(99, (n,)).to(dtypes[i % 3]) for i, n in enumerate(lengths)]
    for _ in range(3):  # the first may find no buffer
        there = await to_device(hosts, "cuda")
        assert all(map(torch.equal, hosts, [t.cpu() for t in there]))
        assert all(map(torch.equal, hosts, await to_host(there)))


async def test_a_large_tensor_keeps_every_byte(route):
    host = torch.randint(255, (21 * buffers.SLAB_BYTES + 77,), dtype=torch.uint8)
    device = await to_device(host, "cuda")
    assert torch.equal(device.cpu(), host)
    assert torch.equal(await to_host(device[3:]), host[3:])


def read_views_behind_a_gate():
    async def main():
        host = torch.arange(64 * 4000.0).view(64, 4000)
        device = host.cuda()
        pin_buffer(4096)
        views = [lambda t: t[:, -1], lambda t: t[:, ::3], lambda t: t[:2, :2].t()]
        gate = Gate()
        reads = [to_host(view(device)) for view in views]  # a kernel's first launch would hang
        gate.open()
        for view, read in zip(views, reads, strict=True):
            assert torch.equal(await read, view(host))

    asyncio.run(main())


@pytest.mark.parametrize("route", ["native"], indirect=True)
def test_a_small_strided_download_loads_no_module(route, child, monkeypatch):
    monkeypatch.setenv("CUDA_MODULE_LOADING", "LAZY")
    child(read_views_behind_a_gate)


def pin_from_a_cold_start():
    def spy():
        threads.add(threading.current_thread())
        return real()

    async def main():
        for length in (1, 5000, 1 << 18, 1 << 22):
            assert (await to_host(await to_device(torch.ones(length), "cuda"))).sum() == length

    threads, real, buffers._pin_slab = set(), buffers._pin_slab, spy
    torch.zeros(1, device="cuda")
    asyncio.run(main())
    assert threads
    assert threading.current_thread() not in threads


def test_the_caller_never_pins(route, child):
    child(pin_from_a_cold_start)
