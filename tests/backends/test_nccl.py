"""NCCL's work: a stand-in that behaves as torch's source says, and one real rank on a real GPU."""

import asyncio
import datetime
import os
import tempfile

import pytest
import torch
import torch.distributed as dist

from aiotensor import fence, ready, tolist
from tests.cudasim.gate import Gate
from tests.helpers import PATIENCE, full, other_work, still_waiting

SUCCESS, TIMEOUT, COMM_ERROR = 0, 1, 2  # c10d::WorkResult


class Coalesced(dist.Work):
    """Its future is finished and empty from the start, and its wait only makes a stream wait."""

    def __init__(self, stream):
        super().__init__()
        self.event, self.waited = stream.record_event(), False
        self.future = torch.futures.Future(devices=[stream.device])
        with torch.cuda.stream(stream):
            self.future.set_result([])

    def get_future(self):
        return self.future

    def is_completed(self):
        return self.event.query()

    def wait(self, timeout=None):
        self.waited = True  # from now on, torch lets the inputs be freed
        self.event.wait()
        return True


class Watched(Coalesced):
    """With the future in which torch's watchdog reports success or failure."""

    def __init__(self, stream):
        super().__init__(stream)
        self.watchdog_result = torch.futures.Future()

    def get_future_result(self):
        return self.watchdog_result


@pytest.mark.anyio
@pytest.mark.parametrize("kind", [Coalesced, Watched])
async def test_coalesced_work_ends_with_its_kernels(kind, hold, spawn):
    gate = hold(side := torch.cuda.Stream())
    waiter = spawn(ready(work := kind(side)))
    assert await still_waiting(waiter)
    await ready(full(1))  # the caller's stream is not held up
    gate.open()
    assert await waiter is work


def test_the_inputs_are_kept_until_the_kernels_have_ended(hold):
    gate = hold(side := torch.cuda.Stream())
    placed = fence(work := Watched(side))
    other_work().wait(PATIENCE)
    assert not work.waited
    gate.open()
    placed.wait(PATIENCE)
    assert work.waited


@pytest.mark.parametrize(("code", "name"), [(TIMEOUT, "TIMEOUT"), (COMM_ERROR, "COMM_ERROR")])
@pytest.mark.parametrize("aborted", [False, True])
def test_a_failure_that_the_watchdog_reports_fails_the_wait(code, name, aborted, hold):
    gate = hold(side := torch.cuda.Stream())
    placed = fence(work := Watched(side))
    work.watchdog_result.set_result(code)
    if aborted:  # which ends the kernels
        gate.open()
    for failed in (placed, fence(work)):
        with pytest.raises(dist.DistBackendError, match=name):
            failed.wait(PATIENCE)


def test_success_is_reported_as_such(route):
    work = Watched(torch.cuda.Stream())
    work.watchdog_result.set_result(SUCCESS)
    assert fence(work).wait(PATIENCE) is work


def test_an_empty_future_of_device_work_is_refused(peer, route):
    on_device = Coalesced(torch.cuda.Stream()).get_future()
    on_host = torch.futures.Future()
    on_host.set_result([])
    with pytest.raises(RuntimeError, match="wait for the Work itself"):
        fence(torch._C.Future.then(on_device, lambda _: [])).wait(PATIENCE)
    assert fence(on_host.then(lambda _: [])).wait(PATIENCE).value() == []


def start_one_rank(timeout=60):
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    dist.init_process_group(
        "nccl",
        store=dist.FileStore(tempfile.mkstemp()[1], 1),
        rank=0,
        world_size=1,
        device_id=torch.device("cuda", 0),
        timeout=datetime.timedelta(seconds=timeout),
    )


def send_to_self(source, target):
    operations = [dist.P2POp(dist.isend, source, 0), dist.P2POp(dist.irecv, target, 0)]
    return dist.batch_isend_irecv(operations)


def gather(source, target):
    return dist.all_gather_into_tensor(target, source, async_op=True)


def gather_in_a_group(source, target):
    with dist._coalescing_manager(device=source.device, async_ops=True) as group:
        dist.all_gather_into_tensor(target, source)
    return group.works


def wait_for_each_kind_of_real_work():
    start_one_rank()
    reader = torch.cuda.Stream()
    for launch in (send_to_self, gather, gather_in_a_group):
        fence(launch(full(1), full(0))).wait(PATIENCE)  # connects, which needs the device
        source, target = full(7), full(0)
        gate = Gate()
        placed = fence(launch(source, target))
        with pytest.raises(TimeoutError):
            placed.wait(0.2)
        gate.open()
        placed.wait(PATIENCE)
        with torch.cuda.stream(reader):
            assert asyncio.run(tolist(target)) == [7] * 4
    dist.destroy_process_group()


def time_out():
    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_DUMP_ON_TIMEOUT="0")
    start_one_rank(timeout=2)
    fence(gather(full(1), full(0))).wait(PATIENCE)
    source, target = full(1), full(0)
    gate = Gate()
    with pytest.raises(dist.DistBackendError, match="TIMEOUT"):
        fence(gather(source, target)).wait(PATIENCE)
    gate.open()
    os._exit(0)  # a group that has timed out cannot be shut down in order


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", [wait_for_each_kind_of_real_work, time_out])
def test_on_a_real_gpu(scenario, child):
    child(scenario, quiet=False)
