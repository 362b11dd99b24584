"""Private streams that wait for events on our behalf.

A user's event may be recorded again, so we never query it after the call returns. Instead a private
stream, a relay, waits for it, which is tied to the recording of that moment. We fence the relay.

A relay finishes its waits in order, so a wait can end late if it has to share one.
"""

from collections.abc import Callable, Hashable, Iterable

import torch

from aiotensor._base._core import PENDING, Latch
from aiotensor._completion.completion import Completion
from aiotensor.backends._fenced_stream import FencedStream

MAX_RELAYS = 4  # a device has 8 hardware queues, and streams that wait must not fill them
MAX_DEPTH = 1920  # pending waits on one relay


class Relays:
    """The relays of one device. The back end's lock keeps it to one thread at a time."""

    def __init__(self, new_relay: Callable[[], FencedStream]) -> None:
        self._new_relay = new_relay
        self._relays: list[FencedStream] = []  # the one that was used last comes first
        self._latest: dict[Hashable, tuple[FencedStream, Latch]] = {}  # each source's last wait

    def place_for_event(self, event: torch.Event) -> Completion:
        """A completion for the present recording of a user's event."""
        source = id(event)  # the completion holds the event, so no other gets its id meanwhile
        earlier = self._still_serving(source)
        # An event that is waited for again may have been recorded again, on a quicker stream. So it
        # gets a relay of its own, but leaves the last idle one to other events.
        if earlier is not None and self._count_idle() > 1:
            earlier = None
        return self._place(earlier or self._least_busy(), event, source, [event])

    def place_for_stream(
        self, event: torch.Event, source: Hashable, held: Iterable[object]
    ) -> Completion:
        """A completion for our own event in the stream `source`, whose fences end in order."""
        completion = Completion(source)
        earlier = self._still_serving(source)
        if earlier is None and event.query():
            completion.finish()
        else:
            completion.follow([self._place(earlier or self._least_busy(), event, source, held)])
        return completion

    def any_relay(self) -> FencedStream:
        return self._relays[0] if self._relays else self._least_busy()

    def _place(
        self, relay: FencedStream, event: torch.Event, source: Hashable, held: Iterable[object]
    ) -> Completion:
        if relay.waiter.depth() >= MAX_DEPTH:
            raise RuntimeError(
                f"{MAX_RELAYS * MAX_DEPTH:,} waits for events are pending on this device: wait for "
                "streams or tensors, or share one `fence(event)` between the waiters"
            )
        event.wait(relay.stream)
        completion = relay.place(held)
        self._relays.remove(relay)
        self._relays.insert(0, relay)
        if len(self._latest) >= 2 * MAX_RELAYS * MAX_DEPTH:
            self._forget_finished()
        self._latest[source] = relay, completion.latch
        return completion

    def _count_idle(self) -> int:
        """Counts those that have yet to be made too."""
        for relay in self._relays:
            relay.poll()  # or a wait that has just ended would count as pending
        return MAX_RELAYS - sum(relay.waiter.depth() > 0 for relay in self._relays)

    def _least_busy(self) -> FencedStream:
        """Of equally busy relays it picks the last used, whose wait has not proved to be long."""
        unmade = MAX_RELAYS - len(self._relays)
        if self._count_idle() == unmade > 0:
            self._relays.append(self._new_relay())
        return min(self._relays, key=lambda relay: relay.waiter.depth())

    def _still_serving(self, source: Hashable) -> FencedStream | None:
        """The relay of the source's last wait, if that is pending and there is room behind it."""
        if source not in self._latest:
            return None
        relay, latch = self._latest[source]
        relay.poll()
        has_room = relay.waiter.depth() < MAX_DEPTH
        return relay if latch.status == PENDING and has_room else None

    def _forget_finished(self) -> None:
        for source, (_, latch) in list(self._latest.items()):
            if latch.status != PENDING:
                del self._latest[source]
