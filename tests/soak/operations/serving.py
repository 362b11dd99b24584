"""Requests to `Batcher`s, most of which all loops share."""

import contextlib
import weakref
from functools import partial

import anyio
import torch

import aiotensor
from tests.helpers import full
from tests.soak.operations.common import (
    Refused,
    check,
    computed,
    is_bad,
    launch,
    on_a_thread,
    timeout,
    together,
)

SIZES = (1, 2, 4, 8)


def model(items):
    for number in items:
        computed[number].append(None)
    torch.cuda._sleep(50_000)
    return [Refused(number) if is_bad(number) else full(number) for number in items]


async def async_model(items):
    await anyio.lowlevel.checkpoint()
    return model(items)


async def request(number, chance, place):
    limit = timeout(chance)
    submit = partial(chance.choice(place.batchers).submit, number, priority=chance.randrange(2))
    try:
        with contextlib.suppress(aiotensor.OverloadedError):
            check(await submit(timeout=limit), number)
            assert not is_bad(number), "a refused request got a result"
    except Refused as error:
        assert error.args == (number,), "a request got another's error"
    except TimeoutError:
        assert limit is not None


def echo(items):
    """The last of eight items is refused."""
    return [Refused(number) if index == 7 else (number, index) for number, index in items]


async def request_many(number, chance, place):
    items, returns = [(number, i) for i in range(chance.randrange(9))], chance.random() < 0.5
    try:
        results = await place.echo.submit_many(items, return_exceptions=returns)
    except Refused as error:
        assert not returns and len(items) == 8 and error.args == (number,), "another's error"
        return
    if len(items) == 8:
        assert returns and repr(results.pop()) == repr(Refused(number)), "an error was lost"
    assert results == items[:7], "requests got others' results"


class Version:
    """A batch function that reuses its output, and tells each caller which one it is."""

    def __init__(self, number):
        self.number, self.is_replaced = number, False
        self._output = torch.empty(SIZES[-1], 4, device="cuda")

    def __call__(self, batch):
        assert not self.is_replaced, "a function was called after it had been replaced"
        assert batch.is_cuda and len(batch) in SIZES, f"a batch of {len(batch)} on {batch.device}"
        torch.cuda._sleep(30_000)
        rows = self._output[: len(batch)].copy_(batch)
        return {"row": rows, "version": [self.number] * len(batch)}


def rows_batcher():
    options = {"sizes": SIZES, "warm_up": full(0, device="cpu"), "device": "cuda"}
    return aiotensor.Batcher(Version(-1), collate=torch.stack, name="rows", **options)


async def request_a_row(number, chance, place):
    limit = timeout(chance)
    try:
        result = await place.rows.submit(full(number, device="cpu"), timeout=limit)
    except TimeoutError:
        assert limit is not None
    else:
        check(result["row"], number)


async def call_from_a_thread(number, chance, place):
    def call():
        try:
            check(place.rows.call(full(number, device="cpu"), timeout=limit)["row"], number)
        except TimeoutError:
            assert limit is not None

    limit = timeout(chance)
    await on_a_thread(place, call)


async def replace_the_function(number, chance, place):
    """Others may be doing so too. Whichever wins, those that were in use before are not."""
    earlier = [reference() for reference in place.versions.copy()]
    await place.rows.replace(version := Version(number))
    for old in filter(None, earlier):
        old.is_replaced = True
    place.versions.append(weakref.ref(version))
    await request_a_row(number, chance, place)


def collate_records(records):
    """One bad record fails its batch, which is then split."""
    if bad := {record["number"] for record in records if is_bad(record["number"])}:
        raise Refused(*bad)
    return [record.pop("tensor") for record in records]  # which must not spoil another try


def clone_each(tensors):
    torch.cuda._sleep(30_000)
    return [tensor.clone() for tensor in tensors]


def records_batcher():
    options = {"sizes": SIZES, "cost": lambda record: len(record["tensor"]), "max_cost": 400}
    return aiotensor.Batcher(clone_each, collate=collate_records, device="cuda", **options)


async def request_a_record(number, chance, place):
    """Its tensor may be on the host, or still unwritten on a side stream."""
    length = chance.choice([1, 2, 64])
    with torch.cuda.stream(chance.choice(place.streams[1:])):
        launch(chance)
        tensor = full(number, length, chance.choice(["cpu", "cuda"]))
    try:
        result = await place.records.submit({"number": number, "tensor": tensor})
    except Refused as error:
        assert error.args == (number,), "a request got another's error"
    else:
        assert not is_bad(number), "a refused request got a result"
        assert result.tolist() == [number] * length, f"{number} came back as {result}"


async def enter_again(number, chance, place):
    """The first block ends by an error or normally. The second has the replaced function."""

    async def ask(value, versions):
        result = await batcher.submit(full(value, device="cpu"))
        check(result["row"], value)
        assert result["version"] in versions, "a request met the wrong function"

    batcher = rows_batcher()
    with contextlib.suppress(Refused):
        async with batcher:
            requests = [partial(ask, number + index / 4, (-1, number)) for index in range(3)]
            await together(partial(batcher.replace, Version(number)), *requests)
            if chance.random() < 0.5:
                raise Refused
    async with batcher:
        await ask(number, [number])
        await batcher.check()
    assert batcher.stats().completed == 1, "the counts of an earlier block stayed"
