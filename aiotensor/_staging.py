"""Moves the bytes of dense tensors between pageable and device memory, through pinned buffers."""

import ctypes
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

import torch

from aiotensor import _core
from aiotensor._dispatch import block
from aiotensor._markers import Marker, join, mark_fragile
from aiotensor._process import per_process
from aiotensor.backends._streams import StreamBackend

CHUNK = 4 << 20  # bytes
MAX_PINNED = 64 << 20  # beyond it only the two copy threads pin more, a few chunks each
_CHUNKS_IN_FLIGHT = 3
_SMALLEST_BUFFER = 4096


class _Pool:
    """Buffers never go back to torch, which would keep them pinned just the same, but would record
    an event on the user's stream for each, and abort if the device had faulted."""

    def __init__(self) -> None:
        self.free: defaultdict[int, list[torch.Tensor]] = defaultdict(list)  # by capacity
        self.pinned = 0  # bytes, free or not
        _core.leak(self)


_pool = per_process(_Pool)


def _capacity(size: int) -> int:
    return max(_SMALLEST_BUFFER, 1 << (size - 1).bit_length())


def has_room(sizes: Iterable[int]) -> bool:
    """Whether the loop's thread may take buffers for pieces of these sizes."""
    pool, capacities = _pool(), list(map(_capacity, sizes))
    if pool.pinned + sum(capacities) <= MAX_PINNED:
        return True
    wanted = Counter(capacities)
    new = sum(size * max(0, count - len(pool.free[size])) for size, count in wanted.items())
    return not new or pool.pinned + new <= MAX_PINNED


class Piece:
    """Up to `CHUNK` bytes on their way through one pinned buffer."""

    def __init__(self, host: torch.Tensor, device: torch.Tensor, start: int) -> None:
        self._reusable = False
        self._size = min(CHUNK, host.nbytes - start)
        self._host, self._address = host, host.data_ptr() + start
        self._device = torch.empty(0, dtype=torch.uint8, device=device.device).set_(
            device.untyped_storage(),
            int(device.storage_offset()) * device.itemsize + start,
            (self._size,),
            (1,),
        )
        capacity = _capacity(self._size)
        self._pool = _pool()
        self._free = self._pool.free[capacity]
        try:
            self._buffer = self._free.pop()
        except IndexError:
            with torch.inference_mode(False):
                self._buffer = torch.empty(
                    capacity, dtype=torch.uint8, device="cpu", pin_memory=True
                )
            mark_fragile(self._buffer)
            self._pool.pinned += capacity

    def upload(self) -> None:
        ctypes.memmove(self._buffer.data_ptr(), self._address, self._size)
        self._device.copy_(self._buffer[: self._size], non_blocking=True)

    def download(self) -> None:
        self._buffer[: self._size].copy_(self._device, non_blocking=True)

    def land(self) -> None:
        """The second half of a download, once the device has done the first."""
        ctypes.memmove(self._address, self._buffer.data_ptr(), self._size)

    def __del__(self) -> None:
        if self._reusable:
            self._free.append(self._buffer)
        elif hasattr(self, "_buffer"):
            self._pool.pinned -= len(self._buffer)


def cut(host: torch.Tensor, device: torch.Tensor) -> Iterator[Piece]:
    """The two tensors must be dense, and alike in all but their device."""
    return (Piece(host, device, start) for start in range(0, host.nbytes, CHUNK))


def guard(
    backend: StreamBackend,
    leaves: Sequence[object],
    pieces: list[Piece],
    also_held: Sequence[object] = (),
) -> Marker:
    """Fences the current streams of `leaves`, on which `pieces` have been started.

    The marker holds the pieces until the device is done, so from here on a piece that is dropped
    can give its buffer back. One that never gets here leaves it to torch's slower bookkeeping.
    """
    marker = join(backend.place(leaves, None, [*pieces, *also_held]))
    for piece in pieces:
        piece._reusable = True
    return marker


def pump(backend: StreamBackend, pieces: Iterable[Piece], *, upload: bool) -> None:
    """Moves any number of pieces on the current streams, a few at a time. It blocks."""
    in_flight: deque[tuple[Piece, Marker]] = deque()

    def finish_oldest() -> None:
        piece, marker = in_flight.popleft()
        block([marker.latch])
        if (error := marker.error()) is not None:
            raise error
        if not upload:
            piece.land()

    for piece in pieces:
        piece.upload() if upload else piece.download()
        in_flight.append((piece, guard(backend, [piece._device], [piece])))
        if len(in_flight) == _CHUNKS_IN_FLIGHT:
            finish_oldest()
    while in_flight:
        finish_oldest()


def can_stage(tensor: torch.Tensor) -> bool:
    """Whether a tensor is no more than its bytes and its strides."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """From the first byte of its storage that a strided tensor uses, to after the last."""
    first = int(tensor.storage_offset())
    if tensor.is_contiguous():
        return first * tensor.itemsize, first * tensor.itemsize + tensor.nbytes
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * tensor.itemsize, (last + 1 if tensor.numel() else first) * tensor.itemsize


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values are one run of bytes, in any order of dimensions."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def densify(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_dense(tensor) else tensor.detach().clone()
