"""Records spans, and writes them in Chrome's trace format."""

import contextlib
import dataclasses
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from aiotensor._bridges import loop_bridge, running_on
from aiotensor._core import PENDING
from aiotensor._threads import logger
from aiotensor._tracing import hooks
from aiotensor._tracing.hooks import Span

MAX_SPANS = 200_000  # about 80 MB
_BEAT = 0.001  # seconds
_STALL = 0.002  # a beat that is later than this is drawn


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes a timeline of the block to `path`, for ui.perfetto.dev. The file is opened on entry.

    It has a track for each worker, stage and stream, and one for the loop that the block is on.
    """
    with open(os.fspath(path), "w", encoding="utf-8") as file:
        recording, process = _Recording(), os.getpid()
        try:
            with contextlib.ExitStack() as stack:
                for kind in hooks.OWN_KINDS:
                    if kind != "fence_finished":  # the fence that was placed can tell
                        stack.enter_context(hooks.subscribe(kind, recording.add))
                if running_on():
                    stack.callback(recording.watch_loop())
                yield
        finally:
            if os.getpid() == process:
                file.write(json.dumps(recording.finish()))


class _Recording:
    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._offered = itertools.count()
        self._start = perf_counter()
        self._loop_track: str | None = None

    def add(self, span: Span) -> None:
        if next(self._offered) < MAX_SPANS:
            self._spans.append(span)

    def watch_loop(self) -> Callable[[], None]:
        """Draws each stall of this loop, until what it returns is called."""
        bridge, track = loop_bridge(), hooks.thread_track()
        self._loop_track, due = track, perf_counter()
        cancel: Callable[[], object]

        def note_stall() -> None:
            if (now := perf_counter()) - due > _STALL:
                self.add(Span("loop", "stalled", track, due, now))

        def beat() -> None:
            nonlocal due, cancel
            note_stall()
            due, cancel = perf_counter() + _BEAT, bridge.call_later(_BEAT, beat)

        def stop() -> None:
            cancel()
            note_stall()

        cancel = bridge.call_later(0, beat)
        return stop

    def finish(self) -> dict[str, Any]:
        end = perf_counter()
        for span in filter(None, [ref() for ref in hooks.unfinished.valuerefs()]):
            self.add(dataclasses.replace(span, end=end, details={"unfinished": True}))
        dropped = max(0, next(self._offered) - MAX_SPANS)
        tracks: defaultdict[str, list[Span]] = defaultdict(list)
        for span in self._spans:
            tracks["loop" if span.track == self._loop_track else span.track].append(span)
        if dropped:
            note = f"dropped the last {dropped:,} spans, after the first {MAX_SPANS:,}"
            logger.warning("the timeline %s", note)
            tracks["dropped"].append(Span("timeline", note, "dropped", self._spans[-1].end, end))
        events, lanes = [], itertools.count(1)
        for track, spans in sorted(tracks.items(), key=lambda item: (item[0] != "loop", item[0])):
            for lane in _lanes(list(_drawn(spans, end))):
                place = {"pid": os.getpid(), "tid": next(lanes)}
                events.append({"ph": "M", "name": "thread_name", "args": {"name": track}, **place})
                events += [self._event(span) | place for span in lane]
        return {"traceEvents": events, "otherData": {"dropped": dropped}}

    def _event(self, span: Span) -> dict[str, Any]:
        start, end = (round(max(0, t - self._start) * 1e6) for t in (span.start, span.end))
        shape = {"ph": "X", "dur": end - start} if end > start else {"ph": "i", "s": "t"}
        return {"name": span.name, "cat": span.kind, "ts": start, "args": span.details, **shape}


def _drawn(spans: list[Span], end: float) -> Iterator[Span]:
    reached = 0.0  # by this stream
    for span in spans:
        if span._latch is not None:
            pending = span._latch.status == PENDING
            finish = end if pending else hooks.finish_time(span._latch)
            start = max(span.start, min(reached, finish))
            reached = max(reached, finish)
            name = "unfinished" if pending else "busy"
            yield Span("fence", name, span.track, start, max(start, finish))
        elif span.kind == "task_resumed":  # any number of waits may overlap
            details = {"waited_ms": round((span.end - span.start) * 1e3, 3)}
            yield dataclasses.replace(span, name="task resumed", start=span.end, details=details)
        else:
            yield span


def _lanes(spans: list[Span]) -> list[list[Span]]:
    """The format lets spans nest, but not cross. One that would gets another lane."""
    lanes: list[tuple[list[Span], list[float]]] = []  # each with the ends of its open spans
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        for lane, ends in lanes:
            while ends and ends[-1] <= span.start:
                ends.pop()
            if not ends or span.end <= ends[-1]:
                lane.append(span)
                ends.append(span.end)
                break
        else:
            lanes.append(([span], [span.end]))
    return [lane for lane, _ in lanes]
