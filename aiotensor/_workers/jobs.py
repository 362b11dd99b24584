"""A job: work for a thread of ours that reads inputs from the device, and launches work there."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from aiotensor._completion.completion import READY, Completion
from aiotensor._workers.modes import Modes

T = TypeVar("T")


@dataclass(slots=True)
class Outcome(Generic[T]):
    """How a job ended on the host. Its work on the device is over when `done` finishes."""

    result: T | None = None
    error: BaseException | None = None
    done: Completion = READY

    def unwrap(self) -> T:
        """Returns the result, or raises the error."""
        if self.error is None:
            return self.result  # type: ignore[return-value]
        error, self.error = self.error, None
        try:
            raise error
        finally:
            del error, self  # its traceback keeps this frame


class Job(Generic[T]):
    """Whoever runs one waits for `prepare()`, and then calls `execute`."""

    def prepare(self) -> Completion:
        """Returns what must finish before the job may start. Until then it can be dropped."""
        return READY

    def run(self) -> T:
        raise NotImplementedError

    def settle(self, result: T | None) -> Completion:
        """Returns what must finish before the result is valid. It runs even if `run` raised."""
        return READY

    def execute(self, modes: Modes) -> Outcome[T]:
        """Calls `run` in `modes`, and then `settle`. It never raises."""
        outcome: Outcome[T] = Outcome()
        try:
            outcome.result = modes.run(self.run)
        except BaseException as error:
            outcome.error = error
        try:
            outcome.done = self.settle(outcome.result)
        except BaseException as error:
            if outcome.error is None:
                outcome.error = error
        try:
            return outcome
        finally:
            del self, outcome  # the error's traceback keeps this frame
