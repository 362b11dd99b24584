"""What every back end promises."""

import asyncio
import atexit
import sys
import threading

import pytest
import torch

from aiotensor import fence, on_ready_callback, on_ready_event, ready
from tests.backends.kinds import KINDS
from tests.backends.peer import Peer
from tests.helpers import PATIENCE, turns

pytestmark = pytest.mark.anyio

MARKS = {"Cuda": pytest.mark.cuda, "Xla": pytest.mark.xla}


@pytest.fixture(params=[pytest.param(name, marks=MARKS.get(name, ())) for name in KINDS])
def name(request):
    return request.param


@pytest.fixture
def work(name, idle_peer):
    work = KINDS[name](idle_peer)
    yield work
    work.release()
    fence(work.x).wait(PATIENCE)


async def test_it_is_never_early_and_the_loop_stays_live(work, spawn):
    waiter = spawn(ready({"x": work.x}))
    await turns(100)
    assert not waiter.done
    work.release()
    assert (await waiter)["x"] is work.x
    assert work.value() == [3, 3]
    assert await ready(work.x) is work.x


async def test_cancelling_one_waiter_harms_no_other(work, spawn):
    first, second = spawn(ready(work.x)), spawn(ready(work.x))
    await turns()
    await first.cancel()
    assert not second.done
    work.release()
    await second
    assert work.value() == [3, 3]


def test_callbacks_need_no_loop(work):
    seen, called = [], threading.Event()
    on_ready_callback(work.x, lambda x: (seen.append(x), called.set()))
    event = on_ready_event(work.x)
    assert not (seen or event.is_set())
    work.release()
    assert called.wait(PATIENCE) and event.wait(PATIENCE)
    assert (seen[0] is work.x, work.value()) == (True, [3, 3])


def fail_with_waiters(name):
    async def main():
        work = KINDS[name](Peer(), fails=True)
        waits = [ready(work.x), ready([torch.ones(1), work.x])]
        on_ready_callback(work.x, lambda _: print("called"), on_error=lambda _: told.set())
        work.release()
        errors = await asyncio.gather(*waits, return_exceptions=True)
        errors += await asyncio.gather(ready(work.x), return_exceptions=True)
        assert [isinstance(error, RuntimeError) for error in errors] == [True] * 3, errors
        work.peer.close()

    told = threading.Event()
    asyncio.run(main())
    assert told.wait(PATIENCE)


def test_a_failure_reaches_every_waiter(name, child):
    assert "called" not in child(fail_with_waiters, name, quiet=False).stdout


def exit_with_work_pending(name):
    async def main():
        work = KINDS[name](Peer())
        waiter = asyncio.ensure_future(ready(work.x))
        on_ready_event(work.x)
        await turns()
        assert not waiter.done()
        if name in ("Collective", "CollectiveFuture", "Functional", "Jax"):
            # The exit waits for their work, so it ends while the interpreter does.
            (timer := threading.Timer(0.05, work.release)).daemon = True
            timer.start()
            atexit.register(timer.join)
        if name == "Jax":
            # Its gate is Python code on a thread of JAX's, which would abort if it ran any later.
            atexit.register(work.x.block_until_ready)

    asyncio.run(main())
    sys.exit(7)


def test_exit_with_work_pending(name, child):
    assert "terminate" not in child(exit_with_work_pending, name, status=7, quiet=False).stderr


async def test_a_nest_of_every_kind_is_awaited_as_one(idle_peer, spawn):
    names = ["Future", "Receive", "Jax"] + ["Cuda"] * torch.cuda.is_available()
    works = [KINDS[name](idle_peer) for name in names]
    waiter = spawn(ready([work.x for work in works]))
    for work in works:
        await turns(20)
        assert not waiter.done
        work.release()
        await ready(work.x)
    await waiter
    assert [work.value() for work in works] == [[3, 3]] * len(works)
