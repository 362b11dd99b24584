"""What the operations of several areas use."""

import collections

import anyio
import torch

import aiotensor

LARGE = 300_000  # floats: enough to go through a thread

calls = collections.defaultdict(list)  # by number: +1 for each call that is due, -1 for each made
computed = collections.defaultdict(list)


class Refused(Exception):
    """What a model says of every 17th request."""


def is_bad(number):
    return number % 17 == 0


def launch(chance):
    """Device work. The event fires when it ends."""
    torch.cuda._sleep(chance.choice([0, 0, 1000, 30_000]))
    return torch.cuda.current_stream().record_event()


def size(chance):
    return LARGE if chance.random() < 0.005 else chance.choice([1, 64, 2000])


def timeout(chance):
    return chance.choice([None, None, None, chance.random() / 50])


def check(tensor, number):
    assert tensor[0] == tensor[-1] == number, f"{number} came back as {tensor}"


def torch_state():
    """What a `with` block of torch's can change on this thread."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return {
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        "hooks": hooks and hooks[0],
        "device": torch.empty(0).device,
        "stream": torch.cuda.current_stream(),
    }


async def on_a_thread(place, fn):
    """`fn` checks its own outcome. What it raises is logged, even if this task is cancelled."""

    def end(job):
        over.set_result(None)
        job.result()

    over = torch.futures.Future()
    place.threads.submit(fn).add_done_callback(end)
    await aiotensor.ready(over)


async def together(*functions):
    async with anyio.create_task_group() as group:
        for function in functions:
            group.start_soon(function)
