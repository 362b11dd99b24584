"""Splits a batch into its items."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from aiotensor._nest import imported_type, is_jax_array


def split(batch: Any) -> Iterable[Any]:
    """The rows of a tensor, or of a tuple or mapping of tensors. Anything else is iterated."""
    if isinstance(batch, (torch.Tensor, Mapping)) or is_columns(batch):
        return _rows(batch)
    if isinstance(batch, (str, bytes)) or not isinstance(batch, Iterable):
        raise _cannot_split(batch)
    return batch


def is_array(x: object) -> bool:
    return isinstance(x, (torch.Tensor, imported_type("numpy", "ndarray"))) or is_jax_array(x)


def is_columns(batch: object) -> bool:
    return isinstance(batch, tuple) and any(
        (is_array(column) and column.ndim > 0) or is_columns(column) for column in batch
    )


def _rows(batch: Any) -> list[Any]:
    if isinstance(batch, torch.Tensor):
        if batch.dim() == 0:
            raise ValueError("cannot split a tensor of no dimensions: keep its batch dimension")
        return list(batch.unbind())
    values = list(batch.values() if isinstance(batch, Mapping) else batch)
    columns = [None if value is None else list(split(value)) for value in values]
    lengths = {len(column) for column in columns if column is not None}
    if len(lengths) != 1:
        raise ValueError(
            f"cannot split a {type(batch).__name__} whose parts have lengths {sorted(lengths)}"
        )
    [count] = lengths
    rows = zip(*([None] * count if column is None else column for column in columns), strict=True)
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in rows]
    return list(map(getattr(batch, "_make", tuple), rows))


def _cannot_split(batch: object) -> TypeError:
    return TypeError(
        f"cannot split a {type(batch).__name__}: a batch is a list, a tensor, or a tuple or "
        "mapping of tensors"
    )
