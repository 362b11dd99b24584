import contextvars
import queue
import threading
import weakref

import pytest
import torch

from aiotensor import Handle, fence, on_ready_callback, on_ready_event, ready
from aiotensor.backends._streams import MAX_EVENTS
from tests.helpers import PATIENCE, eventually, full, no_gc, other_work

variable = contextvars.ContextVar("variable", default="unset")


class Calls(queue.SimpleQueue):
    def next(self):
        return self.get(timeout=PATIENCE)


def test_a_callback_runs_once_the_work_is_done(hold):
    gate, t, calls = hold(), full(1), Calls()
    handle, event = on_ready_callback(t, calls.put), on_ready_event(t)
    other_work().wait()
    assert calls.empty()
    assert not event.is_set()
    gate.open()
    assert calls.next() is t
    assert event.wait(PATIENCE)
    assert isinstance(handle, Handle)
    assert not handle.cancel()
    assert calls.empty()


def test_it_is_never_inline_and_sees_the_callers_context():
    calls = Calls()

    def register(value):
        variable.set(value)
        on_ready_callback(t, lambda _: calls.put((variable.get(), threading.current_thread())))

    t = torch.ones(1)
    for value in "ab":
        contextvars.copy_context().run(register, value)
    values, threads = zip(calls.next(), calls.next(), strict=True)
    assert values == ("a", "b")
    assert threading.current_thread() not in threads


def test_the_callbacks_of_a_stream_run_in_order(hold):
    gate, t, calls, count = hold(), full(1), Calls(), 3 * MAX_EVENTS
    for i in range(count):
        if i == 2 * MAX_EVENTS:
            gate.open()  # the rest race with the waiter, and some find the stream idle
        on_ready_callback(t, lambda _, i=i: calls.put(i))
    assert [calls.next() for _ in range(count)] == list(range(count))


@pytest.mark.anyio
async def test_a_callback_may_use_cuda_register_and_block(hold):
    t, calls, release = full(5), Calls(), threading.Event()

    def callback(t):
        on_ready_callback(t, lambda _: calls.put("inner"))
        calls.put(fence(t.clone()).wait().tolist())
        release.wait(PATIENCE)

    gate = hold()
    on_ready_callback(t, callback)
    gate.open()
    assert calls.next() == [5] * 4
    torch.cuda._sleep(1_000_000)
    await ready(t)  # neither the stream nor an await is held up
    on_ready_callback(torch.cuda.Stream(), lambda _: calls.put("other stream"))
    assert calls.next() == "other stream"
    release.set()
    assert calls.next() == "inner"


@pytest.mark.parametrize("error", [ValueError("oops"), SystemExit(3)])
def test_one_that_raises_is_logged_and_kills_nothing(error, caplog):
    def fail(_):
        raise error

    t, calls = torch.ones(1), Calls()
    on_ready_callback(t, fail)
    on_ready_callback(t, calls.put)
    assert calls.next() is t
    assert [record.exc_info[1] for record in caplog.records] == [error]
    caplog.clear()


def test_a_failure_goes_to_on_error_or_else_the_log(caplog):
    future, error, calls = torch.futures.Future(), KeyError("lost"), Calls()
    on_ready_callback(future, calls.put)
    on_ready_callback(future, calls.put, on_error=calls.put)
    placed, event = fence(future), on_ready_event(future)
    placed.add_done_callback(calls.put)
    future.set_exception(error)
    assert [calls.next(), calls.next()] == [error, placed]
    assert event.wait(PATIENCE)
    assert [record.exc_info[1] for record in caplog.records] == [error]
    caplog.clear()


def test_a_handle_cancels_once_and_lets_go():
    future, calls = torch.futures.Future(), Calls()

    def callback(_):
        calls.put("cancelled")

    with no_gc():
        alive, handle = weakref.ref(callback), on_ready_callback(future, callback)
        with on_ready_callback(future, callback):
            del callback
        assert [handle.cancel(), handle.cancel()] == [True, False]
        assert alive() is None
    on_ready_callback(future, lambda _: calls.put("kept"))
    future.set_result(None)
    assert calls.next() == "kept"


def test_a_callback_that_is_queued_behind_another_can_be_cancelled():
    t, calls, release = torch.ones(1), Calls(), threading.Event()
    running = on_ready_callback(t, lambda _: (calls.put("first"), release.wait(PATIENCE)))
    queued = on_ready_callback(t, lambda _: calls.put("second"))
    on_ready_callback(t, lambda _: calls.put("third"))
    assert calls.next() == "first"
    assert [running.cancel(), queued.cancel()] == [False, True]
    release.set()
    assert calls.next() == "third"


def test_a_tensor_outlives_its_cancelled_callback(hold):
    with no_gc():
        gate, t = hold(), full(1)
        alive = weakref.ref(t)
        on_ready_callback(t, print).cancel()
        del t
        other_work().wait()
        assert alive() is not None
        gate.open()
        eventually(lambda: alive() is None)


def test_a_callback_that_cannot_work_is_refused(caplog):
    async def later(_):
        pass

    t = torch.ones(1)
    with pytest.raises(TypeError, match="must be a function"):
        on_ready_callback(t, None)
    with pytest.raises(TypeError, match=r"await aiotensor\.ready"):
        on_ready_callback(t, later)
    with pytest.raises(TypeError, match="on_error must be"):
        on_ready_callback(t, print, on_error=3)
    on_ready_callback(t, lambda t: later(t))
    eventually(lambda: caplog.records)
    assert "returned a coroutine" in caplog.text
    caplog.clear()
