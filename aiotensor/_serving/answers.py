"""Takes each request's outcome to the loop on which its caller sleeps."""

import itertools
from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from aiotensor._errors import ClosedError
from aiotensor._serving.backlog import Backlog, Batch, Request


class Failure:
    """An outcome that is raised. Whoever takes the error empties it, which breaks a cycle: the
    error's traceback keeps the batch, and so the alarm, and so this."""

    def __init__(self, error: BaseException) -> None:
        self.errors = [error]


EXPIRED = object()


class Answers:
    def __init__(self, backlog: Backlog) -> None:
        self._backlog, self._stats = backlog, backlog.stats

    def send(self, batch: Batch, outcomes: Sequence[object]) -> None:
        """From any thread. An outcome is a result, an exception or `EXPIRED`."""
        start = 0
        for bridge, group in itertools.groupby(batch, attrgetter("bridge")):
            requests = list(group)
            bridge.call_soon(
                partial(self.settle, requests, outcomes[start : start + len(requests)])
            )
            start += len(requests)
        self._backlog.divide(batch)

    def settle(self, requests: list[Request], outcomes: Sequence[object]) -> None:
        """On their loop."""
        stats = self._stats
        for request, outcome in zip(requests, outcomes, strict=True):
            if (alarm := request.alarm).done():
                continue
            if outcome is EXPIRED:
                stats.expired += 1
                outcome = Failure(TimeoutError(f"no result within {request.timeout} s"))
            elif isinstance(outcome, BaseException):
                stats.failed += 1
                outcome = Failure(_disarmed(outcome))
            else:
                stats.completed += 1
            alarm.set_result(outcome)

    def abort(self, cause: BaseException | None = None) -> None:
        requests = self._backlog.abort()
        errors = [ClosedError("the Batcher was closed before it had a result") for _ in requests]
        for error in errors:
            error.__cause__ = cause
        self.send(requests, errors)


def _disarmed(error: BaseException) -> BaseException:
    """Raised as they are, these would cancel a caller, or end the loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapper = RuntimeError(f"the batch function raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper
