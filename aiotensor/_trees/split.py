"""Splits a batch into its items, for `unbatch` and for a batcher's results.

A batch may be a tuple or mapping of *columns*, such as `(images, labels)`. Each column has one
value for every item. A *row* is one item: its value from each column, in a like tuple or in a dict.
A batch that has its own `unbind`, as a tensor and a `TensorDict` do, makes its own rows.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from aiotensor._trees.nest import imported_type, is_jax_array


def split(batch: Any) -> Iterable[Any]:
    """Returns the rows of a tensor or of columns. Any other iterable is returned as it is."""
    if has_own_rows(batch):
        return list(batch.unbind(0))
    if isinstance(batch, torch.Tensor):
        raise ValueError("cannot split a tensor of no dimensions: keep its batch dimension")
    if isinstance(batch, Mapping) or is_columns(batch):
        return _rows(batch)
    if isinstance(batch, (str, bytes)) or not isinstance(batch, Iterable):
        raise _cannot_split(batch)
    return batch


def has_own_rows(batch: Any) -> bool:
    """Whether `batch` has a batch dimension, and a tensor's `unbind` to split it along that."""
    return hasattr(type(batch), "unbind") and bool(getattr(batch, "ndim", 0))


def is_array(x: object) -> bool:
    """Whether `x` is a tensor, or an array of NumPy or JAX."""
    return isinstance(x, (torch.Tensor, imported_type("numpy", "ndarray"))) or is_jax_array(x)


def is_columns(batch: object) -> bool:
    """Whether `batch` is a tuple of columns, and not a tuple of items.

    It is if it holds an array, or the like, with a batch dimension, directly or in an inner tuple.
    """
    if not isinstance(batch, tuple):
        return False
    return any(
        (is_array(column) and column.ndim > 0) or has_own_rows(column) or is_columns(column)
        for column in batch
    )


def _rows(batch: Mapping[Any, Any] | tuple[Any, ...]) -> list[Any]:
    """Turns columns into rows. A column that is None gives None in every row."""
    values = list(batch.values() if isinstance(batch, Mapping) else batch)
    columns = [None if value is None else list(split(value)) for value in values]
    lengths = {len(column) for column in columns if column is not None}
    if len(lengths) != 1:
        raise ValueError(
            f"cannot split a {type(batch).__name__} whose parts have lengths {sorted(lengths)}"
        )
    [count] = lengths
    filled = [[None] * count if column is None else column for column in columns]
    rows = zip(*filled, strict=True)
    if isinstance(batch, Mapping):
        names = list(batch.keys())  # iterating over a mapping may give something else
        return [dict(zip(names, row, strict=True)) for row in rows]
    if hasattr(batch, "_make"):  # a named tuple
        return [batch._make(row) for row in rows]
    return list(rows)


def _cannot_split(batch: object) -> TypeError:
    return TypeError(
        f"cannot split a {type(batch).__name__}: a batch is a list, a tensor, or a tuple or "
        "mapping of tensors"
    )
