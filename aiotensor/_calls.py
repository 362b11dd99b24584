"""Calls on our own threads: starting them in order, dropping them, and awaiting them."""

import atexit
import threading
import weakref
from functools import partial
from typing import Generic, TypeVar

from aiotensor._core import PENDING
from aiotensor._dispatch import block, dispatcher, new_token
from aiotensor._errors import ClosedError
from aiotensor._loops import wait
from aiotensor._markers import READY, Marker
from aiotensor._modes import Modes
from aiotensor._process import per_process
from aiotensor._threads import Serial

T = TypeVar("T")


class Job(Generic[T]):
    """What a call does. Its methods run in this order, with the caller's streams current."""

    def prepare(self) -> Marker:
        """What must finish before the call counts as started. Until then it can be dropped."""
        return READY

    def run(self) -> T:
        """Runs in the caller's modes."""
        raise NotImplementedError

    def settle(self, result: T | None) -> Marker:
        """What must finish before the await ends. It runs even if `run` raised."""
        return READY


class Call(Generic[T]):
    """A job that a `Runner` has accepted."""

    def __init__(self, unstarted: "dict[Call[T], Job[T]]") -> None:
        self._unstarted = unstarted  # whoever pops the call from here decides its fate
        self._modes = Modes()
        self._marker = Marker()
        self._result: T | None = None
        self._error: BaseException | None = None

    async def outcome(self, after: Marker = READY) -> T:
        """Cancelling drops the call if it has not started, and otherwise leaves it to finish."""
        try:
            if after is not READY:
                await wait(after, None)
                after = READY
            await wait(self._marker, None, on_threads=True)
            if self._error is not None:
                raise self._error
            return self._result  # type: ignore[return-value]
        except BaseException:
            self.drop(ClosedError("the call was abandoned"))
            raise
        finally:
            del self, after  # a traceback keeps this frame

    def drop(self, error: BaseException) -> None:
        if self._unstarted.pop(self, None) is not None:
            self._marker.finish(error)

    def _execute(self) -> None:
        job = self._unstarted.get(self)
        if job is None:
            return
        try:
            self._modes.select_streams()
            inputs = job.prepare()
            if inputs.latch.status == PENDING:
                block([inputs.latch, self._marker.latch])  # dropping the call ends this too
            if (error := inputs.error()) is not None:
                raise error
        except BaseException as error:
            self.drop(error)
            return
        if self._unstarted.pop(self, None) is None:
            return
        try:
            self._result = self._modes.run(job.run)
        except BaseException as error:
            self._error = error
        try:
            outputs = job.settle(self._result)
        except BaseException as error:
            self._marker.finish(error if self._error is None else self._error)
        else:
            del job  # so that the arguments are not ours any more when the caller resumes
            self._marker.follow([outputs])
        finally:
            del self


class Runner:
    """One thread that runs calls in order."""

    def __init__(self, name: str, linger: float | None) -> None:
        self._serial = Serial(name, linger)
        self._unstarted: dict[Call[object], Job[object]] = {}
        _runners().add(self)

    def submit(self, job: Job[T], after: Marker = READY) -> Call[T]:
        """The call joins the queue once `after` has finished, so it holds up no other."""
        if self._serial.thread is threading.current_thread():
            raise RuntimeError("a call would wait for ever for its own worker: call fn directly")
        unstarted: dict[Call[T], Job[T]] = self._unstarted  # type: ignore[assignment]
        call = Call(unstarted)
        unstarted[call] = job
        try:
            if _exiting:  # looked at after the call is listed, so one side drops it
                raise ClosedError(_EXITING)
            if after.latch.status == PENDING:
                enqueue = partial(self._serial.submit, call._execute, borrow=True)
                dispatcher().add(after.latch, new_token(), enqueue)
            else:
                self._serial.submit(call._execute)
        except BaseException:
            unstarted.pop(call, None)
            raise
        return call

    def drop_unstarted(self, reason: str) -> None:
        for call in list(self._unstarted):
            call.drop(ClosedError(reason))

    def stop(self) -> Marker:
        """Lets the thread end. The marker finishes when the calls queued so far have returned."""
        if not self._serial.busy:
            return READY
        drained = Marker()
        self._serial.submit(self._serial.retire, borrow=True)
        self._serial.submit(drained.finish, borrow=True)
        return drained

    def join(self) -> None:
        """For after `stop`, when the thread has only a few instructions left."""
        if self._serial.thread is not None:
            self._serial.thread.join()


_EXITING = "the call was not run: the interpreter is exiting"
_exiting = False
_runners = per_process(weakref.WeakSet[Runner])


@atexit.register
def _finish_running_calls() -> None:
    global _exiting
    _exiting = True
    runners = list(_runners())
    for runner in runners:
        runner.drop_unstarted(_EXITING)
    for runner in runners:
        block([runner.stop().latch])
