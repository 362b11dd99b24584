"""The public transfers: `to_host`, `download`, `to_device`, `item` and `tolist`.

All but `download` are plain functions that return a coroutine. That lets them start their copy
during the call, and so read the values as of the call and not as of the `await`.
"""

import functools
import inspect
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

import torch

from aiotensor import backends
from aiotensor._completion.completion import READY
from aiotensor._transfers.download import start_download
from aiotensor._transfers.late import start_late
from aiotensor._transfers.small import start_small_list
from aiotensor._transfers.transfer import CPU, Transfer
from aiotensor._transfers.upload import start_upload
from aiotensor._trees.nest import Nest
from aiotensor._trees.tensors import is_whole
from aiotensor._waiting.fence import Fence, fence_of_result
from aiotensor._waiting.ready import wait
from aiotensor.backends._fenced_stream import any_launchers

T = TypeVar("T")

_ELEMENTS_PER_TURN = 1 << 15  # about a millisecond of `tolist`


def to_host(
    x: T, /, *, copy: bool = False, stream: torch.Stream | None = None
) -> Coroutine[Any, Any, T]:
    """Returns a copy of `x` with each device tensor on the CPU, in ordinary, unpinned memory.

    The values are those as of this call, so later writes on the streams that it waits for never
    show. Those are the current stream, and the one for which torch allocated the tensor.
    Gradients flow back as they do through `.cpu()`. A module or a snapshot gets new parameters.
    Cancelling stops the wait, but not a copy that has started. Objects arrive as for `to_device`,
    except that no tensor is left on the device.

    If a worker has filled the launch queue, `await to_host(x)` leaves the read to a thread. The
    call blocks instead where a change could then go unnoticed: for a snapshot, a graph's memory,
    an upload's result, or an inference tensor that no worker returned.

    Args:
        x: A tensor, or any nest of tensors. It is not changed. A CPU tensor is passed on without a
            copy, after a wait for the current streams if it is pinned.
        copy: Whether to copy CPU tensors, arrays, random generators and containers too. The result
            is then a snapshot that later changes cannot reach, in which views are still views.
        stream: The only stream to wait for, as for `ready`.

    Raises:
        DeviceError: The device faulted.
        TypeError: `x` is neither a tensor nor a nest, holds a fence, a future, an iterator or
            another library's device array, or has a container that cannot be copied. Without
            `copy`, also if a module's parameters have hooks, which their copies would lose.
        ValueError: A tensor is on the meta device or an unsupported one, or its storage was freed.
        RuntimeError: The current stream is capturing a graph. From the `await`, with `copy`: torch
            changed a pinned tensor, which is most of its buffer, before the stream had caught up.
            Also if another task changed a tensor while a full launch queue held up the read.

    Example:
        outputs = await aiotensor.to_host({"logits": model(x)})
    """
    return _named(_download(x, stream, copy).result(), "aiotensor.to_host")


def download(x: T, /, *, copy: bool = True, stream: torch.Stream | None = None) -> Fence[T]:
    """Takes a snapshot of `x` on the CPU, with no event loop. Returns it as a `Fence`'s value.

    The download finishes whether or not anybody waits for it. Views of one storage are still views,
    unless they lie far apart, but NumPy arrays that view one another become separate. A `Parameter`
    keeps its attributes, and loses its hooks. A NumPy view of pinned memory is refused.

    Args:
        x: Anything that `to_host` takes.
        copy: As for `to_host`. With False, the result shares the CPU tensors of `x`.
        stream: The only stream to wait for, as for `ready`.

    Raises:
        TypeError, ValueError, RuntimeError: As for `to_host`. A device fault is raised by the wait.

    Example:
        snapshot = aiotensor.download({"weights": x, "step": torch.tensor(7)})
        torch.save(snapshot.wait(), "checkpoint.pt")
    """
    transfer = _download(x, stream, copy)
    return fence_of_result(transfer.done, transfer.finish)


def _download(x: object, stream: torch.Stream | None, copy: bool) -> Transfer[Any]:
    """Only a public function may call this, since it looks at that one's caller."""
    if copy is not False and copy is not True:
        raise TypeError(f"copy must be True or False, not {type(copy).__name__}")
    if stream is not None:
        stream = backends.check_stream(stream)
    nest = Nest(x)
    # A snapshot cannot be late, since it copies the rest of the nest during the call too.
    if any_launchers and not copy and (late := start_late(nest, stream, caller=sys._getframe(2))):
        return late
    return start_download(nest, stream, copy)


def to_device(x: T, device: torch.device | str | int, /) -> Coroutine[Any, Any, T]:
    """Returns a copy of `x` with each tensor on `device`.

    The values are those as of this call. The results are complete, and safe to use and to drop on
    the stream that is current at this call. Gradients flow back as they do through `.to()`.
    Cancelling stops the wait, but not a copy that has started.

    A module is copied too, with new parameters, unlike by `module.to`. To move one in place, with
    its hooks and still tied to its optimizer, write `await run_in_worker(module.to, device)`.

    - If an object has a `to` that takes a device, one shared thread calls that on a copy of the
      object, at the speed of torch's own copies. What it leaves on the CPU stays there.
      transformers' `BatchEncoding` and `BatchFeature` need no such call, and move as a dict does.
    - Any other object is copied with its tensors replaced. A device that it has recorded is not
      updated. A `cached_property` is computed again, unless its value is a tensor that moves.
    - A tensor subclass keeps its class. A `Parameter` of a module or an optimizer, or of a
      subclass, becomes a new parameter with its attributes, and in a module with its `grad`. Any
      other moves as by its own `.to()`.
    - A model and its optimizer in one nest stay tied, and the optimizer's step counts move too.
    - A closure, method or `weakref.ref` that points at something copied points at the copy, unless
      it gets there through an object outside the nest.
    - Enums, sentinels, locks and NumPy arrays are shared with the input. If an array views pinned
      memory, the upload waits for the current streams.

    Args:
        x: A tensor, or any nest of tensors. It is not changed. A tensor that is on `device` already
            is passed on without a copy.
        device: Where the tensors go. A name with no index means the current device. With "cpu",
            this is `to_host(x)`.

    Raises:
        DeviceError: The device faulted.
        TypeError: `to_host` would refuse `x` with this error, as it does a module whose parameters
            have hooks, a `ScriptModule`, a `ShardedTensor`, a singleton with a tensor, an object
            whose `to` raises, or any other reference to something copied, such as a weak proxy. Or
            `x` holds JAX or XLA data that is bound for an accelerator, or `device` is of another
            type.
        ValueError: `device` does not exist or is an XLA device, a tensor is on the meta device or
            an unsupported one, or its storage was freed.
        RuntimeError: The current stream is capturing a graph. From the `await`: a tensor was
            changed while the copy was still reading it.

    Example:
        batch = await aiotensor.to_device({"pixels": torch.ones(8, 3)}, device)
    """
    target = check_device(device)
    if target is CPU:
        return _named(_download(x, None, False).result(), "aiotensor.to_device")
    return _named(start_upload(Nest(x), target, guarded=True).result(), "aiotensor.to_device")


def item(t: torch.Tensor, /, *, stream: torch.Stream | None = None) -> Coroutine[Any, Any, Any]:
    """Returns `t.item()`, with the value as of this call.

    Args:
        t: A tensor with one element.
        stream: The only stream to wait for, as for `ready`.

    Raises:
        DeviceError: The device faulted.
        TypeError: `t` is not a tensor, or is a `DTensor`.
        ValueError: `t` does not have exactly one element, is on the meta device or an unsupported
            one, or its storage was freed.
        RuntimeError: The current stream is capturing a graph. From the `await`: `t` was changed
            before it could be read, as for `to_host`.

    Example:
        first = await aiotensor.item(model(x).flatten()[0])
    """
    if type(t) is not torch.Tensor:
        _require_tensor(t, "item")
    if t.numel() != 1:
        raise ValueError(f"item() needs one element, not shape {tuple(t.shape)}: use tolist()")
    return _named(_start_list(t, (), stream).result(), "aiotensor.item")


def tolist(t: torch.Tensor, /, *, stream: torch.Stream | None = None) -> Coroutine[Any, Any, Any]:
    """Returns `t.tolist()`, with the values as of this call.

    A long list is built over several turns of the loop, so that other tasks keep running.

    Args:
        t: One tensor. For a nest, use `to_host`.
        stream: The only stream to wait for, as for `ready`.

    Raises:
        DeviceError: The device faulted.
        TypeError: `t` is not a tensor, or is a `DTensor`.
        ValueError: `t` is on the meta device or an unsupported one, or its storage was freed.
        RuntimeError: As for `item`.

    Example:
        scores = await aiotensor.tolist(model(x))
    """
    if type(t) is not torch.Tensor:
        _require_tensor(t, "tolist")
    if t.numel() <= _ELEMENTS_PER_TURN:
        return _named(_start_list(t, t.shape, stream).result(), "aiotensor.tolist")
    return _named(_long_list(_start_list(t, None, stream)), "aiotensor.tolist")


def _start_list(
    t: torch.Tensor, shape: tuple[int, ...] | None, stream: torch.Stream | None
) -> Transfer[Any]:
    """Its result is `t.reshape(shape).tolist()` as of now. With no `shape`, it is a copy of `t`."""
    if t.requires_grad:
        t = t.detach()
    if stream is not None:
        stream = backends.check_stream(stream)
    if any_launchers and (late := start_late(Nest(t), stream, caller=sys._getframe(2))):
        transfer = late
    elif shape is not None and (small := start_small_list(t, shape, stream)):
        return small
    elif is_whole(t) and t.is_cpu and not t.is_pinned():
        clone = t.clone()  # which is quicker than a snapshot
        transfer = Transfer(READY, lambda: clone)
    else:
        transfer = start_download(Nest(t), stream, snapshot=t.is_cpu)
    return transfer if shape is None else transfer.then(lambda copy: copy.reshape(shape).tolist())


def _named(coroutine: Coroutine[Any, Any, T], name: str) -> Coroutine[Any, Any, T]:
    """Sets the name that the warning about a forgotten `await` shows."""
    coroutine.__qualname__ = name  # type: ignore[attr-defined]
    return coroutine


async def _long_list(transfer: Transfer[torch.Tensor]) -> Any:
    pending = transfer.result()
    del transfer  # a traceback keeps this frame
    return await _build_list(await pending)


async def _build_list(t: torch.Tensor) -> Any:
    """Returns `t.tolist()` of a CPU tensor, and yields to the loop between slices of a long one."""
    if t.numel() <= _ELEMENTS_PER_TURN:
        return t.tolist()
    rows_per_turn = _ELEMENTS_PER_TURN * len(t) // t.numel()
    rows = []
    if rows_per_turn == 0:  # even one row is too long for a turn
        for index in range(len(t)):
            rows.append(await _build_list(t[index]))
            await wait(READY, None)
    else:
        for start in range(0, len(t), rows_per_turn):
            rows += t[start : start + rows_per_turn].tolist()
            await wait(READY, None)
    return rows


def _require_tensor(t: object, name: str) -> None:
    if not isinstance(t, torch.Tensor):
        if inspect.isawaitable(t):
            raise TypeError(f"{name}() got a {type(t).__name__}: await it, and pass its result")
        raise TypeError(f"{name}() takes one tensor, not {type(t).__name__}: to_host() takes nests")
    if hasattr(t, "to_local"):
        raise TypeError(f"{name}() cannot read a DTensor: pass t.to_local()")


def check_device(device: object) -> torch.device:
    """Returns a user's `device` argument as the CPU, or as an accelerator with its index.

    This never starts the accelerator, which would block for seconds.
    """
    if not isinstance(device, (torch.device, str, int)):
        raise TypeError(f"device must be a name such as 'cuda:1', not {type(device).__name__}")
    kind, index = _parse_device(device)
    if kind == "cpu":
        return CPU
    backend = backends.accelerator()
    if backend is not None:
        count = backend.device_count if backend.device_type == kind else 0
        if index is None:
            index = torch.accelerator.current_device_index()
    else:
        present = torch.accelerator.current_accelerator()
        is_present = present is not None and present.type == kind
        count = torch.accelerator.device_count() if is_present else 0
        # Asking for the current device would start the accelerator. Until then, it is device 0.
        index = index or 0
    if index >= count:
        raise ValueError(f"cannot move to {device}: torch sees {count} {kind} accelerators")
    return _make_device(kind, index)


# These two are cached, because torch takes as long over them as over a small copy.
_make_device = functools.cache(torch.device)


@functools.lru_cache(typed=True)
def _parse_device(device: torch.device | str | int) -> tuple[str, int | None]:
    try:
        parsed = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} is not a device: {error}") from None
    if parsed.type == "xla":
        raise ValueError("torch_xla uploads in the background: write `await ready(t.to('xla'))`")
    return parsed.type, parsed.index
