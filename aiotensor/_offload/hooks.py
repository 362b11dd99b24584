"""`offload` and its saved-tensor hooks, which decide what moves to the host and when it comes back.

Autograd calls the *pack* hook when the forward pass saves a tensor, and keeps what that returns. It
calls the *unpack* hook when backward needs the tensor again.

1. `_pack` finds or makes an `OffloadedStorage` for the tensor's bytes, and lets go of the tensor.
2. The download starts when a later op saves a tensor, or when the `with` block ends.
3. `_unpack` uploads the bytes, unless they are on the device. It also *prefetches*: it starts the
   uploads that backward is expected to need next.
"""

import contextlib
import dataclasses
import threading
import warnings
import weakref
from collections import deque
from typing import Any, Self

import torch

from aiotensor import backends
from aiotensor._base import _torch
from aiotensor._base.arguments import require_count
from aiotensor._base.weak import WeakKeys, WeakValues
from aiotensor._offload.backward_order import BackwardOrder, OpId, Position, current_op
from aiotensor._offload.storage import CannotPin, Extent, Layout, OffloadedStorage, SideStreamCopy
from aiotensor._trees.tensors import can_stage
from aiotensor._trees.views import byte_range
from aiotensor.backends._stream_use import record_stream

# How many downloads may keep their device memory before the compute stream waits for the oldest.
_MAX_DOWNLOADING = 2
# A tensor comes back at the same address modulo this many bytes. torch chooses kernels by
# alignment, and another kernel could round differently.
_ALIGNMENT = 512

_CANNOT_PIN = (
    "offload could not pin more host memory, so some saved tensors stay on the device: raise "
    "min_bytes, offload fewer layers, or await something once a step"
)

# The first `OffloadedStorage` that any block made of each device storage that needs no gradient. If
# the device storage has outlived it, then somebody else keeps that memory, as a model keeps its
# buffers. That says nothing of a tensor in autograd's graph, which may just have been saved by an
# op whose result was dropped, as in `h.norm().item()`.
_first_offloads = WeakKeys[torch.UntypedStorage, weakref.ref[OffloadedStorage]]()


def offload(*, min_bytes: int = 1 << 20, prefetch: int = 2) -> "Offload":
    """Returns a context manager in which tensors that are saved for backward move to the host.

    The copies run beside the compute, and the host does not wait for them. A saved tensor that is
    changed in place makes backward raise, as it does without hooks and unlike with `save_on_cpu`.
    These stay on the device:

    - a leaf that needs a gradient, such as a parameter, and its views
    - what needs no gradient and has outlived an earlier step, such as a buffer after the first step
    - a sparse tensor, a subclass, a tensor from DLPack, and whatever a graph capture saves
    - a tensor for which the host cannot pin room, with a `RuntimeWarning`

    Views of most of one storage move once for each dtype. Of a smaller slice, only its span moves.
    A tensor that another stream or a pluggable allocator allocated is freed only once the device
    has caught up. torch keeps the pinned memory for later steps, rounded up to powers of two.

    Args:
        min_bytes: Smaller tensors stay on the device.
        prefetch: How many tensors backward uploads ahead of need.

    Raises:
        TypeError: An argument is not a whole number.
        ValueError: An argument is negative.

    Example:
        with aiotensor.offload(min_bytes=1 << 20, prefetch=2):
            y = model(x.detach().requires_grad_())
        y.backward(torch.ones_like(y))
    """
    return Offload(require_count(min_bytes, "min_bytes", 0), require_count(prefetch, "prefetch", 0))


@dataclasses.dataclass
class OffloadStats:
    """What `Offload.stats` returns. A copy is counted when it starts.

    Attributes:
        kept: Saved tensors that stayed where they were.
        downloads: Copies to the host. Tensors that share memory may share one.
        downloaded_bytes: The total size of the downloads.
        uploads: Copies back to the device. A tensor that is still there needs none.
        uploaded_bytes: The total size of the uploads.
        late_uploads: Uploads that started only when backward needed them.

    Example:
        with aiotensor.offload() as saved:
            y = model(x)
        stats = saved.stats()
        print(f"{stats.downloaded_bytes} bytes moved, and {stats.kept} tensors stayed")
    """

    kept: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    uploads: int = 0
    uploaded_bytes: int = 0
    late_uploads: int = 0


class _SavedTensor:
    """What autograd keeps in the place of a tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # Shares the tensor's version counter. It shares its memory too, unless that is offloaded.
        self.alias = tensor.detach()
        self.version = _torch.version(tensor)
        self.offloaded: _OffloadedTensor | None = None
        self.prefetched: torch.UntypedStorage | None = None  # keeps a prefetch's memory alive


@dataclasses.dataclass(slots=True)
class _OffloadedTensor:
    """Where a saved tensor's bytes are, how to view them, and when backward will need them."""

    storage: OffloadedStorage
    layout: Layout
    position: Position[_SavedTensor]


class Offload(torch.autograd.graph.saved_tensors_hooks):
    """The context manager that `offload` returns. Backward may run inside its block or after it.

    Example:
        saved = aiotensor.offload()
        with saved:
            y = model(x.detach().requires_grad_())
        y.backward(torch.ones_like(y))
    """

    __module__ = "aiotensor"

    def __init__(self, min_bytes: int, prefetch: int) -> None:
        self._min_bytes = max(min_bytes, 1)  # an empty tensor has nothing to move
        self._prefetch = prefetch
        # Guards the fields below, and the `OffloadedStorage`s. The hooks run on several threads:
        # the user's, the workers', and autograd's one for each device. The lock is re-entrant, so
        # a finalizer that runs torch code in the middle of a hook cannot deadlock.
        self._lock = threading.RLock()
        self._stats = OffloadStats()
        # These two are weak, so that an `OffloadedStorage` is freed with its last saved tensor.
        self._by_storage = WeakKeys[torch.UntypedStorage, WeakValues[Extent, OffloadedStorage]]()
        self._to_download = WeakKeys[OffloadedStorage, OpId]()  # by which op
        self._downloading: deque[SideStreamCopy] = deque()  # oldest first
        self._order = BackwardOrder[_SavedTensor]()
        self._prefetched: list[weakref.ref[_SavedTensor]] = []

    # What the base class pushes. As attributes, they would keep this object alive in a cycle.
    pack_hook: Any = property(lambda self: self._pack)
    unpack_hook: Any = property(lambda self: self._unpack)

    def __enter__(self) -> Self:  # type: ignore[override]
        super().__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__()
        with self._lock:
            self._start_downloads(running_op=None)

    def stats(self) -> OffloadStats:
        """Returns a snapshot of what has moved so far. Any thread may call this.

        Example:
            with aiotensor.offload() as saved:
                y = model(x)
            print(saved.stats().downloads)
        """
        # No lock: the counters only rise, so at worst a copy is counted a moment before its bytes.
        return dataclasses.replace(self._stats)

    def __repr__(self) -> str:
        return f"offload(min_bytes={self._min_bytes}, prefetch={self._prefetch})"

    def _pack(self, tensor: torch.Tensor) -> _SavedTensor:
        saved = _SavedTensor(tensor)
        with self._lock:
            self._start_downloads(running_op=current_op())
            storage = self._storage_for(tensor)
            if storage is None:
                self._stats.kept += 1
                # Backward must see it if a leaf's `data` is swapped, so we keep the leaf itself.
                # Any other tensor could make a reference cycle through its `grad_fn`.
                if tensor.is_leaf:
                    saved.alias = tensor
            else:
                # Autograd would have kept the memory until backward, so the user may count on that
                # if another stream allocated it. If this stream did, torch ignores the record.
                record_stream(tensor, _torch.current_stream(tensor.get_device()))
                layout = Layout(int(tensor.storage_offset()), tensor.shape, tensor.stride())
                saved.offloaded = _OffloadedTensor(storage, layout, self._order.add(saved))
                saved.alias.data = saved.alias.new_empty(0)  # lets go of the device's memory
        return saved

    def _storage_for(self, tensor: torch.Tensor) -> OffloadedStorage | None:
        """Finds or makes what will hold the tensor's bytes. Returns None if the tensor stays."""
        if tensor.is_cpu:
            return None
        backend = backends.accelerator()
        if backend is None or not backend.claims(tensor) or not _is_activation(tensor):
            return None
        start, stop = byte_range(tensor)
        if min(tensor.nbytes, stop - start) < self._min_bytes:  # an expanded tensor spans less
            return None
        fenced = backend.fenced(_torch.current_stream(tensor.get_device()))
        if fenced is None or fenced.waiter.capturing():
            return None

        device_storage = tensor.untyped_storage()
        everything = Extent.of(tensor, 0, device_storage.nbytes())
        extent = Extent.of(tensor, start - start % _ALIGNMENT, stop)
        # Most of the storage has to move, so move it all, and its other views can share the copy.
        if 2 * (stop - start) > device_storage.nbytes():
            extent = everything
        known = self._by_storage.setdefault(device_storage, WeakValues())
        storage = known.get(everything) or known.get(extent)
        if storage is not None:
            return storage
        first = None if tensor.requires_grad else _first_offloads.get(device_storage)
        if first is not None and first() is None:
            return None

        storage = known[extent] = OffloadedStorage(backend, tensor, extent)
        self._to_download[storage] = current_op()
        if not tensor.requires_grad:
            _first_offloads.setdefault(device_storage, weakref.ref(storage))
        return storage

    def _start_downloads(self, running_op: OpId | None) -> None:
        """Starts the downloads of what earlier ops saved, or of everything if no op is running.

        A download must be queued behind the op that saved the tensor, because an op such as rrelu
        fills a tensor after saving it.
        """
        for storage, saving_op in list(self._to_download.items()):
            if running_op is not None and not _was_launched(saving_op, running_op):
                continue
            try:
                download = storage.start_download()
            except CannotPin:
                del self._to_download[storage]
                self._stats.kept += 1
                warnings.warn(_CANNOT_PIN, RuntimeWarning, stacklevel=1)
                continue
            if download is None:
                continue
            del self._to_download[storage]
            self._stats.downloads += 1
            self._stats.downloaded_bytes += storage.nbytes
            self._downloading.append(download)
            if len(self._downloading) > _MAX_DOWNLOADING:
                oldest = self._downloading.popleft()
                if _allocator_heeds_records():  # or else the memory is kept until the copy ends
                    oldest.release_memory()

    def _unpack(self, saved: _SavedTensor) -> torch.Tensor:
        offloaded = saved.offloaded
        version = _torch.version(saved.alias)
        if version != saved.version:  # autograd skips this check for a tensor that hooks saved
            shape = saved.alias.shape if offloaded is None else offloaded.layout.shape
            raise RuntimeError(
                "a tensor that backward needs has been modified by an inplace operation: the "
                f"{saved.alias.dtype} tensor of shape {tuple(shape)} is at version {version}, and "
                f"was saved at version {saved.version}"
            )
        if offloaded is None:
            return saved.alias.detach()
        with self._lock:
            device_storage = self._ensure_on_device(offloaded.storage, needed_now=True)
            self._prefetch_after(offloaded)
            return offloaded.storage.view(device_storage, saved.alias, offloaded.layout)

    def _prefetch_after(self, current: _OffloadedTensor) -> None:
        """Uploads the next `prefetch` storages, and lets go of the earlier prefetches."""
        wanted = {current.storage}
        upcoming = []
        for saved in current.position.later_items():
            assert saved.offloaded is not None
            wanted.add(saved.offloaded.storage)
            if len(wanted) > self._prefetch + 1:
                break
            with contextlib.suppress(torch.OutOfMemoryError):  # there may be room when it is needed
                saved.prefetched = self._ensure_on_device(saved.offloaded.storage, needed_now=False)
            upcoming.append(saved)

        for reference in self._prefetched:
            earlier = reference()
            if earlier is None or earlier in upcoming:
                continue
            if earlier.offloaded is not None and earlier.offloaded.storage not in wanted:
                earlier.offloaded.storage.abandon_upload()
            earlier.prefetched = None
        self._prefetched = [weakref.ref(saved) for saved in upcoming]

    def _ensure_on_device(
        self, storage: OffloadedStorage, *, needed_now: bool
    ) -> torch.UntypedStorage:
        """Returns the device memory that has the bytes, or that an upload is bringing them to."""
        device_storage = storage.on_device()
        if device_storage is None:
            device_storage = storage.start_upload()
            self._stats.uploads += 1
            self._stats.uploaded_bytes += storage.nbytes
            if needed_now:
                self._stats.late_uploads += 1
        return device_storage


def _was_launched(op: OpId, running_op: OpId) -> bool:
    """Whether `op` is known to have been launched, because its thread has moved on to another."""
    thread, number = op
    running_thread, running_number = running_op
    return thread == running_thread and number != running_number


def _allocator_heeds_records() -> bool:
    """A pluggable allocator may ignore `record_stream`."""
    return not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "pluggable"


def _is_activation(tensor: torch.Tensor) -> bool:
    """Whether a tensor is plain bytes, and its memory could be freed by moving it.

    The model keeps its parameters, and autograd keeps each leaf that needs a gradient. So moving
    those, or views of them, would free nothing. A storage that cannot be resized is another
    library's, as from DLPack, and that library would reuse it with no regard for our streams.
    """
    base = _torch.base_of(tensor)
    if isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.requires_grad):
        return False
    if not can_stage(tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.untyped_storage().resizable()
