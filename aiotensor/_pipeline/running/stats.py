"""Where a pipeline's time goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

from aiotensor._reporting import hooks

State = Literal["busy", "starved", "blocked", "done"]


class StageTimer:
    """The time of one thread or task. It reads the clock only around a wait."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.items = 0  # handed on
        self._end_span: Callable[[], None] | None = None
        self._seconds: dict[State, float] = {"busy": 0, "starved": 0, "blocked": 0, "done": 0}
        self._now: tuple[State, float] = "busy", perf_counter()

    def switch(self, state: State) -> float:
        """Enters `state`, and returns how long the last one lasted."""
        last, since = self._now
        now = perf_counter()
        self._now = state, now  # in one step, since other threads read it
        self._seconds[last] += now - since
        if self._end_span is not None:
            end, self._end_span = self._end_span, None
            end()
        if state == "busy" and hooks.wanted():
            self._end_span = hooks.begin("stage", self.name, track=self.name)
        return now - since

    def seconds(self, state: State) -> float:
        total = self._seconds[state]
        current, since = self._now
        return total + (perf_counter() - since if state == current else 0)


@dataclass(frozen=True)
class StageStats:
    """One row of `PipelineStats`. Times are in seconds, averaged over the stage's threads or tasks.

    Example:
        async with aiotensor.pipeline(range(8)).map(str) as items:
            for stage in items.stats().stages:
                print(stage.name, stage.items, stage.busy, stage.starved, stage.blocked)
    """

    name: str
    items: int  # handed on
    busy: float
    starved: float  # waiting for the stage before
    blocked: float  # waiting for the stage after

    @classmethod
    def of(cls, name: str, timers: Sequence[StageTimer]) -> "StageStats":
        def mean(state: State) -> float:
            return sum(timer.seconds(state) for timer in timers) / (len(timers) or 1)

        items = sum(timer.items for timer in timers)
        return cls(name, items, mean("busy"), mean("starved"), mean("blocked"))


@dataclass(frozen=True, repr=False)
class PipelineStats:
    """What `Items.stats` returns. It prints as a table.

    The last of `stages` is the consumer: the body of the `async for`. The stages inside a `repeat`
    or a `mix` are listed too, a mix's under the name of their source.

    Example:
        async with aiotensor.pipeline(range(8)).map(str) as items:
            texts = [text async for text in items]
        print(items.stats().bottleneck.name)
    """

    stages: tuple[StageStats, ...]

    @property
    def bottleneck(self) -> StageStats:
        """The stage that was busy for longest."""
        return max(self.stages, key=lambda stage: stage.busy)

    def __repr__(self) -> str:
        width = max(len(stage.name) for stage in self.stages)
        slowest = self.bottleneck
        lines = [f"{'stage':{width}}{'items':>11}{'busy':>10}{'starved':>10}{'blocked':>10}"]
        for stage in self.stages:
            times = "".join(f"{t:9.2f}s" for t in (stage.busy, stage.starved, stage.blocked))
            mark = "  <- bottleneck" if stage is slowest else ""
            lines.append(f"{stage.name:{width}}{stage.items:11,}{times}{mark}")
        return "\n".join(lines)
