"""`StageRun`: one stage's place in one run, and the ways to start a thread or task for it."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiotensor._completion.completion import READY, Completion
from aiotensor._completion.pausing import pausable
from aiotensor._pipeline.describing.stages import Stage
from aiotensor._pipeline.guards.async_items import GuardedAsyncItems
from aiotensor._pipeline.guards.draws import Later, Pacer
from aiotensor._pipeline.guards.training import call_at_optimizer_steps
from aiotensor._pipeline.running.channel import Channel, Stopped
from aiotensor._pipeline.running.stage_worker import StageWorker
from aiotensor._workers.supervisor import Supervisor
from aiotensor._workers.user_call import is_exit_request

Body = Callable[[StageWorker], Coroutine[Any, Any, None]]
Write = Callable[[AsyncIterator[Any]], Coroutine[Any, Any, None]]


@dataclass
class StageRun:
    name: str  # as errors give it
    earlier: Sequence[Stage]
    supervisor: Supervisor
    inbox: Channel
    outbox: Channel
    workers: list[StageWorker] = field(default_factory=list)
    started: Completion = READY  # a stage that forks finishes it when it has
    pacer: Pacer | None = None  # if its draws from the random generators must repeat
    later: Later | None = None  # the stages up to the consumer, if a sync loop's draws must repeat
    on_optimizer_step: Callable[[], None] = lambda: None

    def start_worker(self, body: Body, *, threaded: bool, closes: bool = True) -> None:
        """Starts a thread or task. An error of `body` follows its items into the outbox.

        If the worker `closes` the outbox, the stage's items end when `body` returns.
        """
        worker = StageWorker(self.name, self.inbox, self.outbox, threaded=threaded)
        self.workers.append(worker)

        async def main() -> None:
            try:
                worker.switch("busy")
                call_at_optimizer_steps(self.on_optimizer_step)
                await body(worker)
                if closes:
                    worker.outbox.close(worker.items)
            except Stopped:
                pass
            except BaseException as error:
                if not threaded and is_exit_request(error) and not worker.inbox.carries(error):
                    raise
                if not self.supervisor.stopping:
                    worker.outbox.close(worker.items, worker.annotate(error))
            finally:
                worker.switch("done")

        async def main_of_thread() -> None:
            with pausable():  # around `main`, since not every error can pass through a `with`
                await main()

        if threaded:
            self.supervisor.start_thread(main_of_thread)
        else:
            self.supervisor.start_task(main)

    def start_generator(self, generate: Callable[[StageWorker], Iterator[object]]) -> None:
        """Starts a thread that writes what `generate(worker)` yields."""

        async def body(worker: StageWorker) -> None:
            items = generate(worker)
            try:
                worker.write(items if self.pacer is None else self.pacer.over(items, worker))
            finally:
                self.close_iterator(worker, items)

        self.start_worker(body, threaded=True)

    def start_async_generator(
        self, generate: Callable[[AsyncIterator[Any]], AsyncIterable[object]]
    ) -> None:
        """Starts a task that writes what `generate(inbox)` yields."""

        async def body(worker: StageWorker) -> None:
            items: object = generate(worker)
            if not isinstance(items, AsyncIterable):
                if hasattr(items, "close"):  # a coroutine, which would warn if it were dropped
                    items.close()
                raise TypeError(
                    f"pipe's function returned a {type(items).__name__}: write an `async def` that "
                    "takes the items and yields"
                )
            await self.write_all_async(worker, items, partial(write, worker))

        async def write(worker: StageWorker, items: AsyncIterator[Any]) -> None:
            await GuardedAsyncItems(items).write_rest(worker)

        self.start_worker(body, threaded=False)

    def close_iterator(self, worker: StageWorker, items: Iterator[object]) -> None:
        try:
            if hasattr(items, "close"):
                items.close()
        except Exception as error:
            self.supervisor.report(worker.annotate(error))

    async def write_all_async(
        self, worker: StageWorker, source: AsyncIterable[object], write: Write
    ) -> None:
        """Awaits `write` of the source's iterator, and closes the iterator however that ends."""
        items = aiter(source)
        # It is closed in here, because on trio its own cancel scopes are nested in ours.
        with self.supervisor.interruptible() as interruptible:
            try:
                if not self.supervisor.stopping:
                    await write(items)
            except Exception as error:
                if not self.supervisor.stopping:
                    raise
                self.supervisor.report(worker.annotate(error))  # from its clean-up, as we stop it
            finally:
                interruptible.shield()
                try:
                    if hasattr(items, "aclose"):
                        await items.aclose()
                except Exception as error:
                    self.supervisor.report(worker.annotate(error))
