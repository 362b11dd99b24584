"""Copies of tensors and of objects. Each source is overwritten as soon as the docs allow."""

import collections
import dataclasses

import torch

import aiotensor
from tests.helpers import full
from tests.soak.operations.common import check, launch, on_a_thread, size

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Sample:
    name: str
    pixels: torch.Tensor
    extras: dict


@dataclasses.dataclass
class Movable:
    """A thread calls its `to`."""

    tensor: torch.Tensor

    def to(self, device):
        return Movable(self.tensor.to(device))


VIEWS = [
    lambda grid: grid,
    lambda grid: grid[1],
    lambda grid: grid[2:],
    lambda grid: grid[:0],
    lambda grid: grid[:, -1],
    lambda grid: grid[::2, ::3],
    lambda grid: grid.t(),
    lambda grid: grid[3].expand(2, -1),
]
OBJECTS = [
    lambda number, a, b: {"a": a, "b": b, "again": a},
    lambda number, a, b: [Pair(a, (b, None)), number],
    lambda number, a, b: Sample(str(number), a, {"labels": [number] * 3, "mask": b}),
    lambda number, a, b: collections.OrderedDict(own=Movable(a), other=b),
]


def grid(number, width):
    """No two of its values are alike, so a wrong stride or offset shows."""
    return torch.arange(number, number + 4 * width, dtype=torch.float32, device="cpu").view(4, -1)


def some_object(number, chance):
    """A function that makes the same object, of two views, from any grid."""
    make, views = chance.choice(OBJECTS), chance.choices(VIEWS, k=2)
    return lambda grid: make(number, *(view(grid) for view in views))


def parts(x):
    """All that is in `x`, with the types and keys that hold it."""
    yield type(x)
    if dataclasses.is_dataclass(x):
        x = vars(x)
    if isinstance(x, (dict, list, tuple)):
        for part in x.items() if isinstance(x, dict) else x:
            yield from parts(part)
    else:
        yield x


def check_object(x, expected):
    for got, wanted in zip(parts(x), parts(expected), strict=True):
        is_same = torch.equal(got, wanted) if torch.is_tensor(wanted) else got == wanted
        assert is_same, f"{wanted} came back as {got}"


async def download(number, chance, place):
    with torch.cuda.stream(chance.choice(place.streams)):
        launch(chance)
        tensor = full(number, size(chance))
        copy = aiotensor.to_host(tensor)
        tensor.fill_(-1)
    del tensor
    check(await copy, number)


async def upload(number, chance, place):
    host = full(number, size(chance), "cpu")
    tensor = await aiotensor.to_device(host, "cuda")
    host.fill_(-1)
    launch(chance)
    tensor = tensor.clone()  # which drops the upload while the device has yet to read it
    check(await aiotensor.to_host(tensor), number)


async def read_from_a_side_stream(number, chance, place):
    """The read is on another stream than the writer's, and the memory is freed at once."""
    read = chance.choice([aiotensor.to_host, aiotensor.download, aiotensor.tolist])
    with torch.cuda.stream(stream := chance.choice(place.streams[1:])):
        launch(chance)
        tensor = full(number, size(chance))
    if read is aiotensor.tolist:
        return check(await read(tensor), number)
    copy = read(tensor)
    del tensor
    with torch.cuda.stream(stream):
        full(-1, size(chance))
    return check(await copy, number)


async def move_an_object(number, chance, place):
    make, width = some_object(number, chance), size(chance)
    launch(chance)
    moved = await aiotensor.to_device(make(host := grid(number, width)), "cuda")
    host.fill_(-1)
    assert all(part.is_cuda for part in parts(moved) if torch.is_tensor(part))
    copy = aiotensor.to_host(moved)
    del moved
    check_object(await copy, make(grid(number, width)))


async def download_views(number, chance, place):
    make, width = some_object(number, chance), size(chance)
    base = await aiotensor.to_device(grid(number, width), "cuda")
    launch(chance)
    copy = aiotensor.to_host(make(base))
    base.fill_(-1)
    check_object(await copy, make(grid(number, width)))


async def take_a_snapshot(number, chance, place):
    def state_on(device):
        return {"weights": full(number, width, device), "steps": [number], "host": make(host)}

    make, width = some_object(number, chance), size(chance)
    host = grid(number, width)
    launch(chance)
    snapshot = aiotensor.download(state := state_on("cuda"))
    state["weights"].fill_(-1)
    state["steps"].clear()
    host.fill_(-1)
    host = grid(number, width)
    if chance.random() < 0.3:
        await on_a_thread(place, lambda: check_object(snapshot.wait(), state_on("cpu")))
    else:
        check_object(await snapshot, state_on("cpu"))
