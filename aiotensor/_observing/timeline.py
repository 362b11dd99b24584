"""`record`, which collects spans and writes them as a timeline, in Chrome's trace format.

A *track* holds the spans of one stream, stage or thread. A *lane* is one row of the picture, and a
track whose spans overlap needs several. The *heartbeat* is a timer on the event loop. If it fires
late, something has stalled the loop.
"""

import contextlib
import dataclasses
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from time import perf_counter

from aiotensor._base._core import PENDING
from aiotensor._completion.loops import loop_waker, running_on
from aiotensor._completion.threads import logger
from aiotensor._reporting import hooks
from aiotensor._reporting.hooks import Span

MAX_SPANS = 200_000  # about 80 MB
_HEARTBEAT_INTERVAL = 0.001  # seconds
_SHORTEST_STALL = 0.002  # seconds by which a heartbeat must be late to be drawn

_JsonObject = dict[str, object]


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes a timeline of the block to `path`, for ui.perfetto.dev. The file is opened on entry.

    It has a track for each worker, stage and stream. If a loop is running when the block is
    entered, that loop gets a track too. The file is written as the block ends, even after an error.
    Work that began before the block is not seen. Spans beyond 200,000 are dropped, and the log and
    the timeline say how many. A forked child does not record.

    `torch.profiler` names its copies of the spans `aiotensor.<kind>: <name>`. For other threads',
    set `profile_all_threads=True` in its `experimental_config`.

    Args:
        path: The JSON file to write. An existing one is overwritten.

    Raises:
        OSError: The file cannot be opened or written.

    Example:
        with aiotensor.trace.record("timeline.json"):
            await aiotensor.run_in_worker(model, x)
    """
    with open(os.fspath(path), "w", encoding="utf-8") as file:
        recording = _Recording()
        pid = os.getpid()
        try:
            with contextlib.ExitStack() as stack:
                for kind in hooks.OWN_KINDS:
                    if kind != "fence_finished":  # a placed fence's latch tells when it finished
                        stack.enter_context(hooks.subscribe(kind, recording.add))
                if running_on():
                    stack.callback(recording.watch_loop())
                yield
        finally:
            if os.getpid() == pid:  # a forked child must not write to its parent's file
                file.write(json.dumps(recording.finish()))


class _Recording:
    """The spans of one `record` block.

    Any thread may call `add`, with no lock: drawing a number from `_offered` is atomic, and so is
    appending to a list.
    """

    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._offered = itertools.count()
        self._start = perf_counter()
        self._loop_track: str | None = None

    def add(self, span: Span) -> None:
        if next(self._offered) < MAX_SPANS:
            self._spans.append(span)

    def watch_loop(self) -> Callable[[], None]:
        """Starts a heartbeat that records this loop's stalls. Returns the function to stop it."""
        waker = loop_waker()
        track = hooks.thread_track()
        self._loop_track = track
        due = perf_counter()
        cancel_timer: Callable[[], object]

        def note_stall() -> None:
            now = perf_counter()
            if now - due > _SHORTEST_STALL:
                self.add(Span("loop", "stalled", track, due, now))

        def beat() -> None:
            nonlocal due, cancel_timer
            note_stall()
            due = perf_counter() + _HEARTBEAT_INTERVAL
            cancel_timer = waker.call_later(_HEARTBEAT_INTERVAL, beat)

        def stop() -> None:
            cancel_timer()
            note_stall()

        cancel_timer = waker.call_later(0, beat)
        return stop

    def finish(self) -> _JsonObject:
        """Returns the content of the file. Spans that are still running are cut off here."""
        end = perf_counter()
        for ref in hooks.unfinished.valuerefs():  # a copy, since other threads change the table
            if (running := ref()) is not None:
                self.add(dataclasses.replace(running, end=end, details={"unfinished": True}))
        dropped = max(0, next(self._offered) - MAX_SPANS)

        tracks: defaultdict[str, list[Span]] = defaultdict(list)
        for span in self._spans:
            track = "loop" if span.track == self._loop_track else span.track
            tracks[track].append(span)
        if dropped:
            note = f"dropped the last {dropped:,} spans, after the first {MAX_SPANS:,}"
            logger.warning("the timeline %s", note)
            tracks["dropped"].append(Span("timeline", note, "dropped", self._spans[-1].end, end))
        return {"traceEvents": self._events(tracks, end), "otherData": {"dropped": dropped}}

    def _events(self, tracks: dict[str, list[Span]], end: float) -> list[_JsonObject]:
        """The format calls a lane a thread. A metadata ("M") event gives it its track's name."""
        events: list[_JsonObject] = []
        lane_numbers = itertools.count(1)
        loop_first = sorted(tracks, key=lambda track: (track != "loop", track))
        for track in loop_first:
            for lane in _split_into_lanes(list(_spans_to_draw(tracks[track], end))):
                ids: _JsonObject = {"pid": os.getpid(), "tid": next(lane_numbers)}
                events.append({"ph": "M", "name": "thread_name", "args": {"name": track}, **ids})
                events += [self._event(span) | ids for span in lane.spans]
        return events

    def _event(self, span: Span) -> _JsonObject:
        """A complete ("X") event, or an instant ("i") one if the span has no length."""
        start, end = self._microseconds(span.start), self._microseconds(span.end)
        shape = {"ph": "X", "dur": end - start} if end > start else {"ph": "i", "s": "t"}
        return {"name": span.name, "cat": span.kind, "ts": start, "args": span.details, **shape}

    def _microseconds(self, time: float) -> int:
        return round(max(0, time - self._start) * 1e6)


def _spans_to_draw(spans: list[Span], end: float) -> Iterator[Span]:
    """Turns the spans that one track reported into those that the picture shows.

    A fence is drawn until it finished, from when it was placed or from when the fences before it
    finished, whichever is later. A resumed task is an instant, since any number of waits may
    overlap.
    """
    busy_until = 0.0
    for span in spans:
        if span._latch is not None:
            pending = span._latch.status == PENDING
            finish = end if pending else hooks.finish_time(span._latch)
            start = max(span.start, min(busy_until, finish))
            busy_until = max(busy_until, finish)
            name = "unfinished" if pending else "busy"
            yield Span("fence", name, span.track, start, max(start, finish))
        elif span.kind == "task_resumed":
            details = {"waited_ms": round((span.end - span.start) * 1e3, 3)}
            yield dataclasses.replace(span, name="task resumed", start=span.end, details=details)
        else:
            yield span


@dataclasses.dataclass
class _Lane:
    spans: list[Span]
    open_ends: list[float]  # when each span that is still open ends, the innermost last


def _split_into_lanes(spans: list[Span]) -> list[_Lane]:
    """Puts each span in the first lane where it fits. In a lane, spans may nest but not cross."""
    lanes: list[_Lane] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        for lane in lanes:
            ends = lane.open_ends
            while ends and ends[-1] <= span.start:
                ends.pop()
            if not ends or span.end <= ends[-1]:
                lane.spans.append(span)
                ends.append(span.end)
                break
        else:
            lanes.append(_Lane([span], [span.end]))
    return lanes
