"""Streams and sessions, on two `StreamBatcher`s that all loops share."""

import collections

import torch

import aiotensor
from tests.helpers import full
from tests.soak.operations.common import Refused, calls, check, is_bad, launch, timeout, together


def step(sequences):
    torch.cuda._sleep(20_000)
    for sequence in sequences:
        if sequence.steps == 0:
            calls[sequence.item].append(+1)  # its release is due
            sequence.state = full(sequence.item)
    return [Refused(s.item) if is_bad(s.item) else (s.state, s.steps) for s in sequences]


def release(sequence):
    calls[sequence.item].append(-1)


async def stream(number, chance, place):
    limit = timeout(chance)
    steps, stop, seen = chance.randrange(1, 4), chance.randrange(1, 6), 0
    try:
        async with place.streamer.stream(number, max_steps=steps, timeout=limit) as outputs:
            async for tensor, count in outputs:
                check(tensor, number)
                assert count == seen, "a stream's outputs are out of order"
                if (seen := seen + 1) == stop:
                    break
        assert seen == min(steps, stop), "a stream lost outputs"
    except Refused as error:
        assert error.args == (number,), "a stream got another's error"
    except TimeoutError:
        assert limit is not None


class Decoder:
    """A model with `start`, and a cache by slot. A session's output is its input.

    A stream's output is its number. One whose number is a multiple of 3 is finished by its second
    step, and one that leaves 1 by `done`, at its second output.
    """

    def __init__(self):
        self._cache = {}

    def batcher(self):
        # A session on a closed loop keeps its slot until it is collected, so there are many.
        limits = {"max_size": 256, "cost": lambda number: number % 4 + 1, "max_new_cost": 8}
        hooks = {"start": self.start, "done": self.done, "release": self.release}
        return aiotensor.StreamBatcher(self.step, device="cuda", **hooks, **limits)

    def start(self, sequences):
        for sequence in sequences:
            assert sequence.steps == 0, "a sequence was started twice"
            self._take_slot(sequence)
            sequence.state = full(sequence.item)
        if bad := [sequence.item for sequence in sequences if is_bad(sequence.item)]:
            raise Refused(*bad)
        return self._outputs(sequences)

    def step(self, sequences):
        for sequence in sequences:
            assert sequence.steps > 0, "a sequence was not started"
            if sequence.input is None and sequence.item % 3 == 0:
                sequence.finish()
        return self._outputs(sequences)

    def _take_slot(self, sequence):
        if sequence.slot not in self._cache:  # or else this is another try
            self._cache[sequence.slot] = sequence.item
            calls[sequence.item].append(+1)  # its release is due

    def _outputs(self, sequences):
        assert all(self._cache[s.slot] == s.item for s in sequences), "a slot has two owners"
        torch.cuda._sleep(20_000)
        return [
            (s.state if s.input is None else s.input.clone(), s.steps, s.input is None)
            for s in sequences
        ]

    def done(self, sequence, output):
        _, count, is_stream = output
        assert count == sequence.steps, "`done` saw another step"
        return is_stream and sequence.item % 3 == 1 and count == 1

    def release(self, sequence):
        if sequence.steps == 0:  # a session that has had no input
            self._take_slot(sequence)
        assert self._cache.pop(sequence.slot) == sequence.item, "another's slot was released"
        release(sequence)


async def stream_after_start(number, chance, place):
    limit, steps, seen = timeout(chance), chance.randrange(1, 5), 0
    try:
        async with place.decoder.stream(number, max_steps=steps, timeout=limit) as outputs:
            async for tensor, count, _ in outputs:
                check(tensor, number)
                assert count == seen, "a stream's outputs are out of order"
                seen += 1
        assert not is_bad(number), "a refused stream got outputs"
        assert seen == (steps if number % 3 == 2 else min(steps, 2)), "a stream ended elsewhere"
    except Refused as error:
        assert error.args == (number,), "a stream got another's error"
    except TimeoutError:
        assert limit is not None


async def exchange(session, number, turn, chance):
    launch(chance)
    value, device = number + turn / 4, chance.choice(["cpu", "cuda"])
    if turn == 0 and torch.is_inference_mode_enabled():
        device = "cpu"  # `start` is not tried again with an inference tensor from the device
    tensor, count, _ = await session.submit(full(value, device=device))
    check(tensor, value)
    assert count == turn, "a session's inputs are out of order"
    assert not is_bad(number), "a refused session got an output"


async def converse(number, chance, place):
    idle = chance.choice([None, 60, chance.random() / 200])
    try:
        async with place.decoder.session(number, idle_timeout=idle) as session:
            for turn in range(chance.randrange(4)):
                if chance.random() < 0.3:
                    launch(chance)
                    await aiotensor.ready(place.tensor)
                await exchange(session, number, turn, chance)
    except Refused as error:
        assert error.args == (number,), "a session got another's error"
    except aiotensor.ClosedError as error:
        assert "idle" in str(error) and idle is not None and idle < 60, error


async def submit_ahead(number, chance, place):
    """trio starts tasks in any order, so each takes its turn as it submits."""

    async def submit():
        try:
            await exchange(session, number, turns.popleft(), chance)
        except (Refused, aiotensor.ClosedError):
            assert is_bad(number), "a session got another's error"

    turns = collections.deque(range(chance.randrange(2, 5)))
    async with place.decoder.session(number) as session:
        await together(*[submit] * len(turns))
