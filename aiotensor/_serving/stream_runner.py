"""The thread of a `StreamBatcher`, which admits sequences, has steps launched, and reads them."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from time import perf_counter
from typing import Any

import torch

from aiotensor._base._core import PENDING, Mailbox
from aiotensor._base.arguments import refuse_coroutine
from aiotensor._completion.threads import logger
from aiotensor._serving.calling import Caller, CallOptions
from aiotensor._serving.failures import with_own_errors
from aiotensor._serving.request import EXPIRED
from aiotensor._serving.request_queue import NoBatch, RequestQueue
from aiotensor._serving.sequences import Allowance, Member, Roster, StreamSequence
from aiotensor._serving.stream_feeds import Feeds
from aiotensor._serving.stream_launcher import Launcher, Step, StepFunction
from aiotensor._waiting.ready import wait
from aiotensor._workers.supervisor import Supervisor
from aiotensor._workers.user_call import device_fault

_PAUSE = 0.05  # seconds between looks at whether a loop that is behind still runs
_LOOK_INTERVAL = 0.5  # seconds between looks at whether the idle sessions' loops have closed
_LOOPS_HEAD_START = 0.0005  # seconds at most: the loop wakes us when it has taken its turn


@dataclass(frozen=True)
class StreamOptions:
    """The arguments of `StreamBatcher` that `Batcher` lacks."""

    step: StepFunction
    start: StepFunction | None
    max_size: int
    max_new: int
    max_new_cost: float
    max_buffer: int
    max_total_cost: float
    done: Callable[[StreamSequence[Any], Any], object] | None
    release: Callable[[StreamSequence[Any]], object] | None


class StreamRunner:
    """All but `oldest_start` runs on the one thread, so it needs no lock."""

    def __init__(
        self,
        call: CallOptions,
        options: StreamOptions,
        requests: RequestQueue,
        supervisor: Supervisor,
    ) -> None:
        self._in_flight = call.in_flight
        self._options = options
        self._requests = requests
        self._supervisor = supervisor
        self._caller = Caller(call, supervisor, requests.meters)
        self._launcher = Launcher(options.start, options.step, self._caller, supervisor)
        self._mailbox = Mailbox(watchable=False)
        self.wake = self._mailbox.post
        supervisor.call_at_stop(self.wake)
        self.roster = Roster(options.max_size, self.wake)
        self.feeds = Feeds(requests, options.max_buffer, self._on_progress)
        self._steps = self._launcher.unread
        self._busy_since: float | None = None  # in the user's code, or reading a step
        self._has_just_started = False  # the last call was of `start`
        self._is_paused = False
        self._next_look = 0.0

    def start(self) -> None:
        self._supervisor.start_thread(self._serve)

    def oldest_start(self) -> float | None:
        starts = [self._busy_since, *(step.started for step in self._steps.copy())]
        return min(filter(None, starts), default=None)

    async def _serve(self) -> None:
        with torch.inference_mode():
            try:
                while await self._advance():
                    pass
            except BaseException as error:  # however it ends, no stream is left waiting
                self._requests.abort(None if self._supervisor.stopping else error)
            finally:
                self._steps.clear()
                self._release(list(self.roster.members.values()))
                self._busy_since = None

    async def _advance(self) -> bool:
        """Launches a step, or reads one, or sleeps. Returns False when there will be no more."""
        while self._mailbox.take():  # which gives only so many, and each input has posted one
            pass
        if self._supervisor.stopping:
            return False
        self._end_sessions_of_closed_loops()
        self.roster.unpark_stirred()
        self._release_ended()
        if self._steps and (len(self._steps) >= self._in_flight or self._oldest_is_ready()):
            await self._read_oldest()
            return True
        self.roster.park_idle()
        if not self._loop_is_behind() and await self._launch_next():
            return True
        if self._steps:
            await self._read_oldest()
        elif self._requests.is_closed and self._end_idle_sessions():
            pass
        elif self._requests.is_finished():
            return False
        else:
            longest = _LOOK_INTERVAL if self.roster.has_parked() else math.inf
            self._mailbox.wait(_PAUSE if self._is_paused else longest)
        return True

    async def _launch_next(self) -> bool:
        """Returns whether there was anything to do.

        Calls of `start` and of `step` alternate, so that newcomers cannot starve running sequences.
        """
        self._busy_since = perf_counter()
        try:
            running = [m for m in self.roster.active if m.launched and m.wants_a_step()]
            has_start = self._options.start is not None
            new = [] if running and self._has_just_started else await self._newcomers()
            self._has_just_started = has_start and bool(new)
            members = new if self._has_just_started else running
            if new and not has_start:  # a session may have had its slot for a long time
                members = sorted(running + new, key=attrgetter("number"))
            if not members:
                return False
            await self._launcher.launch(members, is_start=self._has_just_started)
            return True
        finally:
            self._busy_since = None

    async def _newcomers(self) -> list[Member]:
        """Those for their first step: sessions that have a slot, and then requests that get one."""
        options, roster = self._options, self.roster
        new = Allowance(options.max_new, options.max_new_cost)
        for member in roster.active:
            if not member.launched and member.wants_a_step():
                if member.request.cost > new.room():
                    return new.members
                new.add(member)
        while roster.free_slots:
            room = min(new.room(), options.max_total_cost - roster.cost)
            taken = self._requests.take_one(room, self.wake)
            if isinstance(taken, NoBatch):
                break
            [request] = taken
            if request.future.done() or request.has_expired(perf_counter()):
                self._requests.send(taken, [EXPIRED])  # which a cancelled one ignores
                continue
            try:
                [item] = await self._launcher.move_for_start([request.item])
            except Exception as error:
                self._requests.send(taken, [device_fault(error) or error])
                continue
            member = roster.admit(taken, item, has_done=options.done is not None)
            self._requests.stats.running = len(roster.members)
            if member.wants_a_step():
                new.add(member)
        return new.members

    def _oldest_is_ready(self) -> bool:
        fence = self._steps[0].fence
        fence.poll()
        return fence.latch.status != PENDING

    async def _read_oldest(self) -> None:
        step = self._steps[0]
        outputs: Sequence[object]
        try:
            if isinstance(step.outputs, list):
                outputs = step.outputs
                await wait(step.fence, None)
            else:
                outputs = await step.outputs.result()
        except Exception as error:
            outputs = [device_fault(error) or error] * len(step.members)
        self._caller.count_finish(step.started, step.launched)
        outputs = with_own_errors([member.request for member in step.members], outputs)
        for index, (member, output) in enumerate(zip(step.members, outputs, strict=True)):
            if not (member.buffer.is_computed or member.buffer.has_ended):
                self._pass_on(member, output, step, index)
        if step.counts == [0]:
            self._post_and_step_aside()
        else:
            self.feeds.post()
        self._steps.popleft()

    def _post_and_step_aside(self) -> None:
        """For a lone request's first output, which would wait while the next step keeps the GIL."""
        self._is_paused = True
        self.feeds.post()
        self._mailbox.wait(_LOOPS_HEAD_START)
        self._is_paused = False

    def _pass_on(self, member: Member, output: object, step: Step, index: int) -> None:
        if isinstance(output, BaseException):
            self._end(member, output)
            return
        count, answered = step.counts[index], step.inputs[index]
        is_last = count + 1 == member.max_steps
        if self._options.done is not None:
            member.sequence.steps = count
            try:
                is_last |= self._is_done(member, output)
            except BaseException as error:
                self._end(member, *with_own_errors([member.request], [error]))
                return
        if answered is not None:
            self.feeds.add_output(member, (answered, output))
        elif output is not None:
            self.feeds.add_output(member, output)
        if is_last:
            self._end(member, None)

    def _is_done(self, member: Member, output: object) -> bool:
        """Calls `done` with the state of the output's own step, though later steps have run."""
        sequence, own = member.sequence, member.states.popleft()
        if output is None or self._options.done is None:
            return False
        latest, sequence.state = sequence.state, own
        try:
            verdict = self._options.done(sequence, output)
        finally:
            if sequence.state is not own:  # `done` has assigned one, which holds until a step does
                member.states = deque(sequence.state if x is own else x for x in member.states)
            if latest is not own:
                sequence.state = latest
        if verdict is not False:
            refuse_coroutine(verdict, "done")
        return bool(verdict) or sequence._is_finished

    def _end(self, member: Member, outcome: object) -> None:
        self.feeds.add_end(member, outcome)
        if member.session:
            self.roster.stir(member.buffer)

    def _end_idle_sessions(self) -> bool:
        """At a normal exit, which finishes the submitted inputs and waits for no more."""
        idle = [m for m in self.roster.members.values() if m.session and not m.session.inputs]
        for member in idle:
            if member.session and not member.has_ended():
                member.session.reason = "its batcher's block has ended"
                self._end(member, None)
        self.feeds.post()
        self._release(idle)
        return bool(idle)

    def _end_sessions_of_closed_loops(self) -> None:
        """Nothing else would: the idle timer was that loop's, and a loop tells nobody of its end.

        The collector cannot leave such a block either, since a session's input refers to its task.
        """
        if self.roster.has_parked() and perf_counter() >= self._next_look:
            for member in self.roster.parked_on_closed_loops():
                self._end(member, None)
            self.feeds.post()
            self._next_look = perf_counter() + _LOOK_INTERVAL

    def _loop_is_behind(self) -> bool:
        self._is_paused = True  # before we look, so that a loop that catches up wakes us
        self._is_paused = self.feeds.need_a_pause(self.roster.active)
        self._release_ended()
        return self._is_paused

    def _release_ended(self) -> None:
        self._release([m for m in self.roster.active if m.buffer.is_computed or m.buffer.has_ended])

    def _release(self, members: list[Member]) -> None:
        for member in members:
            if self._options.release is not None:
                self._busy_since = perf_counter()  # so that a health check sees it hang
                member.sequence.steps = member.launched
                try:
                    refuse_coroutine(self._options.release(member.sequence), "release")
                except BaseException:
                    logger.exception("exception in release, for slot %d", member.slot)
                self._busy_since = None
            del member.sequence  # a step in flight, or an error's traceback, may keep the member
            member.states.clear()
            self.roster.remove(member)
            self._requests.stats.running = len(self.roster.members)
            self._requests.replace(member.taken, [])

    def _on_progress(self) -> None:
        if self._is_paused:
            self.wake()
