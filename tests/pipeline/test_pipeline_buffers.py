"""A stage that refills one buffer.

Each test reads all the items before it looks at any, so the stage has run as far ahead as it can.
"""

import asyncio
import dataclasses
import itertools
import threading
import weakref
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from aiotensor import pipeline, tolist
from aiotensor._pipeline.guards import parts
from aiotensor._pipeline.guards.buffers import RING, BufferGuard
from tests.helpers import PATIENCE, collect, full, no_gc

COUNT = 3 * RING  # which outlasts the trial
NUMBERS = list(range(COUNT))

Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass
class Sample:
    x: object


def through_source(fill):
    return pipeline(lambda: (fill(number) for number in NUMBERS))


def through_async_source(fill):
    async def source():
        for number in NUMBERS:
            yield fill(number)

    return pipeline(source)


def through_async_map(fill):
    async def fill_later(number):
        await asyncio.sleep(0)
        return fill(number)

    return pipeline(NUMBERS).map(fill_later, concurrency=3)


def through_pipe(fill):
    async def piped(numbers):
        async for number in numbers:
            yield fill(number)

    return pipeline(NUMBERS).pipe(piped)


STAGES = {
    "source": through_source,
    "async source": through_async_source,
    "loader": lambda fill: pipeline(DataLoader(NUMBERS, collate_fn=lambda rows: fill(*rows))),
    "map": lambda fill: pipeline(NUMBERS).map(fill),
    "async map": through_async_map,
    "collate": lambda fill: pipeline(NUMBERS).batch(1, collate=lambda rows: fill(*rows)),
    "run": lambda fill: pipeline(NUMBERS).run(fill),
    "pipe": through_pipe,
}
every_stage = pytest.mark.parametrize("through", STAGES.values(), ids=STAGES)


@every_stage
def test_each_item_has_its_own_values(through):
    assert [int(x) for x in list(through(torch.zeros(()).fill_))] == NUMBERS


@every_stage
def test_a_reused_dict_gives_each_item_its_own(through):
    def fill(number):
        row["number"] = number
        row["tokens"][:] = [number]
        return row

    row = {"tokens": []}
    assert list(through(fill)) == [{"number": n, "tokens": [n]} for n in NUMBERS]


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda array: array, int),
        (lambda array: array.reshape(1, 1)[0, :].reshape(()), int),
        (torch.from_numpy, int),
        (lambda array: torch.from_numpy(array).expand(5), lambda x: int(x[4])),
        (lambda array: Pair(array, "name"), lambda pair: int(pair.x)),
        (Sample, lambda sample: int(sample.x)),
        (lambda array: [{"x": (array,)}], lambda nest: int(nest[0]["x"][0])),
        (lambda array: OrderedDict(x=array), lambda row: int(row["x"])),
        (lambda array: defaultdict(list, x=array), lambda row: int(row["x"])),
        (lambda array: UserDict(x=array), lambda row: int(row["x"])),
    ],
)
def test_a_buffer_is_found_behind_views_and_containers(wrap, unwrap):
    def source():
        for number in NUMBERS:
            buffer.fill(number)
            item = wrap(buffer)  # which the generator can still reach
            yield item

    buffer = np.zeros(())
    items = list(pipeline(source))
    assert list(map(unwrap, items)) == NUMBERS
    assert set(map(type, items)) == {type(wrap(buffer))}


@pytest.mark.parametrize("view", [lambda buffer: buffer, lambda buffer: memoryview(buffer)[:1]])
def test_bytes_that_are_read_into_a_buffer(view):
    def fill(number):
        buffer[0] = number
        return view(buffer)

    buffer = bytearray(2)
    assert [item[0] for item in list(through_source(fill))] == NUMBERS


def test_a_ring_of_buffers():
    ring = [torch.zeros(()) for _ in range(RING)]
    items = list(pipeline(NUMBERS).map(lambda number: ring[number % RING].fill_(number)))
    assert list(map(int, items)) == NUMBERS


ROWS = 2 * RING  # of a block, so the first rows have not come again when the trial ends
ROWS_OF = {
    "NumPy's rows": (np.zeros, iter),
    "torch's rows, which a tuple stores": (torch.zeros, iter),
    "slices": (torch.zeros, lambda block: (block[n : n + 1] for n in range(ROWS))),
    "rows as tensors": (np.zeros, lambda block: map(torch.from_numpy, block)),
    "rows as arrays": (torch.zeros, lambda block: iter(block.numpy())),
    "stored rows": (np.zeros, lambda block: iter(list(block))),
    "tensors with gaps between them": (
        lambda _: np.zeros((ROWS, 2)),
        lambda block: (torch.from_numpy(row[1:]) for row in block),
    ),
    "fields of a structured array": (
        lambda _: np.zeros(ROWS, [("x", float, 1)]),
        lambda block: (row["x"] for row in block),
    ),
}


def refilled_rows(make, rows_of, blocks=1):
    ring = [make((ROWS, 1)) for _ in range(blocks)]
    for first, block in zip(range(0, 4 * ROWS, ROWS), itertools.cycle(ring)):
        for number in range(ROWS):
            block[number] = first + number
        yield from rows_of(block)


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("kept", [0, 1 << 20])
@pytest.mark.parametrize(("make", "rows_of"), ROWS_OF.values(), ids=ROWS_OF)
def test_the_rows_of_a_refilled_block(make, rows_of, kept, blocks, monkeypatch):
    monkeypatch.setattr("aiotensor._pipeline.guards.buffers._MAX_KEPT", kept)
    rows = list(pipeline(lambda: refilled_rows(make, rows_of, blocks)))
    assert [row.item() for row in rows] == list(range(4 * ROWS))


def test_the_rows_of_a_structured_block():
    rows = list(pipeline(lambda: refilled_rows(lambda _: np.zeros(ROWS, [("x", int)]), iter)))
    assert [row["x"] for row in rows] == list(range(4 * ROWS))


def test_rows_inside_records_that_are_first_put_in_a_list():
    def source():
        for first in range(0, 4 * ROWS, ROWS):
            block[:, 0] = range(first, first + ROWS)
            records = [{"x": (row,)} for row in block]
            yield from records

    block = np.zeros((ROWS, 1))
    assert [record["x"][0].item() for record in list(pipeline(source))] == list(range(4 * ROWS))


@pytest.mark.parametrize("make", [lambda: {"done": False}, lambda: {"mask": torch.zeros(1)}])
def test_a_stored_record_beside_a_row_arrives_as_itself(make):
    table, records = torch.zeros(COUNT, 1), [make() for _ in NUMBERS]
    items = list(through_source(lambda number: (table[number], records[number])))
    assert [id(record) for _, record in items] == list(map(id, records))


def test_a_buffer_is_not_taken_for_an_input_that_had_its_address(monkeypatch):
    async def piped(inputs):
        async for array in inputs:
            del array
            for number in NUMBERS:
                buffer.fill(number)
                yield buffer

    def address(part):
        """The buffer is given the input's address as soon as that is free."""
        return "the input's" if part is not buffer or not alive else "another"

    def make_input(_):
        alive[0] = array = np.zeros(1)
        return array

    buffer, alive = np.zeros(()), weakref.WeakValueDictionary()
    monkeypatch.setattr(parts, "memory_of", address)
    assert list(map(int, list(pipeline([0]).map(make_input).pipe(piped)))) == NUMBERS


def test_a_guarded_pipe_lets_its_inputs_go():
    async def piped(inputs):
        async for _ in inputs:
            counts.append(len(taken))
            taken[len(counts)] = _["x"]
            yield buffer

    buffer, taken, counts = np.zeros(1), weakref.WeakValueDictionary(), []
    list(pipeline(range(500)).map(lambda _: {"x": np.zeros(1)}).prefetch(1).pipe(piped))
    assert (len(counts), max(counts) < 20, len(taken)) == (500, True, 0)


@pytest.mark.parametrize("stage", ["async source", "pipe", "shard", "shard in a process"])
def test_every_iterator_may_refill_a_block(stage):
    def read(_=None):
        return ({"x": row} for row in refilled_rows(np.zeros, iter))

    async def read_async(_=None):
        for row in read():
            yield row

    pipelines = {
        "async source": pipeline(read_async),
        "pipe": pipeline([0]).pipe(read_async),
        "shard": pipeline([0]).interleave(read),
        "shard in a process": pipeline([0]).interleave(read, processes=True),
    }
    assert [row["x"].item() for row in list(pipelines[stage])] == list(range(4 * ROWS))


@pytest.mark.parametrize(
    ("make", "view"),
    [
        (torch.zeros, lambda buffer: buffer[:]),
        (np.zeros, lambda buffer: buffer[:]),
        (np.zeros, torch.from_numpy),
        (torch.zeros, torch.Tensor.numpy),
        (lambda size: bytearray(8 * size), np.frombuffer),
    ],
)
def test_a_ring_that_is_too_large_to_keep_alive(make, view, monkeypatch):
    def fill(number):
        buffer = view(ring[number % RING])
        buffer[0] = number
        return buffer

    monkeypatch.setattr("aiotensor._pipeline.guards.buffers._MAX_KEPT", 0)
    ring = [make(1) for _ in range(RING)]
    assert [int(item[0]) for item in list(through_source(fill))] == NUMBERS


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_a_freed_address_is_not_taken_for_a_buffer(make, monkeypatch):
    def source():
        for _ in NUMBERS:
            array = make(1)
            yield array

    monkeypatch.setattr("aiotensor._pipeline.guards.buffers._MAX_KEPT", 0)
    monkeypatch.setattr(parts, "address_of", lambda part: "each has the address of the last")
    items = source()
    guard = BufferGuard(items)
    assert len(list(guard.over(items))) == COUNT
    assert not guard.is_needed


def test_tables_that_are_too_large_to_keep_alive_are_copied_once(monkeypatch):
    monkeypatch.setattr("aiotensor._pipeline.guards.buffers._MAX_KEPT", 0)
    table = torch.zeros(1 << 20)
    items = list(pipeline(NUMBERS).map(lambda number: (number, table)))
    assert all(given is table for _, given in items[1:])


def test_a_buffer_whose_first_values_are_all_the_same():
    buffer = torch.zeros(())
    items = list(pipeline(NUMBERS).map(lambda number: buffer.fill_(number // (2 * RING))))
    assert list(map(int, items)) == [number // (2 * RING) for number in NUMBERS]


def test_a_buffer_that_is_put_into_the_input():
    def add(row):
        row["x"] = buffer.fill_(row["number"])
        return row

    buffer, rows = torch.zeros(()), [{"number": number} for number in NUMBERS]
    assert [int(row["x"]) for row in list(pipeline(rows).map(add))] == NUMBERS


def test_a_buffer_on_an_executors_thread():
    with ThreadPoolExecutor(1) as pool:
        items = list(pipeline(NUMBERS).map(torch.zeros(()).fill_, executor=pool))
    assert list(map(int, items)) == NUMBERS


def test_each_thread_may_have_a_buffer():
    def fill(number):
        return vars(own).setdefault("buffer", torch.zeros(())).fill_(number)

    own = threading.local()
    assert list(map(int, list(pipeline(NUMBERS).map(fill, concurrency=3)))) == NUMBERS


@pytest.mark.anyio
async def test_threads_that_share_a_buffer_are_refused(monkeypatch):
    def fill(number):
        if number < 2:
            both.wait(PATIENCE)
        assert number == 0 or first_is_copied.wait(PATIENCE)
        return buffer.fill_(number)

    def note_and_tell(self, part):
        note(self, part)
        first_is_copied.set()

    both, first_is_copied, note = threading.Barrier(2), threading.Event(), BufferGuard._note
    monkeypatch.setattr(BufferGuard, "_note", note_and_tell)
    buffer = torch.zeros(())
    with pytest.raises(RuntimeError, match="concurrency=1 or processes=True"):
        await collect(pipeline(NUMBERS).map(fill, concurrency=2))


def test_threads_may_share_a_constant():
    mask = torch.ones(2)
    items = pipeline(NUMBERS).map(lambda number: (number, mask), concurrency=3)
    assert [(number, x.tolist()) for number, x in items] == [(n, [1, 1]) for n in NUMBERS]


@pytest.fixture
def copies(monkeypatch):
    made, copy_of = [], parts.copy_of
    monkeypatch.setattr(parts, "copy_of", lambda array: made.append(array.shape) or copy_of(array))
    return made


@every_stage
def test_new_arrays_are_not_copied(through, copies):
    items = through(lambda n: {"x": torch.full((2, 2), n).T, "y": [np.full(2, n)[1:]]})
    assert [int(item["y"][0][0]) for item in items] == NUMBERS
    assert not copies


@every_stage
def test_an_innocent_stage_leaves_the_guard_and_its_first_results_go(through, copies):
    def row(number):
        view = tensors[number][0]
        views.append(weakref.ref(view))
        return view

    tensors, views = [torch.full((2,), number) for number in NUMBERS], []
    with no_gc(), through(row) as items:
        assert list(map(int, itertools.islice(items, COUNT - 1))) == NUMBERS[:-1]
        assert not any(view() is not None for view in views[:RING])
    assert 0 < len(copies) <= RING + 6


@pytest.mark.parametrize(
    "read",
    [
        pipeline,
        lambda table: pipeline(table).shuffle(seed=0),
        lambda table: pipeline(NUMBERS).map(table.__getitem__),
        lambda table: pipeline([0]).interleave(lambda _: table),
    ],
    ids=["source", "shuffled", "map", "shard"],
)
def test_a_table_that_is_read_by_index_leaves_the_guard(read, copies):
    assert sorted(int(x) for [x] in read(TensorDataset(torch.arange(COUNT)))) == NUMBERS
    assert len(copies) == RING + 1


def test_tensors_that_are_zipped_are_not_copied(copies):
    table = torch.arange(COUNT)
    rows = pipeline(lambda: zip(table, table, strict=True))
    assert [int(x + y) for x, y in rows] == [2 * number for number in NUMBERS]
    assert not copies


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")
def test_quantized_rows():
    block = torch.quantize_per_tensor(torch.arange(float(COUNT)), 1, 0, torch.qint8)
    assert [row.item() for row in through_source(lambda n: block[n : n + 1])] == NUMBERS


@pytest.mark.parametrize("full", [np.full, torch.full])
def test_two_views_of_a_new_array_are_not_taken_for_a_block(full, copies):
    def source():
        for number in NUMBERS:
            tokens = full((4,), number)
            yield tokens[:2], tokens[2:]

    assert [int(x[0] + y[0]) for x, y in pipeline(source)] == [2 * n for n in NUMBERS]
    assert len(copies) == 2 * (RING + 1)


@pytest.mark.parametrize("name", sorted(set(STAGES) - {"loader"}))
@pytest.mark.parametrize("make", [lambda: {"label": None}, lambda: torch.zeros(1)])
def test_stored_records_arrive_as_themselves(name, make):
    records = [make() for _ in NUMBERS]
    items = list(STAGES[name](lambda number: records[number]))
    assert list(map(id, items)) == list(map(id, records))


def test_what_is_only_passed_on_arrives_as_itself():
    async def piped(items):
        async for item in items:
            yield item

    row = {"x": torch.ones(1)}
    items = pipeline([row] * 3).map(lambda x: x).pipe(piped).run(lambda x: x)
    assert list(map(id, items)) == [id(row)] * 3


def test_requests_weights_and_other_objects_arrive_as_themselves():
    values = {"answer": Future()}, torch.nn.Parameter(torch.ones(1)), torch.nn.Linear(1, 1)
    for value in values:
        assert {id(item) for item in through_source(lambda _: value)} == {id(value)}  # noqa: B023


@pytest.mark.parametrize("table", [torch.zeros(1 << 18), dict.fromkeys(range(2000), 0)])
def test_a_large_table_that_does_not_change_is_copied_once(table):
    items = list(pipeline(NUMBERS).map(lambda number: (number, table)))
    assert [item[1] is table for item in items] == [False] + [True] * (COUNT - 1)


def test_a_copy_keeps_its_gradient_and_its_twin():
    def scaled(number):
        kept.append(weight * number)
        return kept[-1], kept[-1]

    weight, kept = torch.ones((), requires_grad=True), []
    items = list(pipeline([2, 3]).map(scaled))
    sum(first for first, second in items if first is second).backward()
    assert weight.grad == 5


@pytest.mark.cuda
@pytest.mark.anyio
async def test_a_map_that_returns_a_graphs_static_output():
    def replay(number):
        static_input.copy_(inputs[number])
        graph.replay()
        return static_output

    inputs = [full(number) for number in NUMBERS]
    static_input, graph = full(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        static_output = static_input.clone()
    for concurrency in (1, 2):
        items = await collect(pipeline(NUMBERS).map(replay, concurrency=concurrency))
        assert [(await tolist(item))[0] for item in items] == NUMBERS


@pytest.mark.cuda
def test_a_pinned_buffer_is_read_once_its_download_has_ended():
    inputs, buffer = [full(number) for number in NUMBERS], full(0, device="cpu").pin_memory()
    items = list(pipeline(inputs).map(lambda x: buffer.copy_(x, non_blocking=True)))
    assert [(int(item[0]), item.is_pinned()) for item in items] == [(n, True) for n in NUMBERS]


def test_a_dict_of_many_buffers():
    def fill(number):
        return {name: buffer.fill_(number) for name, buffer in buffers.items()}

    buffers = {name: torch.empty(1) for name in range(3 * RING)}
    assert [int(row[0]) for row in list(pipeline(NUMBERS).map(fill))] == NUMBERS
