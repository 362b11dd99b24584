"""Two readers of one source that keeps its position on itself."""

import itertools
import operator
import threading

import anyio
import pytest
from torch.utils.data import DataLoader

from aiotensor import mix, pipeline
from aiotensor._pipeline.operators import source as source_stage
from tests.helpers import PATIENCE, collect, soon, turns
from tests.pipeline.test_pipeline_resuming import Stateful, stop_after

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")]

LENGTH = 10_000  # more than a run reads ahead
TWICE = "cannot be read twice at once"


def stream_of(length):
    import datasets

    return datasets.Dataset.from_dict({"n": range(length)}).to_iterable_dataset(3)


def stateful_loader(dataset=range(LENGTH)):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size=None)


def numbers(source):
    return pipeline(source).map(lambda row: int(row["n"] if isinstance(row, dict) else row))


WRAPPERS = {
    "itself": lambda stream: stream,
    "function": lambda stream: lambda: stream,
    "derived": lambda stream: stream.filter(bool),
    "column": lambda stream: stream["n"],
    "loader": lambda stream: DataLoader(stream, batch_size=None),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_reader_of_a_hugging_face_dataset_does_not_move_another(wrapper, monkeypatch):
    """The first has set its position to the start, and the second reads all before it goes on."""

    def prepare_and_wait(self, *args, **options):
        steps = prepare(self, *args, **options)
        if not is_held.is_set():
            is_held.set()
            assert may_go_on.wait(PATIENCE)
        return steps

    stream = stream_of(60)
    p = numbers(WRAPPERS[wrapper](stream))
    is_held, may_go_on = threading.Event(), threading.Event()
    prepare = type(stream)._prepare_ex_iterable_for_iteration
    monkeypatch.setattr(type(stream), prepare.__name__, prepare_and_wait)
    with p.epoch(0) as first:
        try:
            assert is_held.wait(PATIENCE)
            assert list(p.epoch(0)) == [*range(60)]
        finally:
            may_go_on.set()
        assert list(first) == [*range(60)]


@pytest.mark.parametrize("wrap", [WRAPPERS["itself"], stateful_loader])
def test_a_mix_of_datasets_that_derive_from_one_resumes(wrap, monkeypatch):
    def build():
        stream = stream_of(LENGTH)
        odd = stream.filter(lambda row: row["n"] % 2)
        return mix([numbers(wrap(stream)), numbers(wrap(odd))], until="all")

    monkeypatch.setattr("aiotensor._pipeline.planning.cursor._FREE_SECONDS", 1000)
    head, state = stop_after(build(), 9000)
    whole = head + list(build().epoch(0, resume=state))
    assert sorted(whole) == sorted([*range(LENGTH), *range(1, LENGTH, 2)])


def test_each_reader_of_a_hugging_face_dataset_has_its_own_epoch():
    def in_epoch(number):
        alone = stream_of(60)
        alone.set_epoch(number)
        return [(number, row["n"]) for row in alone]

    p = numbers(stream_of(60))
    tagged = [p.map(lambda n, tag=tag: (tag, n)).epoch(tag) for tag in (0, 3)]
    mixed = sorted(mix(tagged, until="all"), key=lambda pair: pair[0])
    assert mixed == in_epoch(0) + in_epoch(3)
    assert [n for _, n in mixed[60:]] != [*range(60)]


def test_interleave_leaves_a_hugging_face_dataset_at_its_start():
    stream = stream_of(60)
    start = stream.state_dict(), stream._ex_iterable.state_dict()
    rows = pipeline(range(2)).interleave(lambda _: stream)
    assert [row["n"] for row in rows] == sorted([*range(60)] * 2)
    assert (stream.state_dict(), stream._ex_iterable.state_dict()) == start


class Rewinding:
    def __iter__(self):
        self.left = iter(range(LENGTH))
        return self

    def __next__(self):
        return next(self.left)


def persistent_loader():
    return DataLoader(range(LENGTH), 1, num_workers=1, persistent_workers=True, collate_fn=list)


KEEPERS = {"stateful": lambda: Stateful(LENGTH), "rewinding": Rewinding}


@pytest.mark.parametrize("make", [*KEEPERS.values(), persistent_loader])
def test_a_mix_refuses_to_read_one_position_twice(make):
    p = pipeline(make())
    with pytest.raises(RuntimeError, match=TWICE):
        list(mix([p, p.filter(bool)]))


@pytest.mark.parametrize("kind", KEEPERS)
def test_the_cure_is_a_function_that_makes_a_new_one(kind):
    p = pipeline(KEEPERS[kind])
    assert sorted(mix([p, p], until="all")) == sorted([*range(LENGTH)] * 2)
    source = KEEPERS[kind]()
    with pytest.raises(RuntimeError, match=TWICE):
        list(mix([pipeline(lambda: source)] * 2))


def test_a_mix_may_read_a_stateful_loader_twice():
    p = mix([pipeline(stateful_loader()).take(50)] * 2, until="all").epoch(0)
    head, state = stop_after(p, 30)
    assert sorted(head + list(p.epoch(0, resume=state))) == sorted([*range(50)] * 2)


def test_a_stateful_loader_resumes_though_another_run_has_read_it_meanwhile(monkeypatch):
    monkeypatch.setattr("aiotensor._pipeline.planning.cursor._FREE_SECONDS", 1000)
    p = pipeline(stateful_loader()).epoch(0)
    with p as older:
        head = [next(older)]
        assert stop_after(p, 3)[0] == [0, 1, 2]
        head += itertools.islice(older, 9000)
        state = older.state_dict()
    assert head + list(p.epoch(0, resume=state)) == [*range(LENGTH)]


@pytest.mark.parametrize("kind", KEEPERS)
def test_a_run_takes_the_source_over_from_one_that_was_left_open(kind):
    p, seen = pipeline(KEEPERS[kind]()), []
    with p as older:
        seen.append(next(older))
        assert list(p) == [*range(LENGTH)]
        with pytest.raises(RuntimeError, match="a later run has taken over"):
            seen.extend(older)
    assert seen == [*range(len(seen))]


def test_a_persistent_loader_is_whole_after_a_look_at_its_first_batch():
    p = pipeline(persistent_loader())
    with p as older:
        assert next(older) == [0]
        assert list(p.take(100)) == [[n] for n in range(100)]
        with pytest.raises(RuntimeError, match=TWICE):
            list(older)


def test_a_look_at_a_mix_leaves_its_sources_to_the_next_run():
    p = mix([pipeline(Stateful(LENGTH)), pipeline(Rewinding())], until="all")
    with p as older:
        next(older)  # which one of the two has not begun to serve
        assert sorted(p) == sorted([*range(LENGTH)] * 2)


def test_a_source_may_run_a_pipeline_over_its_own_dataset():
    class Negated:
        def __iter__(self):
            yield from pipeline(self.dataset).map(operator.neg)

    source = Negated()
    source.dataset = Stateful(3)
    assert list(pipeline(source)) == [0, -1, -2]


@pytest.fixture
def overtaken(monkeypatch):
    """It is set once a run has told another to stop reading."""

    def end(*args):
        original(*args)
        event.set()

    event, original = threading.Event(), source_stage._end
    monkeypatch.setattr(source_stage, "_end", end)
    return event


def test_a_run_waits_until_the_reader_that_it_overtakes_has_closed_the_source(overtaken):
    class Logged(Stateful):
        def set_epoch(self, number):
            log.append(f"epoch {number}")

        def __iter__(self):
            try:
                yield 0
                is_reading.set()
                assert overtaken.wait(PATIENCE)
                yield from range(1, 5)
            finally:
                has_opened_again.wait(0.05)  # in vain, unless the newer run is early
                log.append("closed")

    log, is_reading, has_opened_again = [], threading.Event(), threading.Event()
    p = pipeline(Logged(5))
    with p.epoch(0) as older:
        assert next(older) == 0 and is_reading.wait(PATIENCE)
        assert list(p.epoch(1).map(lambda n: has_opened_again.set() or n)) == [*range(5)]
    assert log == ["epoch 0", "closed", "epoch 1", "closed"]


def test_an_older_run_that_is_slow_to_start_does_not_overtake_a_newer():
    def make():
        if not is_called.is_set():
            is_called.set()
            assert may_go_on.wait(PATIENCE)
        return source

    source, is_called, may_go_on = Rewinding(), threading.Event(), threading.Event()
    p = pipeline(make)
    with p as older:
        assert is_called.wait(PATIENCE)
        with p as newer:
            assert next(newer) == 0
            may_go_on.set()
            with pytest.raises(RuntimeError, match="a later run has taken over"):
                next(older)
            assert list(newer) == [*range(1, LENGTH)]


class AsyncRewinding:
    """Its second read waits."""

    def __init__(self):
        self.reads, self.may_go_on = 0, anyio.Event()

    def __aiter__(self):
        self.left = [3, 2, 1]
        return self

    async def __anext__(self):
        self.reads += 1
        if self.reads == 2:
            await self.may_go_on.wait()
        if not self.left:
            raise StopAsyncIteration
        return self.left.pop()

    async def aclose(self):
        await turns()
        self.left = []


async def test_an_async_source_is_taken_over_too(overtaken):
    p = pipeline(source := AsyncRewinding())
    async with p as older:
        await soon(lambda: source.reads == 2)
        async with p as newer:
            await soon(overtaken.is_set)
            source.may_go_on.set()
            assert [n async for n in newer] == [1, 2, 3]
        assert [await anext(older), await anext(older)] == [1, 2]
        with pytest.raises(RuntimeError, match=TWICE):
            await anext(older)


async def test_a_run_that_waits_to_take_over_can_be_left(overtaken):
    p = pipeline(source := AsyncRewinding())
    async with p:
        await soon(lambda: source.reads == 2)
        async with p:
            await soon(overtaken.is_set)
    assert await collect(p) == [1, 2, 3]
