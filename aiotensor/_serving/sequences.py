"""The sequences of a `StreamBatcher`: who has a slot, and who is in the next call."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, TypeVar

from aiotensor._serving.request import Batch
from aiotensor._serving.sessions import Input, SessionBuffer
from aiotensor._serving.stream_outputs import OutputBuffer

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class StreamSequence(Generic[T]):
    """One running stream or session, as a `StreamBatcher`'s functions see it.

    Attributes:
        item: What was given to `stream` or `session`, on the batcher's `device` if it has one.
        slot: A number below `max_size` that is this sequence's own until it is released.
        steps: How many steps it was in before this one, or before the output that `done` sees.
        state: Yours to set. It begins as None.
        input: What a session has submitted for this step, on that device too. A stream has None.

    Example:
        def step(sequences: list[aiotensor.StreamSequence[int]]) -> list[int]:
            return [sequence.item + sequence.steps for sequence in sequences]
    """

    __module__ = "aiotensor"

    item: T
    slot: int
    steps: int = 0
    state: Any = None
    input: Any = None
    _is_finished: bool = field(default=False, init=False, repr=False)

    def finish(self) -> None:
        """In a step: makes that step this sequence's last. Its output is still delivered.

        Example:
            def step(sequences):
                for sequence in sequences:
                    if sequence.steps == sequence.item:
                        sequence.finish()
                return [sequence.steps for sequence in sequences]
        """
        self._is_finished = True


class Member:
    """Our side of a sequence. It has a slot, and the user cannot change what it counts."""

    def __init__(self, taken: Batch, item: object, slot: int, number: int, has_done: bool) -> None:
        self.taken = taken
        [self.request] = taken
        assert isinstance(self.request.future, OutputBuffer)
        self.buffer = self.request.future
        self.session = self.buffer if isinstance(self.buffer, SessionBuffer) else None
        self.slot = slot
        self.number = number  # in the order of admission
        self.sequence = StreamSequence(item, slot)
        self.launched = 0  # steps
        self.max_steps = self.buffer.max_steps
        self.input: Input | None = None  # a session's, for the call that is being made
        # For `done`: the state as each unread step left it. Without `done`, this keeps nothing.
        self.states: deque[object] = deque(maxlen=None if has_done else 0)

    def has_ended(self) -> bool:
        return self.buffer.is_computed or self.buffer.has_ended

    def wants_a_step(self) -> bool:
        return self.launched != self.max_steps and (not self.session or self.session.has_input())


class Allowance:
    """What is left of the limits on one call's newcomers."""

    def __init__(self, count: int, cost: float) -> None:
        self.members: list[Member] = []
        self._count = count
        self._cost = cost

    def room(self) -> float:
        """The most that the next may cost. The first may cost anything, and then goes alone."""
        if len(self.members) == self._count:
            return -math.inf
        return self._cost if self.members else math.inf

    def add(self, member: Member) -> None:
        self.members.append(member)
        self._cost -= member.request.cost


class Roster:
    """The members that have a slot. Only the batcher's thread uses it, but for `stir`.

    A session with no input is *parked*, and no step looks at it. Whoever then gives it an input, or
    ends it, *stirs* it. That comes after the change, and parking comes after the look at `stirred`
    and before the next, so a change that parking has missed is always found there.
    """

    def __init__(self, slots: int, wake: Callable[[], object]) -> None:
        self.members: dict[OutputBuffer, Member] = {}
        self.active: list[Member] = []  # not parked, in the order of their admission
        self.free_slots = list(range(slots))  # a heap
        self.cost = 0.0  # of all the members
        self._parked: dict[OutputBuffer, Member] = {}
        self._stirred: deque[OutputBuffer] = deque()
        self._numbers = itertools.count()
        self._wake = wake

    def admit(self, taken: Batch, item: object, *, has_done: bool) -> Member:
        member = Member(taken, item, heapq.heappop(self.free_slots), next(self._numbers), has_done)
        self.members[member.buffer] = member
        self.active.append(member)
        self.cost += member.request.cost
        return member

    def remove(self, member: Member) -> None:
        del self.members[member.buffer]
        if self._parked.pop(member.buffer, None) is None:
            self.active.remove(member)
        heapq.heappush(self.free_slots, member.slot)
        self.cost = self.cost - member.request.cost if self.members else 0.0

    def stir(self, buffer: OutputBuffer) -> None:
        """From any thread."""
        self._stirred.append(buffer)
        self._wake()

    def unpark_stirred(self) -> None:
        count = len(self.active)
        while self._stirred:
            if (member := self._parked.pop(self._stirred.popleft(), None)) is not None:
                self.active.append(member)
        if len(self.active) > count:
            self.active.sort(key=attrgetter("number"))

    def has_parked(self) -> bool:
        return bool(self._parked)

    def parked_on_closed_loops(self) -> list[Member]:
        closed = {waker for waker in {b.waker for b in self._parked} if waker.is_closed()}
        parked = self._parked.items() if closed else ()
        return [member for buffer, member in parked if buffer.waker in closed]

    def park_idle(self) -> None:
        idle = [m for m in self.active if m.session and not (m.wants_a_step() or m.has_ended())]
        if idle:
            self._parked.update({member.buffer: member for member in idle})
            self.active = [member for member in self.active if member.buffer not in self._parked]
