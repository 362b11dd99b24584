"""Operations on three threads, each of which opens one loop after another and disturbs its tasks.

The seed fixes what each task tries. How the threads interleave is left to chance.
"""

import asyncio
import collections
import concurrent.futures
import ctypes
import faulthandler
import gc
import itertools
import logging
import multiprocessing
import random
import sys
import threading
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anyio
import torch
import uvloop

import aiotensor
from aiotensor._transfers.buffers import MAX_PINNED
from tests.cudasim import SIMULATED, stat
from tests.helpers import LOOPS, descriptors, eventually, full, native_threads, run
from tests.soak import operations, places
from tests.soak.operations import common, serving

TASKS, STEPS = 20, 25  # on each loop, and for each task
PHASES = 8
STUCK = 120  # seconds without a loop ending, after which something was lost

# By how much each may rise over the second half of the run. The pools fill up in the first.
SLACK = {
    "heap KiB": 2048,
    "Python blocks": 2000,
    "threads": 0,
    "descriptors": 0,
    "events in use": 32,  # torch pools its own
    "device bytes": 0,
    "pinned MiB": 8,
}


class Churn:
    def __init__(self, lasting):
        self.counts = {loop: collections.Counter() for loop in LOOPS}
        self.finished = set()  # the operations that have run to their end
        self._numbers = itertools.count()
        self._lasting, self._shared = lasting, {}
        self._usual = common.torch_state()

    def phase(self, seed, loops, has_graph):
        def thread(kind):
            for index in range(loops):
                faulthandler.dump_traceback_later(STUCK, exit=True)
                chance = random.Random(f"{seed} {kind} {index}")
                run(kind, partial(self._one_loop, chance, self.counts[kind]))
                if kind != "trio":  # whose run cannot end before its tasks
                    self._close_a_busy_loop(kind, chance)

        with (
            places.for_a_phase(self._lasting, has_graph) as self._shared,
            concurrent.futures.ThreadPoolExecutor(len(LOOPS)) as threads,
        ):
            list(threads.map(thread, LOOPS))
        self._shared.clear()

    def _place(self, *batchers):
        batchers = [self._shared["batcher"], *batchers]
        return SimpleNamespace(tensor=full(0), batchers=batchers, **self._shared)

    async def _one_loop(self, chance, counts):
        model = chance.choice([serving.model, serving.async_model])
        async with aiotensor.Batcher(model, max_size=4, max_queue=6) as own:
            place = self._place(own)
            async with anyio.create_task_group() as group:
                for _ in range(TASKS):
                    group.start_soon(self._client, random.Random(chance.random()), place, counts)
        assert own.stats().queued == 0
        counts["loops"] += 1

    async def _client(self, chance, place, counts):
        for operation in chance.choices(*zip(*operations.WEIGHTS.items(), strict=True), k=STEPS):
            start = partial(operation, next(self._numbers), random.Random(chance.random()), place)
            counts["operations"] += 1
            if (fate := chance.random()) < 0.8:
                await start()
                self.finished.add(operation)
            elif fate < 0.9 and asyncio._get_running_loop():
                counts["cancelled"] += await _cancel_as_a_task(start(), chance.randrange(4))
            else:
                with anyio.move_on_after(chance.choice([0, chance.random() / 200])) as scope:
                    await start()
                counts["timed out"] += scope.cancelled_caught
            assert (state := common.torch_state()) == self._usual, f"a block has leaked: {state}"

    def _close_a_busy_loop(self, kind, chance):
        """Its tasks are neither finished nor cancelled, and only the collector ends them."""
        loop = (uvloop if kind == "uvloop" else asyncio).new_event_loop()
        place, own = self._place(), random.Random(chance.random())
        tasks = [
            loop.create_task(o(next(self._numbers), own, place)) for o in operations.ABANDONABLE
        ]
        tasks.append(loop.create_task(aiotensor.ready(late := torch.futures.Future())))
        for _ in range(chance.randrange(1, 4)):
            loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        late.set_result(None)
        for task in tasks:
            task._log_destroy_pending = False
            if task.done():
                task.result()
            else:
                self.counts[kind]["left on a closed loop"] += 1

    def settle(self):
        """Waits until nothing is pending, and checks that what was due happened once."""
        ending = {}
        try:
            eventually(lambda: not busy(ending), pause=0.2)
        except AssertionError:
            faulthandler.dump_traceback()
            raise AssertionError(f"these never came to rest: {busy(ending)}") from None
        wrong = {n: marks for n, marks in common.calls.items() if marks != [+1, -1]}
        assert not wrong, f"callbacks were lost, early or repeated: {wrong}"
        assert all(len(times) == 1 for times in common.computed.values()), "computed twice"
        common.calls.clear()
        common.computed.clear()


def passing_threads():
    return {t.native_id: t.name for t in threading.enumerate() if t.name not in places.THREADS}


def busy(ending):
    """The waits, threads and processes that have yet to end.

    Python forgets a thread before the system does, so `ending` keeps their names by native id.
    """
    ending |= passing_threads()
    gc.collect()
    torch.cuda.synchronize()
    ending |= passing_threads()  # a finalizer may have started one
    found = {
        "waits": aiotensor.counters.snapshot()["aiotensor.pending_waits"],
        "native threads": native_threads("aiotensor"),
        "threads": [
            name for id_, name in ending.items() if Path(f"/proc/self/task/{id_}").exists()
        ],
        "processes": multiprocessing.active_children(),
    }
    return {name: value for name, value in found.items() if value}


async def _cancel_as_a_task(coroutine, turns):
    task = asyncio.create_task(coroutine)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled() or bool(task.result())


def heap_bytes():
    """What malloc has given out. Resident memory would count what it keeps in reserve, too."""

    class Totals(ctypes.Structure):
        _fields_ = [("words", ctypes.c_size_t * 10)]

    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Totals
    words = mallinfo().words
    return words[4] + words[7]  # mapped, and in arenas


def usage():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # the simulator's device memory is on the heap too
    used = {
        "heap KiB": heap_bytes() >> 10,
        "Python blocks": sys.getallocatedblocks(),
        "threads": native_threads() - native_threads("cudasim"),
        "descriptors": descriptors(),
        "device bytes": torch.cuda.memory_allocated(),
    }
    if SIMULATED:
        pooled = aiotensor.counters.snapshot()["aiotensor.pooled_events"]
        used |= {"events in use": stat("live_events") - pooled}
        used |= {"pinned MiB": (pinned := stat("pinned_bytes")) >> 20}
        if used["heap KiB"]:  # which AddressSanitizer hides
            used["heap KiB"] -= pinned >> 10  # the simulator's is on the heap, with its own limit
    return used


def check_flat(samples):
    middle, last = samples[: len(samples) // 2], samples[-1]
    rises = {name: last[name] - max(sample[name] for sample in middle) for name in last}
    grown = {name: rise for name, rise in rises.items() if rise > SLACK[name]}
    assert not grown, f"these have grown: {grown}"
    assert last.get("pinned MiB", 0) << 20 <= 2 * MAX_PINNED


def churn(count, seed, phases=PHASES):
    """Raises unless all is well."""
    # A task that is cancelled before its first step leaves its coroutine unstarted.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    logging.getLogger().addHandler(logged := logging.Handler(logging.WARNING))
    records, samples = [], []
    logged.emit = lambda record: records.append(logged.format(record))
    sys.unraisablehook = lambda hook: records.append(f"{hook.exc_value!r} in {hook.object!r}")
    loops = -(-count // (phases * len(LOOPS) * TASKS * STEPS))
    full(0)
    with places.for_the_run() as lasting:
        state = Churn(lasting)
        for phase in range(phases):
            state.phase(f"{seed} {phase}", loops, has_graph=phase % 2 == 0)
            assert not records, "\n".join(records)  # which may be why it would not settle
            state.settle()
            assert not records, "\n".join(records)
            samples.append(usage())
            print(", ".join(f"{value:,} {name}" for name, value in samples[-1].items()), flush=True)
    faulthandler.cancel_dump_traceback_later()
    check_flat(samples)
    counts = sum(state.counts.values(), collections.Counter())
    print(", ".join(f"{value:,} {name}" for name, value in counts.items()))
    assert counts["cancelled"] and counts["timed out"], "nothing was disturbed"
    missed = [operation.__name__ for operation in operations.WEIGHTS.keys() - state.finished]
    print(f"never ran undisturbed: {', '.join(sorted(missed))}" if missed else "every kind ran")
