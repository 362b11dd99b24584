"""Makes a seeded `for` loop repeat, though its stages draw from the global random generators.

Threads share those generators, so a stage that ran ahead would race the consumer for their numbers.
A stage that draws is *paced* instead: it makes an item only once the consumer is waiting, and
cannot go on without that item. So all the draws come in the order of a plain loop.

Every stage begins paced. The consumer needs its first item anyway, so that costs nothing. If making
it drew no number, the stage is set free. So is one that drew only for its first item, as a source
does that shuffles its files, once a few more have shown that.
"""

import contextlib
import importlib
import itertools
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, RandomSampler

from aiotensor._base import _torch
from aiotensor._base._core import PENDING
from aiotensor._completion.completion import Completion
from aiotensor._completion.dispatch import block
from aiotensor._pipeline.describing import stages
from aiotensor._pipeline.running.channel import MISSING, Channel, Stopped
from aiotensor._pipeline.running.stage_worker import StageWorker
from aiotensor._workers.supervisor import Supervisor

T = TypeVar("T")

# For each later stage: its inbox, and its workers unless it gives one item for each that it gets.
Later = Sequence[tuple[Channel, list[StageWorker] | None]]

QUIET_ITEMS = 8  # after a first item that drew
FIRST_CALL_ALONE = 1.0  # seconds for which a `map`'s other threads wait to see whether it draws

_SEED_AT_IMPORT = torch.initial_seed()
_LARGEST_USUAL_SEED = 1 << 40  # torch's own seed has 64 random bits


def can_repeat(chain: Sequence[stages.Stage]) -> bool:
    """False if pacing would be of no use: a `DataLoader`'s workers are seeded from torch."""
    maps = [stage for stage in stages.all_stages(chain) if isinstance(stage, stages.Map)]
    return _torch_is_seeded() or all(stage.concurrency == 1 for stage in maps)


class Pacer:
    """Paces one stage. One thread works for that stage until `freed` has finished."""

    def __init__(self, later: Later, supervisor: Supervisor, *, is_nested: bool) -> None:
        """The last of `later` is the consumer. All the channels must share its `watchers`.

        A nested pipeline's first item may not be needed yet, so there even that one waits.
        """
        self.freed = Completion()
        self._later = later
        self._last = later[-1][0]
        self._is_nested = is_nested
        self._supervisor = supervisor
        self._began = Completion()  # the first call has
        self._before: list[Any] = []  # the generators' states, as the latest call began
        self._calls = 0
        self._drew_at: int | None = None  # the number of the latest call that drew

    @property
    def is_needed(self) -> bool:
        return self.freed.latch.status == PENDING

    @property
    def has_drawn(self) -> bool:
        return self._drew_at is not None

    def over(
        self, items: Iterator[Any], worker: StageWorker, source: object = None
    ) -> Iterator[Any]:
        """Paces an iterator whose items `worker` writes. `source` is what it iterates."""

        def paced_items() -> Iterator[Any]:
            while self.is_needed:
                self.wait_for_turn(worker, worker.items)
                box = [self.watch(next, items, MISSING, source=source)]
                if box[0] is MISSING:
                    rest.clear()
                    return
                yield box.pop()

        rest = [items]
        return itertools.chain.from_iterable(itertools.chain([paced_items()], rest))

    def wait_for_turn(self, worker: StageWorker, number: int) -> None:
        """Blocks until the consumer cannot go on without the stage's item of that number."""
        while (self._calls or self._is_nested) and self.is_needed:
            # We list ourselves and then look, and a reader says what it awaits and then wakes the
            # list. So one of the two sees the other.
            self._last.watchers.append(woken := Completion())
            if self._is_wanted(number):
                return
            worker.switch("blocked")
            block([woken.latch, self.freed.latch, self._supervisor.stopped.latch])
            if self._supervisor.stopping:
                raise Stopped
            worker.switch("busy")

    def watch(self, fn: Callable[..., T], *args: object, source: object = None) -> T:
        """Returns `fn(*args)`, and notes whether that drew."""
        if not self.is_needed:
            return fn(*args)
        self._before = _states()
        self._began.finish()
        try:
            return fn(*args)
        finally:
            expected = self._before if self._calls else _after_shuffling(source, self._before)
            if _states() not in (self._before, expected):
                self._drew_at = self._calls
            self._calls += 1
            if self._drew_at is None or (self._drew_at == 0 and self._calls > QUIET_ITEMS):
                self.freed.finish()

    def stand_by(self, worker: StageWorker) -> None:
        """Blocks each of a `map`'s other threads for as long as the stage is paced.

        The first call may be waiting for a second one, so it is not left alone for long.
        """
        worker.switch("starved")
        ends = [self.freed.latch, self._supervisor.stopped.latch]
        block([self._began.latch, *ends])
        block(ends, FIRST_CALL_ALONE)
        if not self._calls and _states() == self._before:
            self.freed.finish()
        block(ends)
        worker.switch("busy")

    def warn_if_it_draws(self, name: str) -> None:
        """For a `map` with several threads, after each paced call."""
        if self._calls == QUIET_ITEMS + 1 and self._drew_at:
            warnings.warn(
                f"pipeline {name}, draws from a global random generator, so it maps one item at a "
                "time to keep this seeded loop repeatable: pass processes=True, which is quicker",
                stacklevel=1,
            )

    def _is_wanted(self, number: int) -> bool:
        """Follows an item that is not made yet down to the consumer.

        A reader that awaits such an item is asleep, so its count of items cannot be changing.
        """
        for inbox, workers in self._later:
            if inbox.awaited < number:
                return False
            if workers is not None:
                number = sum(worker.items for worker in workers)
        return True


def _torch_is_seeded() -> bool:
    seed = torch.initial_seed()
    return seed != _SEED_AT_IMPORT or seed < _LARGEST_USUAL_SEED


def _states() -> list[Any]:
    """Of the generators that may have been seeded. The first is that of torch's on the CPU."""
    states: list[Any] = [None, random.getstate()]
    if _torch_is_seeded():
        states[0] = _torch.bytes_of(torch.get_rng_state())
        with contextlib.suppress(RuntimeError):  # this thread is capturing a graph
            offsets = [generator.get_offset() for generator in torch.cuda.default_generators]
            states.append(sum(offsets))
    if "numpy" in sys.modules:
        state = importlib.import_module("numpy.random").get_state(legacy=False)
        states.append(pickle.dumps(state))  # it has arrays, which `==` does not compare
    return states


def _after_shuffling(source: object, states: list[Any]) -> list[Any]:
    """The states once a `DataLoader(shuffle=True)` has drawn the seed of its order."""
    is_shuffled = isinstance(source, DataLoader) and type(source.sampler) is RandomSampler
    if not is_shuffled or states[0] is None:
        return states
    generator = torch.Generator()
    generator.set_state(torch.frombuffer(bytearray(states[0]), dtype=torch.uint8))
    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    return [_torch.bytes_of(generator.get_state()), *states[1:]]
