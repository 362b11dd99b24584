"""Ends a process in the middle of an activity. The seed picks the loop and the moment."""

import itertools
import os
import random
import re
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import anyio
import torch

import aiotensor
from tests.cudasim import SIMULATED, report_segfaults
from tests.cudasim.gate import Gate
from tests.helpers import LOOPS, PATIENCE, eventually, full, run
from tests.soak.activities import ACTIVITIES, FAULTS

STATUSES = {
    "exit": 7,
    "exit beside the loop": 7,
    "Ctrl-C": 128 + signal.SIGINT,
    "SIGTERM": -signal.SIGTERM,
    "SIGTERM, handled": 7,
    "fork": 7,
    "fault": 9,
    "fault among uploads": 9,
}


def check(child, ending, activity, seed):
    """Returns whether torch's allocator crashed, as it can after a fault among uploads.

    `child` is `ForkServer.run`, whose alarm turns a hang into a wrong status.
    """
    ended = child(_main, ending, activity, seed, status=None, quiet=False)
    eventually(lambda: not any(map(_is_alive, re.findall(r"worker (\d+)", ended.stdout))))
    if ending == "fault among uploads" and ended.returncode < 0 and _IN_TORCH.search(ended.stderr):
        return True
    assert ended.returncode == STATUSES[ending], f"status {ended.returncode}\n{ended.stderr}"
    return False


def _is_alive(process):
    try:
        return "State:\tZ" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


_IN_TORCH = re.compile(
    r"Exception raised from .*CUDACachingAllocator.cpp[\s\S]*~TensorImpl"  # in a free
    r"|segfault in .*libc10_cuda.so"
)


def _main(ending, activity, seed):
    chance, steps, over = random.Random(seed), itertools.count(), threading.Event()
    loop, moment, delay = LOOPS[seed % 3], chance.randrange(1, 30), chance.random() / 500
    holds_the_device, zero = chance.random() < 0.5, full(0, 1)

    async def step(tensor):
        assert tensor.tolist() == [1] * 4
        if (number := next(steps)) == moment:
            await end()
        elif number > moment + 20 and ending == "fork":  # the parent has gone on unharmed
            sys.exit(7)

    async def end():
        if ending == "fork":
            return _fork()
        if ending.startswith("fault"):
            return torch._assert_async(zero)
        if holds_the_device:
            Gate()
        if ending == "exit":
            await anyio.sleep(delay)
            sys.exit(7)
        if ending == "exit beside the loop":
            return over.set()
        number = signal.SIGINT if ending == "Ctrl-C" else signal.SIGTERM
        return threading.Timer(delay, os.kill, [os.getpid(), number]).start()

    inputs_on = "cuda" if ending == "fault" else "cpu"
    body = partial(ACTIVITIES[activity], step, inputs_on)
    if ending == "SIGTERM, handled":
        body = partial(_until_sigterm, body)
    main = partial(run, loop, body)
    if SIMULATED:
        report_segfaults()
    if ending == "exit beside the loop":
        threading.Thread(target=main, daemon=True).start()
        assert over.wait(PATIENCE)
        sys.exit(7)
    sys.exit(_status_of(main))


async def _until_sigterm(activity):
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        async with anyio.create_task_group() as group:
            group.start_soon(activity)
            await anext(signals)
            group.cancel_scope.cancel()
    sys.exit(7)


def _status_of(main):
    try:
        main()
    except BaseException as error:
        statuses = set(map(_meaning, _leaves(error)))
        if None in statuses or len(statuses) > 1:
            raise
        return statuses.pop()
    raise AssertionError("the activity ended by itself")


def _meaning(error):
    if isinstance(error, FAULTS):
        return STATUSES["fault"]
    if isinstance(error, KeyboardInterrupt):
        return STATUSES["Ctrl-C"]
    return error.code if isinstance(error, SystemExit) else None


def _leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for part in error.exceptions for leaf in _leaves(part)]
    return [error]


def _fork():
    """As multiprocessing does. The child uses the library afresh, on the CPU."""

    async def use():
        async with aiotensor.Batcher(list) as fresh, aiotensor.pipeline([-1]).map(abs) as items:
            return await aiotensor.run_in_worker(abs, await fresh.submit(await anext(items)))

    if (pid := os.fork()) == 0:
        signal.alarm(PATIENCE)
        results = []
        thread = threading.Thread(target=lambda: results.append(anyio.run(use)))
        thread.start()
        thread.join()
        os._exit(results != [1])
    assert os.waitpid(pid, 0)[1] == 0
