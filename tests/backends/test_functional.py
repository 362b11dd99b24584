"""Functional tensors on plain torch. test_xla.py has them on XLA."""

import contextlib

import pytest
import torch

from aiotensor import ready, to_device, to_host, tolist
from tests.helpers import full, still_waiting

pytestmark = pytest.mark.anyio


@contextlib.contextmanager
def functionalizing():
    torch._enable_functionalization(reapply_views=True)
    try:
        yield
    finally:
        torch._disable_functionalization()


def stale_view(device, size=4):
    base, new = torch._to_functional_tensor(full(1, size, device)), full(2, size, device)
    with functionalizing():
        view = base[:-1]
        base.fill_(2) if device == "cpu" else base.copy_(torch._to_functional_tensor(new))
    assert torch._from_functional_tensor(view).cpu()[0] == 1
    return view


@pytest.mark.parametrize("wait", [ready, to_host])
async def test_a_view_of_a_changed_base_is_brought_up_to_date(wait):
    [view] = await wait([stale_view("cpu")])
    assert torch._from_functional_tensor(view).tolist() == [2] * 3


@pytest.mark.parametrize("size", [4, 1 << 19])
async def test_on_a_device(size, hold, spawn):
    views = [stale_view("cuda", size) for _ in range(2)]
    gate = hold()
    waiter = spawn(ready(views[0]))
    assert await still_waiting(waiter)
    gate.open()
    assert torch._from_functional_tensor(await waiter).cpu()[0] == 2
    assert (await to_host(views[1])).unique().tolist() == [2]
    assert await tolist((await to_device(stale_view("cpu", size), "cuda"))[:2]) == [2, 2]


async def test_only_functional_tensors_are_synced(monkeypatch):
    synced, view = [], stale_view("cpu")
    monkeypatch.setattr(torch, "_functionalize_sync", synced.append)
    await ready([torch.ones(1), torch.nn.Linear(1, 1), view])
    assert list(map(id, synced)) == [id(view)]
