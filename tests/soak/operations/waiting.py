"""Waits, fences and callbacks."""

import torch

import aiotensor
from tests.helpers import full
from tests.soak.operations.common import calls, launch


async def wait(number, chance, place):
    stream = chance.choice(place.streams)
    with torch.cuda.stream(stream):
        event = launch(chance)
        x = chance.choice([place.tensor, [place.tensor, number], stream, event])
        waiting = aiotensor.ready(x)
    assert await waiting is x
    assert event.query(), "a wait ended early"


async def share_a_fence(number, chance, place):
    """Other loops wait for the same one."""
    if chance.random() < 0.2 or not place.shared:
        event = launch(chance)
        place.shared.append((event, aiotensor.fence(place.tensor)))
    event, fence = place.shared[-1]
    await fence
    assert event.query(), "a shared fence ended early"


async def call_back(number, chance, place):
    def callback(_):
        calls[number].append(-1 if event.query() else "early")

    event = launch(chance)
    calls[number].append(+1)
    handle = aiotensor.on_ready_callback(place.tensor, callback)
    try:
        await aiotensor.ready(place.tensor)
    finally:
        if chance.random() < 0.5 and handle.cancel():
            calls[number].append(-1)


async def wait_for_a_side_stream(number, chance, place):
    """Only the tensors say which streams those are."""
    tensors, events = [], []
    for stream in chance.sample(place.streams[1:], chance.randrange(1, 3)):
        with torch.cuda.stream(stream):
            tensors.append(full(number))
            events.append(launch(chance))
    x = chance.choice([tensors, {"views": [tensor[1:] for tensor in tensors]}])
    await chance.choice([aiotensor.ready, aiotensor.fence])(x)
    assert all(event.query() for event in events), "a wait missed an allocating stream"
