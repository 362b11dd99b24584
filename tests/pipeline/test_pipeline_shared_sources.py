"""Two readers of one source that keeps its position on itself."""

import itertools
import threading

import anyio
import pytest
from torch.utils.data import DataLoader

from aiotensor import mix, pipeline
from aiotensor._pipeline.guards import positions
from tests.helpers import PATIENCE, collect, eventually, soon
from tests.pipeline.test_pipeline_resuming import Stateful, stop_after

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")]

LENGTH = 10_000  # more than a run reads ahead
TWICE = "cannot be read twice at once"


def stream_of(length):
    import datasets

    return datasets.Dataset.from_dict({"n": range(length)}).to_iterable_dataset(3)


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


def test_a_mix_of_datasets_that_derive_from_one_resumes(monkeypatch):
    def build():
        stream = stream_of(LENGTH)
        return mix([numbers(stream), numbers(stream.filter(lambda row: row["n"] % 2))], until="all")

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
    def __init__(self, before_read=int):
        self.before_read = before_read

    def __iter__(self):
        self.left = iter(range(LENGTH))
        return self

    def __next__(self):
        self.before_read()
        return next(self.left)


def persistent_loader():
    return DataLoader(range(LENGTH), 100, num_workers=1, persistent_workers=True, collate_fn=list)


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(LENGTH), batch_size=None)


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


@pytest.mark.parametrize("make", [*KEEPERS.values(), stateful_loader])
def test_a_run_takes_the_source_over_from_one_that_was_left_open(make):
    p, seen = pipeline(make()), []
    with p as older:
        seen.append(next(older))
        assert list(p) == [*range(LENGTH)]
        with pytest.raises(RuntimeError, match=TWICE):
            seen.extend(older)
    assert seen == [*range(len(seen))]
    assert not positions._open


def test_a_persistent_loader_is_whole_after_a_look_at_its_first_batch():
    p = pipeline(persistent_loader()).unbatch()
    with p as older:
        assert next(older) == 0
        assert list(p) == [*range(LENGTH)]


def is_overtaken():
    return any(reading._lost is not None for reading in positions._open)


def test_a_run_waits_for_the_read_that_it_overtakes():
    def before_read():
        if next(reads) == 1:
            is_reading.set()
            eventually(is_overtaken)
            rewound.append(source.left is not left[0])

    reads, is_reading, rewound = itertools.count(), threading.Event(), []
    source = Rewinding(before_read)
    with pipeline(source):
        assert is_reading.wait(PATIENCE)
        left = [source.left]
        assert list(pipeline(source)) == [*range(LENGTH)]
    assert rewound == [False]


def test_a_run_that_has_not_begun_to_read_is_not_overtaken():
    class Opening(Rewinding):
        def __iter__(self):
            is_opening.set()
            assert may_go_on.wait(PATIENCE)
            return super().__iter__()

    is_opening, may_go_on = threading.Event(), threading.Event()
    p = pipeline(Opening())
    with p as older:
        try:
            assert is_opening.wait(PATIENCE)
            with pytest.raises(RuntimeError, match=TWICE):
                list(p)
        finally:
            may_go_on.set()
        assert list(older) == [*range(LENGTH)]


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


async def test_an_async_source_is_taken_over_too():
    p = pipeline(source := AsyncRewinding())
    async with p as older:
        await soon(lambda: source.reads == 2)
        async with p as newer:
            await soon(is_overtaken)
            source.may_go_on.set()
            assert [n async for n in newer] == [1, 2, 3]
        assert [await anext(older), await anext(older)] == [1, 2]
        with pytest.raises(RuntimeError, match=TWICE):
            await anext(older)


async def test_a_run_that_waits_to_take_over_can_be_left():
    p = pipeline(source := AsyncRewinding())
    async with p:
        await soon(lambda: source.reads == 2)
        async with p:
            await soon(is_overtaken)
    assert await collect(p) == [1, 2, 3]
