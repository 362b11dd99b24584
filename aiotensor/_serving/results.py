"""From what a batch function returns to one result for each request."""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sized
from typing import Any

import torch

from aiotensor import _torch, backends
from aiotensor._download import start_download
from aiotensor._loops import wait
from aiotensor._markers import Marker
from aiotensor._nest import ATOMS, Nest, imported_type, is_jax_array
from aiotensor._rebuild import rebuild
from aiotensor._split import is_array, is_columns, split
from aiotensor._staging import can_stage

Pending = Coroutine[Any, Any, list[Any]]

_TUPLE_HINT = ". A tuple is taken for columns: for a result each, return a list"


def unread(output: Any) -> Marker | None:
    """What `secure` must wait for: a copy into a pinned tensor may be in flight."""
    if backends.accelerator() is None or (type(output) is torch.Tensor and not output.is_cpu):
        return None
    pinned = [t for t in Nest(output, passive=True).tensors if t.is_cpu and _torch.is_pinned(t)]
    return backends.place_leaves(pinned) if pinned else None


def secure(output: Any, count: int, to_host: bool) -> list[Any] | Pending:
    """Takes the values out of `output`, so that the function may then overwrite it.

    Gives the results, or if the device is still at work, a coroutine that will.
    """
    if type(output) is list and len(output) == count and ATOMS.issuperset(map(type, output)):
        return output.copy()
    if to_host and _is_plain(output) and not output.is_cpu and output.shape[:1] == (count,):
        return _split_later(start_download(Nest(output)))  # the usual case
    _check(output, count)
    nest = Nest(output, passive=True)
    on_host = all(type(tensor) is torch.Tensor and tensor.is_cpu for tensor in nest.tensors)
    if on_host and not any(map(is_jax_array, nest.leaves)):
        return _own_rows(output, nest)
    if not to_host:
        rows = _own_rows(output, nest)
        return wait(backends.place_leaves(Nest(rows, passive=True).leaves), rows)
    with torch.no_grad():
        snapshot = _copied(Nest(_frozen(output), passive=True), lambda t: t.is_cpu)
        return _split_later(start_download(Nest(snapshot, passive=True)))


def _is_plain(output: Any) -> bool:
    return type(output) is torch.Tensor and can_stage(output) and not output.requires_grad


def _frozen(output: Any) -> Any:
    """With its own containers, down to the rows."""
    if isinstance(output, Mapping):
        return {name: _frozen(column) for name, column in output.items()}
    if is_columns(output):
        return getattr(output, "_make", tuple)(map(_frozen, output))
    return list(output) if isinstance(output, list) else output


async def _split_later(download: Coroutine[Any, Any, Any]) -> list[Any]:
    output = await download
    return _own_rows(output, Nest(output, passive=True))


def _check(output: Any, count: int) -> None:
    hint = _TUPLE_HINT if type(output) is tuple else ""
    if not (isinstance(output, (list, Mapping)) or is_array(output) or is_columns(output)):
        raise TypeError(
            f"the batch function returned a {type(output).__name__}: return a list with one result "
            f"for each item, a tensor, or a tuple or mapping of tensors{hint}"
        )
    _refuse_lazy(output)
    sized = isinstance(output, list) or (is_array(output) and output.ndim)
    if (rows := len(output if sized else list(split(output)))) != count:
        raise ValueError(f"the batch function returned {rows} results for {count} items{hint}")


def _refuse_lazy(column: Any) -> None:
    """It could be read only once, and its tensors could not be waited for."""
    if isinstance(column, Mapping) or is_columns(column):
        for part in column.values() if isinstance(column, Mapping) else column:
            _refuse_lazy(part)
    elif isinstance(column, Iterable) and not isinstance(column, Sized):
        raise TypeError(
            f"the batch function returned a {type(column).__name__} as a column: make a list of it"
        )


def _own_rows(output: Any, nest: Nest) -> list[Any]:
    """A view would keep, and pickle, its whole batch. An inference tensor could not be edited."""
    if _is_plain(output) and not torch.is_inference_mode_enabled():
        return _copied_rows(output)
    if not any(is_array(node) or _is_numpy(node) for node in nest.nodes.values()):
        return list(split(output))
    with torch.inference_mode(False), torch.no_grad():
        if type(output) is torch.Tensor and can_stage(output):
            return _copied_rows(output)
        return [_copied(Nest(row, passive=True), lambda _: True) for row in split(output)]


def _copied_rows(tensor: torch.Tensor) -> list[Any]:
    return list(torch.unbind_copy(tensor))  # type: ignore  # torch's stub says None


def _copied(nest: Nest, wanted: Callable[[torch.Tensor], bool]) -> Any:
    """With copies of the `wanted` tensors, and of NumPy's arrays."""
    copies = {id(t): t.clone() for t in nest.outer_tensors if wanted(t)}
    for key, node in nest.nodes.items():
        if _is_numpy(node):
            copies[key] = node.copy()
    return rebuild(nest, copies)


def _is_numpy(node: object) -> bool:
    """A row of a structured array is no array, but it is a view all the same."""
    return isinstance(node, (imported_type("numpy", "ndarray"), imported_type("numpy", "void")))
