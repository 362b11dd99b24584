"""`map(processes=True)`: results, errors, seeds and shared memory."""

import os
import random
import signal
import threading
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from aiotensor import pipeline
from aiotensor._pipeline.processes import pool
from tests.helpers import PATIENCE, collect, soon

pytestmark = pytest.mark.anyio

Pair = namedtuple("Pair", "first second")


class Tagged(torch.Tensor):
    pass


async def until_the_error(p, kind):
    got = []
    with pytest.raises(kind) as raised:
        async with p as items:
            async for item in items:
                got.append(item)
    return got, raised.value


def children():
    """Zombies too. Linux's per-thread lists can miss the child of a thread that is ending."""
    import psutil  # late, so that a machine without it loses only the tests that need it

    return set(psutil.Process().children())


def shared_bytes():
    """Of this process's arenas, counting only the pages that exist."""
    total, inside = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line.split()[0].endswith(":"):
            inside = "memfd:aiotensor" in line
        elif inside and line.startswith("Rss:"):
            total += int(line.split()[1]) << 10
    return total


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_closure_runs_in_its_own_processes_with_one_thread_each(ordered):
    offset, before = 5, children()
    p = pipeline(range(3000)).map(
        lambda n: (n + offset, os.getpid(), torch.get_num_threads()),
        concurrency=3,
        processes=True,
        ordered=ordered,
    )
    numbers, pids, threads = zip(*await collect(p), strict=True)
    assert list(numbers if ordered else sorted(numbers)) == list(range(5, 3005))
    assert (len(set(pids) - {os.getpid()}), set(threads)) == (3, {1})
    assert children() <= before


def tagged(t):
    t = t.as_subclass(Tagged)
    t.label = "kept"
    return t


VALUES = {
    "tensor": lambda t: t,
    "transposed": lambda t: t.t(),
    "strided": lambda t: t[::2, 1:],
    "bfloat16": lambda t: t.bfloat16(),
    "scalar": lambda t: t[0, 1],
    "empty": lambda t: t[:0],
    "conjugate": lambda t: (t * 1j).conj(),
    "sparse": lambda t: t.to_sparse(),
    "with a gradient": lambda t: t.float().requires_grad_(),
    "subclass": tagged,
    "array": lambda t: t.numpy(),
    "strided array": lambda t: t.numpy()[::2],
}


@pytest.mark.filterwarnings("ignore:.*[Ss]parse invariant")
@pytest.mark.parametrize("rows", [2, 3000])
async def test_tensors_and_arrays_go_there_and_back(rows):
    values = [make(torch.arange(rows * 4).view(rows, 4)) for make in VALUES.values()]
    results = await collect(pipeline(values).map(lambda x: {"x": Pair(x, 1)}, processes=True))
    for name, value, result in zip(VALUES, values, results, strict=True):
        copy = result["x"].first
        assert type(copy) is type(value), name
        torch.testing.assert_close(copy, value, rtol=0, atol=0, msg=name)
        assert getattr(copy, "label", None) == getattr(value, "label", None)
        assert getattr(copy, "requires_grad", None) == getattr(value, "requires_grad", None)


def image(n):
    return torch.full((3, 128, 128), n, dtype=torch.int32)


@pytest.mark.parametrize("limit", [1 << 30, 1 << 20], ids=["roomy", "full"])
@pytest.mark.parametrize("make", [image, lambda n: image(n).numpy()], ids=["tensors", "arrays"])
async def test_a_result_that_is_kept_is_never_overwritten(make, limit, monkeypatch):
    monkeypatch.setattr(pool, "MAX_SHARED", limit)
    kept = {}
    async with pipeline(range(400)).map(make, concurrency=2, processes=True) as items:
        async for n, result in anumerate(items):
            assert result[0, 0, 0] == result[-1, -1, -1] == n
            if n % 7 == 0:
                kept[n] = result[1:, ::2]  # a view, which alone must keep the memory
    assert all((view == n).all() for n, view in kept.items())


async def anumerate(items):
    n = 0
    async for item in items:
        yield n, item
        n += 1


async def test_shared_memory_is_reused_and_then_given_back():
    before, peak = shared_bytes(), 0
    async with pipeline(range(3000)).map(image, concurrency=2, processes=True) as items:
        async for n, result in anumerate(items):
            assert result.sum() == n * result.numel()
            if n % 300 == 0:
                peak = max(peak, shared_bytes() - before)
    assert result.nbytes < peak < 1000 * result.nbytes
    assert result[0, 0, 0] == 2999
    del result
    assert shared_bytes() <= before


ROWS = {
    "tensor": image,
    "tuple": lambda n: (image(n).permute(2, 0, 1), n, str(n)),
    "dict": lambda n: {"x": image(n), "y": torch.tensor(n), "z": np.full(2, n)},
    "named tuple": lambda n: Pair(image(n), [n, image(-n)]),
    "of two sizes": lambda n: (torch.full((3 + n // 10 % 2,), n), n),
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
async def test_rows_for_a_batch_arrive_as_they_were_made(row):
    p = pipeline(range(200)).map(row, concurrency=2, processes=True)
    batches = await collect(p.batch(10, collate=default_collate))
    for number, batch in enumerate(batches):
        expected = default_collate([row(n) for n in range(10 * number, 10 * number + 10)])
        assert type(batch) is type(expected)
        if isinstance(batch, list) and len(batch) == 3:
            assert batch.pop() == expected.pop()
        torch.testing.assert_close(batch, expected, check_stride=True)
    assert len(batches) == 20


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def raise_needs_two():
    raise NeedsTwo("the words", 2)


class CannotBeLoaded:
    def __reduce__(self):
        return int, ("no number",)


FAILURES = {
    "error": (lambda: {}["key"], KeyError, "raised in a worker process:\nTraceback"),
    "unpicklable error": (raise_needs_two, RuntimeError, "NeedsTwo: the words"),
    "unpicklable result": (threading.Lock, TypeError, "while pickling the result, a lock"),
    "unloadable result": (CannotBeLoaded, ValueError, "while unpickling a result"),
}


@pytest.mark.parametrize(("fail", "kind", "words"), FAILURES.values(), ids=FAILURES)
async def test_a_failure_takes_its_items_place_or_is_skipped(fail, kind, words):
    def fn(n):
        return fail() if n == 700 else n

    numbers, skipped = pipeline(range(1000)), []
    got, error = await until_the_error(numbers.map(fn, concurrency=2, processes=True), kind)
    assert got == list(range(700))
    assert words in "\n".join([str(error), *error.__notes__])
    assert "on item 700" in error.__notes__[-1]

    def skip(error, item):
        skipped.append((type(error), item))

    got = await collect(numbers.map(fn, concurrency=2, processes=True, on_error=skip))
    assert (got, skipped) == ([n for n in range(1000) if n != 700], [(kind, 700)])


async def test_an_item_that_cannot_be_pickled_is_named():
    p = pipeline([1, threading.Lock(), 3]).map(str, processes=True)
    got, error = await until_the_error(p, TypeError)
    assert (got, error.__notes__[0]) == (["1"], "while pickling the item, a lock")


async def test_an_earlier_stages_error_and_skips_come_through():
    numbers = pipeline(range(-5, 5)).map(lambda n: 10 // n, on_error=lambda *_: None)
    p = numbers.map(lambda n: [][0] if n == 3 else n).map(abs, concurrency=2, processes=True)
    got, _ = await until_the_error(p, IndexError)
    assert got == [2, 3, 4, 5, 10, 10, 5]


@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os._exit(3), "exited with status 3"),
    ],
)
async def test_a_dead_worker_fails_the_run_with_its_cause_and_item(die, words):
    names = [f"{n}.jpg" for n in range(500)]
    p = pipeline(names).map(
        lambda name: die() if name == "300.jpg" else name,
        concurrency=2,
        processes=True,
        on_error=lambda *_: None,
    )
    got, error = await until_the_error(p, RuntimeError)
    assert got == names[: len(got)]
    assert words in str(error)
    assert "item 300, '300.jpg'" in str(error)


async def test_a_worker_that_is_killed_in_a_large_transfer_fails_the_run():
    def die_halfway(_):
        def send(connection, message, *_):
            os.write(connection.fileno(), message[: len(message) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

        from multiprocessing.connection import Connection

        Connection._send_bytes = lambda self, data: send(self, len(data).to_bytes(4) + data)
        return bytes(100_000)

    _, error = await until_the_error(pipeline([0]).map(die_halfway, processes=True), RuntimeError)
    assert "SIGKILL" in str(error)


async def test_leaving_early_ends_a_worker_that_is_stuck(tmp_path):
    def stick(n):
        (tmp_path / "stuck").touch()
        threading.Event().wait(10 * PATIENCE)

    before = children()
    async with pipeline(range(9)).map(stick, processes=True):
        await soon((tmp_path / "stuck").exists)
    assert children() <= before


async def test_an_item_does_not_wait_for_a_chunk_to_fill():
    def source():
        for n in range(50):
            yield n
            assert answered.acquire(timeout=PATIENCE)

    answered = threading.Semaphore(0)
    async with pipeline(source).map(abs, concurrency=2, processes=True) as items:
        async for _ in items:
            answered.release()
        assert items.stats().stages[1].items == 50


def draws(_):
    return torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()


def drawing(concurrency=2, rank=0, **options):
    numbers = pipeline(range(60)).shard(rank, 2)
    return collect(numbers.map(draws, concurrency=concurrency, processes=True, **options))


def distinct(*runs):
    return len({number for run in runs for item in run for number in item})


async def test_draws_depend_on_the_seed_and_the_item_but_not_on_the_workers():
    first = await drawing(seed=1)
    assert first == await drawing(concurrency=3, seed=1)
    assert distinct(first, await drawing(seed=2), await drawing(rank=1, seed=1)) == 3 * 90


async def test_without_a_seed_torchs_own_decides():
    torch.manual_seed(0)
    first, second = await drawing(), await drawing()
    torch.manual_seed(0)
    assert await drawing() == first
    torch.manual_seed(0)
    assert distinct(first, second, await drawing(rank=1)) == 3 * 90


async def test_two_stages_with_one_seed_draw_differently():
    p = pipeline(range(5)).map(draws, processes=True, seed=0)
    assert distinct(await collect(p.map(lambda x: x + draws(x), processes=True, seed=0))) == 30


async def test_a_process_pool_does_not_repeat_its_draws():
    async def epoch():
        with ProcessPoolExecutor(2) as pool:
            return await collect(pipeline(range(20)).map(draws, concurrency=2, executor=pool))

    assert distinct(await epoch(), await epoch()) == 120


async def coroutine_function(item):
    return item


@pytest.mark.parametrize(
    ("fn", "options", "kind", "advice"),
    [
        (abs, {"seed": 0}, ValueError, "needs processes=True"),
        (abs, {"processes": 4}, TypeError, "concurrency= says how many"),
        (abs, {"processes": True, "seed": 0.5}, TypeError, "seed must be"),
        (coroutine_function, {"processes": True}, TypeError, "leave out processes="),
    ],
)
def test_a_wrong_argument_fails_at_once(fn, options, kind, advice):
    with pytest.raises(kind, match=advice):
        pipeline([]).map(fn, **options)


async def test_it_works_after_cuda_has_started_but_takes_no_device_tensor(route):
    p = pipeline(range(64)).map(image, concurrency=2, processes=True)
    batches = await collect(p.batch(16, collate=torch.stack).to("cuda"))
    assert torch.cat([b.cpu() for b in batches])[:, 2, 5, 7].tolist() == list(range(64))
    _, error = await until_the_error(pipeline(batches).map(len, processes=True), TypeError)
    assert "call to() after map" in str(error)
