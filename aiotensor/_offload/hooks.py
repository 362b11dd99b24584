"""The saved-tensor hooks: what moves, and when it comes back."""

import dataclasses
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Self

import torch

from aiotensor import _torch, backends
from aiotensor._errors import require_count
from aiotensor._offload.parcel import Copy, Layout, Parcel
from aiotensor._staging import can_stage, extent
from aiotensor.backends._streams import default_stream

_MAX_DOWNLOADING = 2  # blocks that wait for their download
_ALIGNMENT = 512  # bytes; kernels are chosen by it, and so could round differently


def offload(*, min_bytes: int = 1 << 20, prefetch: int = 2) -> "Offload":
    """Inside its `with` block, tensors that are saved for backward move to the host.

    Copies run beside the compute, and backward uploads `prefetch` tensors ahead. Parameters, their
    views, and tensors of less than `min_bytes` stay. A saved tensor that is changed in place makes
    backward raise, as it does without hooks.
    """
    return Offload(require_count(min_bytes, "min_bytes", 0), require_count(prefetch, "prefetch", 0))


@dataclasses.dataclass
class OffloadStats:
    kept: int = 0  # saved tensors that stayed where they were
    downloads: int = 0
    downloaded_bytes: int = 0
    uploads: int = 0
    uploaded_bytes: int = 0
    late_uploads: int = 0  # that started only when backward needed them


class _Saved:
    """What autograd keeps. `alias` shares the tensor's version, and its memory if it stays."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.alias, self.version = tensor.detach(), _torch.version(tensor)
        self.moved: tuple[Parcel, Layout, _Turn] | None = None
        self.early: torch.UntypedStorage | None = None  # brought back ahead of need


class _Turn:
    """A place in the order of backward, which does not keep the tensor alive."""

    def __init__(self, saved: _Saved, after: "_Turn | None") -> None:
        self.saved, self.next = weakref.ref(saved), after

    def later(self) -> Iterator[_Saved]:
        turn = self
        while (following := turn.next) is not None:
            if (saved := following.saved()) is None:
                turn.next = following.next
            else:
                turn = following
                yield saved


class Offload:
    """What `offload` returns. Backward may run inside its block or after it."""

    def __init__(self, min_bytes: int, prefetch: int) -> None:
        self._min_bytes, self._prefetch = max(min_bytes, 1), prefetch
        self._stats = OffloadStats()
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._parcels = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[Parcel]]()
        self._unsent = weakref.WeakKeyDictionary[Parcel, tuple[int, int]]()
        self._streams: set[torch.Stream] = set()  # torch does not say which one owns a block
        self._downloading: deque[Copy] = deque()
        self._early: list[weakref.ref[_Saved]] = []
        self._first: _Turn | None = None
        self._latest: tuple[tuple[int, int], _Turn] | None = None  # with its op

    def __enter__(self) -> Self:
        torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack).__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack).__exit__()
        with self._lock:
            self._send(None)

    def stats(self) -> OffloadStats:
        """What has moved so far."""
        return dataclasses.replace(self._stats)

    def __repr__(self) -> str:
        return f"offload(min_bytes={self._min_bytes}, prefetch={self._prefetch})"

    def _pack(self, tensor: torch.Tensor) -> _Saved:
        saved = _Saved(tensor)
        with self._lock:
            self._send(_current_op())
            if (parcel := self._parcel_for(tensor)) is None:
                self._stats.kept += 1
                if tensor.is_leaf:  # it can make no cycle, and its `data` may be swapped
                    saved.alias = tensor
            else:
                layout = int(tensor.storage_offset()), tensor.shape, tensor.stride()
                saved.moved = parcel, layout, self._take_turn(saved)
                saved.alias.data = saved.alias.new_empty(0)
        return saved

    def _parcel_for(self, tensor: torch.Tensor) -> Parcel | None:
        backend = None if tensor.is_cpu else backends.accelerator()
        if backend is None or not (backend.claims(tensor) and _is_activation(tensor)):
            return None
        start, stop = extent(tensor)
        if min(tensor.nbytes, stop - start) < self._min_bytes:
            return None
        queue = backend.queue(_torch.current_stream(tensor.get_device()))
        if queue is None or queue.lane.capturing():
            return None
        storage, version = tensor.untyped_storage(), _torch.version(tensor)
        known = self._parcels.setdefault(storage, weakref.WeakSet())
        for parcel in known:
            is_same = (parcel.version, parcel.owner) == (version, _torch.version_owner(tensor))
            if is_same and parcel.start <= start and stop <= parcel.stop:
                return parcel
        if 2 * (stop - start) > storage.nbytes():  # so that its other views can share the copy
            start, stop = 0, storage.nbytes()
        known.add(parcel := Parcel(backend, tensor, start - start % _ALIGNMENT, stop))
        self._unsent[parcel] = _current_op()
        self._streams |= {parcel.stream, default_stream(parcel.stream)}
        return parcel

    def _send(self, now: tuple[int, int] | None) -> None:
        """Only once their op is launched: one such as rrelu fills a tensor after saving it."""
        for parcel, op in list(self._unsent.items()):
            if (now is None or (op[0] == now[0] and op != now)) and (download := parcel.send()):
                del self._unsent[parcel]
                self._stats.downloads += 1
                self._stats.downloaded_bytes += parcel.stop - parcel.start
                self._downloading.append(download)
                if len(self._downloading) > _MAX_DOWNLOADING:
                    self._downloading.popleft().release(self._streams)

    def _take_turn(self, saved: _Saved) -> _Turn:
        """Backward takes the ops in reverse, and the tensors of each op as they were saved."""
        op = _current_op()
        if self._latest is not None and self._latest[0] == op:
            turn = self._latest[1].next = _Turn(saved, self._latest[1].next)
        else:
            while self._first is not None and self._first.saved() is None:
                self._first = self._first.next
            turn = self._first = _Turn(saved, self._first)
        self._latest = op, turn
        return turn

    def _unpack(self, saved: _Saved) -> torch.Tensor:
        if (version := _torch.version(saved.alias)) != saved.version:
            shape = saved.alias.shape if saved.moved is None else saved.moved[1][1]
            raise RuntimeError(
                "a tensor that backward needs has been modified by an inplace operation: the "
                f"{saved.alias.dtype} tensor of shape {tuple(shape)} is at version {version}, and "
                f"was saved at version {saved.version}"
            )
        if saved.moved is None:
            return saved.alias.detach()
        parcel, layout, turn = saved.moved
        with self._lock:
            storage = self._bring(parcel, late=True)
            self._look_ahead(parcel, turn)
            return parcel.view(storage, saved.alias, layout)

    def _look_ahead(self, current: Parcel, turn: _Turn) -> None:
        parcels, coming = {current}, []
        for saved in turn.later():
            assert saved.moved is not None
            parcels.add(saved.moved[0])
            if len(parcels) > self._prefetch + 1:
                break
            saved.early = self._bring(saved.moved[0], late=False)
            coming.append(saved)
        for earlier in self._early:
            if (passed := earlier()) is not None and passed not in coming:
                if passed.moved is not None and passed.moved[0] not in parcels:
                    passed.moved[0].pass_over()
                passed.early = None
        self._early = list(map(weakref.ref, coming))

    def _bring(self, parcel: Parcel, *, late: bool) -> torch.UntypedStorage:
        storage, uploaded = parcel.bring()
        self._stats.uploads += uploaded
        self._stats.uploaded_bytes += uploaded * (parcel.stop - parcel.start)
        self._stats.late_uploads += uploaded and late
        return storage


def _current_op() -> tuple[int, int]:
    return threading.get_ident(), _torch.autograd_sequence_number()


def _is_activation(tensor: torch.Tensor) -> bool:
    """Whether it is plain bytes, and neither a parameter nor a view of one, which stay anyway."""
    base = _torch.base_of(tensor)
    if isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.requires_grad):
        return False
    return can_stage(tensor) and not (tensor.is_conj() or tensor.is_neg())
