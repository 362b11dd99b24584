"""Copies between the host and a device that never block the loop."""

import inspect
from collections.abc import Coroutine
from typing import Any, TypeVar

import torch

from aiotensor import backends
from aiotensor._copies import Unstarted, require_data
from aiotensor._download import start_download
from aiotensor._loops import wait
from aiotensor._markers import READY
from aiotensor._nest import Nest
from aiotensor._upload import start_upload

T = TypeVar("T")

_ELEMENTS_PER_TURN = 1 << 15  # about a millisecond of `tolist`


def to_host(x: T, /) -> Coroutine[Any, Any, T]:
    """A copy of the nest `x` with each device tensor on the CPU, in ordinary memory.

    The values are those of this call: later writes on the current stream never show. CPU tensors
    are waited for if they are pinned, and not copied. Gradients flow back, as through `.cpu()`.
    """
    download: Any = start_download(Nest(x))
    download.__qualname__ = "aiotensor.to_host"  # what the warning about a forgotten `await` says
    return download  # type: ignore[no-any-return]


async def to_device(x: T, device: torch.device | str | int, /) -> T:
    """A copy of the nest `x` with each tensor on `device`. One that is there is not copied.

    It sees the work queued before it starts, and `x` must not change until it returns. The results
    are complete, and safe to use and to drop on the stream that was current when it started.
    """
    target = check_device(device)
    outcome = to_host(x) if target.type == "cpu" else start_upload(Nest(x), target)
    del x  # a traceback keeps this frame
    return await outcome


def item(t: torch.Tensor, /) -> Coroutine[Any, Any, Any]:
    """`t.item()`, as of this call."""
    _require_tensor(t, "item")
    if t.numel() != 1:
        raise ValueError(f"item() needs one element, not shape {tuple(t.shape)}: use tolist()")
    return _listed(_read(t.detach().reshape(())))


def tolist(t: torch.Tensor, /) -> Coroutine[Any, Any, Any]:
    """`t.tolist()`, as of this call. A long list is built over several turns of the loop."""
    _require_tensor(t, "tolist")
    return _listed(_read(t.detach()))


def _read(t: torch.Tensor) -> Unstarted:
    # The clone is so that code tested on the CPU sees what it will see on a device.
    is_settled = t.is_cpu and type(t) is torch.Tensor and not t.is_pinned()
    return Unstarted(to_host(t.clone() if is_settled else t))


async def _listed(download: Unstarted) -> Any:
    return await _to_list(await download.coroutine)


_listed.__qualname__ = "aiotensor.item or tolist"


async def _to_list(t: torch.Tensor) -> Any:
    if t.numel() <= _ELEMENTS_PER_TURN:
        return t.tolist()
    step = _ELEMENTS_PER_TURN * len(t) // t.numel()
    rows = []
    for start in range(0, len(t), step or 1):
        rows += t[start : start + step].tolist() if step else [await _to_list(t[start])]
        await wait(READY, None)
    return rows


def _require_tensor(t: object, name: str) -> None:
    if not isinstance(t, torch.Tensor):
        if inspect.isawaitable(t):
            raise TypeError(f"{name}() got a {type(t).__name__}: await it, and pass its result")
        raise TypeError(f"{name}() takes one tensor, not {type(t).__name__}: to_host() takes nests")
    if hasattr(t, "to_local"):
        raise TypeError(f"{name}() cannot read a DTensor: pass t.to_local()")
    require_data(t)


def check_device(device: object) -> torch.device:
    """Fills in the index of the current device, but starts nothing."""
    if not isinstance(device, (torch.device, str, int)):
        raise TypeError(f"device must be a name such as 'cuda:1', not {type(device).__name__}")
    try:
        target = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} is not a device: {error}") from None
    if target.type == "cpu":
        return target
    if target.type == "xla":
        raise ValueError("torch_xla uploads in the background: write `await ready(t.to('xla'))`")
    present = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if present and present.type == target.type else 0
    index: int | None = target.index
    if index is None:
        index = torch.accelerator.current_device_index() if count and backends.accelerator() else 0
    if index >= count:
        raise ValueError(f"cannot move to {target}: torch sees {count} {target.type} accelerators")
    return torch.device(target.type, index)
