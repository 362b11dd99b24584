"""One run of a pipeline: what `async with` gives."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, NoReturn, Self, TypeVar

from aiotensor import backends
from aiotensor._crew import Crew
from aiotensor._errors import ClosedError
from aiotensor._pipeline.channel import Channel, Stopped
from aiotensor._pipeline.port import Port
from aiotensor._pipeline.stages import Post, Stage
from aiotensor._pipeline.stats import PipelineStats, StageStats
from aiotensor._process import inherited, this_process
from aiotensor._tracing.registry import register_group
from aiotensor.backends._streams import hand_over_nest

T_co = TypeVar("T_co", covariant=True)
Length = Callable[[], int | None]


class Items(Generic[T_co]):
    """What entering a pipeline gives, for `async for`. Several tasks may share them."""

    def __init__(self, stages: Sequence[Stage], length: Length, uses_device: bool) -> None:
        channels = [Channel(0), *(Channel(stage.floor) for stage in stages)]
        self._crew = Crew("pipeline", on_stop=partial(_abort, channels))
        self._process = this_process()
        self._stages, self._posts = stages, []
        repeatable = True
        for i, stage in enumerate(stages):
            name = f"stage {i}, {stage.name}"
            inbox, outbox = channels[i : i + 2]
            self._posts.append(Post(name, self._crew, inbox, outbox, length, repeatable))
            length = partial(_length_after, stage, length)
            repeatable &= stage.repeatable
        self._port = Port("consumer", channels[-1], channels[0], threaded=False)
        self._counters = register_group("pipeline", dict(self._readers()))
        self._uses_device = uses_device
        self._streams = backends.current_streams() if uses_device else []

    async def _start(self) -> None:
        self._port.switch("busy")
        try:
            # From the end, so that each new thread finds nothing to do and leaves us the GIL, and
            # so that a stage that refuses to start leaves the source untouched.
            for stage, post in zip(reversed(self._stages), reversed(self._posts), strict=True):
                stage.start(post)
        except BaseException as error:
            await self._close(type(error), may_wait=True)
            raise

    async def _close(self, exc_type: object, *, may_wait: bool) -> None:
        self._port.switch("done")
        self._counters.cancel()
        if self._process is this_process():
            await self._crew.close(failing=exc_type is not None, may_wait=may_wait)

    def __iter__(self) -> NoReturn:
        raise TypeError("read a pipeline's items with `async for`, not `for`")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        if self._process is not this_process():
            raise inherited("pipeline")
        try:
            item: T_co = await self._port.__anext__()
        except Stopped:
            raise ClosedError("this pipeline is closed: use it inside its `async with`") from None
        self._port.items += 1
        if self._uses_device:
            self._follow_stream(item)
        return item

    def __repr__(self) -> str:
        state = "closed" if self._crew.stopping else "open"
        return f"<items of a pipeline, {state}, {self._port.items:,} read>"

    def _follow_stream(self, item: object) -> None:
        """The stages made the item safe for the stream that was current at entry, and no other."""
        for stream in backends.current_streams():
            if stream not in self._streams:
                hand_over_nest(item, stream)

    def _readers(self) -> Iterator[tuple[str, Callable[[], float]]]:
        rows = [
            (stage.name, post.ports) for stage, post in zip(self._stages, self._posts, strict=True)
        ]
        for index, (name, ports) in enumerate([*rows, ("consumer", [self._port])]):
            for field in ("items", "busy", "starved", "blocked"):
                yield f"{index}_{name.partition('(')[0]}.{field}", partial(_read, ports, field)

    def stats(self) -> PipelineStats:
        """Each stage's items and times so far. It works after the block too."""
        rows = [
            StageStats.of(stage.name, list(post.ports))
            for stage, post in zip(self._stages, self._posts, strict=True)
        ]
        return PipelineStats((*rows, StageStats.of("consumer", [self._port])))


def _length_after(stage: Stage, length: Length) -> int | None:
    count = length()
    return None if count is None else stage.length(count)


def _read(ports: list[Port], field: str) -> float:
    value: float = getattr(StageStats.of("", list(ports)), field)
    return value


def _abort(channels: list[Channel]) -> None:
    for channel in channels:
        channel.abort()
