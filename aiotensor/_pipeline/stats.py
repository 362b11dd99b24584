"""Where a pipeline's time goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

from aiotensor._tracing import hooks

State = Literal["busy", "starved", "blocked", "done"]


class Meter:
    """The time of one thread or task. It reads the clock only around a wait."""

    def __init__(self, name: str) -> None:
        self.name, self.items = name, 0
        self._end_span: Callable[[], None] | None = None
        self._seconds: dict[State, float] = {"busy": 0, "starved": 0, "blocked": 0, "done": 0}
        self._now: tuple[State, float] = "busy", perf_counter()

    def switch(self, state: State) -> float:
        """Returns how long the last state lasted."""
        (last, since), self._now = self._now, (state, now := perf_counter())
        self._seconds[last] += now - since
        if self._end_span is not None:
            end, self._end_span = self._end_span, None
            end()
        if state == "busy" and hooks.wanted():
            self._end_span = hooks.begin("stage", self.name, track=self.name)
        return now - since

    def seconds(self, state: State) -> float:
        total, (current, since) = self._seconds[state], self._now
        return total + (perf_counter() - since if state == current else 0)


@dataclass(frozen=True)
class StageStats:
    """Times are in seconds, averaged over the stage's threads or tasks."""

    name: str
    items: int  # handed on
    busy: float
    starved: float  # waiting for the stage before
    blocked: float  # waiting for the stage after

    @classmethod
    def of(cls, name: str, meters: Sequence[Meter]) -> "StageStats":
        states: list[State] = ["busy", "starved", "blocked"]
        times = [sum(m.seconds(state) for m in meters) / (len(meters) or 1) for state in states]
        return cls(name, sum(meter.items for meter in meters), *times)


@dataclass(frozen=True, repr=False)
class PipelineStats:
    """A snapshot. The last of `stages` is the consumer: the body of the `async for`."""

    stages: tuple[StageStats, ...]

    @property
    def bottleneck(self) -> StageStats:
        return max(self.stages, key=lambda stage: stage.busy)

    def __repr__(self) -> str:
        width, slowest = max(len(stage.name) for stage in self.stages), self.bottleneck
        lines = [f"{'stage':{width}}{'items':>11}{'busy':>10}{'starved':>10}{'blocked':>10}"]
        for stage in self.stages:
            times = "".join(f"{t:9.2f}s" for t in (stage.busy, stage.starved, stage.blocked))
            mark = "  <- bottleneck" if stage is slowest else ""
            lines.append(f"{stage.name:{width}}{stage.items:11,}{times}{mark}")
        return "\n".join(lines)
