"""`Runnable`: the half of `Pipeline` that starts runs, and that a trainer talks to."""

import operator
import sys
from collections.abc import (
    Callable,
    Coroutine,
    Iterator,
    Mapping,
)
from functools import partial
from types import FrameType, TracebackType
from typing import Any, Generic, Literal, NoReturn, TypeVar

from aiotensor._base.arguments import require_count
from aiotensor._completion.loops import running_on
from aiotensor._pipeline.describing import stages
from aiotensor._pipeline.describing.epochs import Epochs, EpochSampler
from aiotensor._pipeline.describing.open_runs import OpenRuns, Owner, owner_of
from aiotensor._pipeline.describing.stages import Stage
from aiotensor._pipeline.planning.plan import Epoch, plan
from aiotensor._pipeline.planning.ranks import require_a_share, with_ranks
from aiotensor._pipeline.planning.saved_state import cannot_resume, read_state
from aiotensor._pipeline.running.items import Items
from aiotensor._reporting import hooks
from aiotensor._workers.private_loop import PrivateLoop

T_co = TypeVar("T_co", covariant=True)


class Runnable(Generic[T_co]):
    def __init__(self, chain: tuple[Stage, ...], fixed: Epoch | None = None) -> None:
        self._stages = chain
        self._epochs = Epochs(fixed)
        self._async_runs = OpenRuns[Items[T_co]](is_async=True)
        self._sync_runs = OpenRuns[PrivateLoop](is_async=False)

    def set_epoch(self, n: int) -> None:
        """Names the epoch of the next run, and drops a loaded state of an earlier one.

        Without it, each run is the epoch after the last. A pipeline from `epoch` stays as it is.

        Args:
            n: The epoch's number.

        Raises:
            ValueError: There are several ranks, and nothing gives each its share of the items. If
                you mean that, or the source differs by rank already, add `shard(0, 1)`.

        Example:
            loader = aiotensor.pipeline(range(100)).shuffle(seed=0)
            for epoch in range(3):
                loader.set_epoch(epoch)
                order = list(loader)
        """
        self._epochs.set(self._checked_epoch(n))

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest run, or the start of the next epoch if that run has ended.

        It is plain JSON data, but for what a source's own `state_dict` adds. It warns if it is of
        a run that could never be resumed, and raises `RuntimeError` if a stage has taken an
        optimizer's step.

        Example:
            loader = aiotensor.pipeline(range(100)).batch(10)
            for batch in loader:
                state = loader.state_dict()
        """
        return self._epochs.state().to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next run give only the items that were still to come, in the state's epoch.

        That run draws no seed. Items that `on_error` skipped stay skipped, and a replay that has to
        skip another raises, since the later items would shift. A `take` may have another count,
        unless a stage that replays, a `mix` or a `repeat` comes after it.

        Args:
            state: What `state_dict` gave, of this pipeline or of one of its runs.

        Raises:
            ValueError: The state is damaged, or has a newer format. Before the run's first item: it
                is from another job, or nothing shows that the source will have the same order, as
                when that is read from the start and its items hold no names, numbers or arrays.

        Example:
            loader = aiotensor.pipeline(range(100)).batch(10)
            loader.load_state_dict(loader.state_dict())
        """
        self._epochs.load(read_state(state))

    @property
    def sampler(self) -> EpochSampler:
        """Has a `set_epoch`, since Lightning looks for that only here."""
        return EpochSampler(self._set_epoch_by_sampler)

    batch_sampler = None  # which Lightning reads of any loader that has a `sampler`

    def __len__(self) -> int:
        return stages.length_of(with_ranks(self._stages))

    def __bool__(self) -> Literal[True]:
        return True

    def __repr__(self) -> str:
        return f"<pipeline: {', '.join(stage.name for stage in self._stages)}>"

    def __aiter__(self) -> NoReturn:
        raise TypeError("enter the pipeline first: `async with p as items: async for x in items:`")

    def __aenter__(self) -> Coroutine[Any, Any, Items[T_co]]:
        return self._enter_async(owner_of(sys._getframe(1)))

    def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> Coroutine[Any, Any, None]:
        return self._async_runs.pop(owner_of(sys._getframe(1)))._close(exc_type, traceback)

    def __enter__(self) -> Items[T_co]:
        caller = sys._getframe(1)
        items, loop = self._enter_sync(caller)
        self._sync_runs.add(owner_of(caller), loop)
        return items

    def __exit__(self, exc_type: type[BaseException] | None, *_: object) -> None:
        self._sync_runs.pop(owner_of(sys._getframe(1))).leave(exc_type)

    def __iter__(self) -> Iterator[T_co]:
        items, loop = self._enter_sync(sys._getframe(1))
        try:
            yield from items
        except BaseException as error:  # GeneratorExit too, for a loop that was abandoned
            loop.leave(type(error))
            raise
        loop.leave(None)

    def _checked_epoch(self, n: int) -> int:
        require_a_share(self._stages)
        return require_count(n, "n", least=0)

    def _set_epoch_by_sampler(self, n: int) -> None:
        self._epochs.set_by_sampler(self._checked_epoch(n), self._has_length())

    def _has_length(self) -> bool:
        return operator.length_hint(self, -1) >= 0

    def _new_run(self, loop: PrivateLoop | None) -> Items[T_co]:
        epoch = self._epochs.next_run()
        items: Items[T_co] = Items(plan(self._stages, epoch), loop)
        last = self._stages[-1]
        is_set = epoch.is_named and self._epochs.fixed is None
        skips = isinstance(last, stages.Skip) and last.count > 0
        if skips and is_set and not (epoch.saved or epoch.is_over or self._has_length()):
            items._cursor.checks.append(partial(_require_a_rest, items._cursor.items_read))
        return items

    async def _enter_async(self, owner: Owner) -> Items[T_co]:
        items: Items[T_co] = self._new_run(loop=None)
        await items._start()
        self._epochs.add(items._cursor)
        self._async_runs.add(owner, items)
        return items

    def _enter_sync(self, caller: FrameType) -> tuple[Items[T_co], PrivateLoop]:
        if running_on():
            for stage in stages.all_stages(self._stages):
                if stage.needs_a_loop:
                    raise RuntimeError(
                        f"stage {stage.number}, {stage.name}, is async, and `for` or `with` would "
                        "block this thread's running loop: use `async with` and `async for`"
                    )
            hooks.report_blocking(caller, "pipeline")
        loop = PrivateLoop()
        items: Items[T_co] = self._new_run(loop)
        loop.enter(items._start, items._close, items._supervisor.stop)
        self._epochs.add(items._cursor)
        return items, loop


def _require_a_rest(items_read: Callable[[], int]) -> None:
    """With no length, transformers' `Trainer` takes all its steps so far to be of epoch 0.

    It would skip that epoch whole, and then repeat the later ones from their start.
    """
    if not items_read():
        raise cannot_resume(
            "skip() has left out the whole epoch. A trainer cannot tell which epoch it was in "
            "when a pipeline has no length, so give it all the epochs as one: pipeline(lambda: "
            "(batch for n in itertools.count() for batch in loader.epoch(n))).shard(0, 1)"
        )
