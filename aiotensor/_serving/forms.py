"""Decides whether a batch function's output can be split by rows, with no doubt of whose is which.

`_trees/split.py` defines rows and columns. A tuple or a mapping is taken for columns. One that has
as many members as the batch has items is *square*, and might have a member for each item instead.
So that batch is run again in halves. If it cannot be, and the members are alike, it is refused.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from aiotensor._trees.split import has_own_rows, is_array, is_columns, split

_TUPLE_HINT = ". A tuple is taken for columns: for a result each, return a list"


def form_error(output: Any, count: int) -> Exception | None:
    """The error is about the function, and quotes no item, so every caller may see it."""
    try:
        _check(output, count)
    except (TypeError, ValueError) as error:
        return error.with_traceback(None)
    return None


def _check(output: Any, count: int) -> None:
    hint = _TUPLE_HINT if type(output) is tuple else ""
    is_batch = isinstance(output, (list, Mapping)) or is_array(output) or is_columns(output)
    if not (is_batch or has_own_rows(output)):
        raise TypeError(
            f"the batch function returned a {type(output).__name__}: return a list with one result "
            f"for each item, a tensor, or a tuple or mapping of tensors{hint}"
        )
    for part in _parts(output):
        if not _is_a_column(part):
            raise TypeError(
                f"the batch function returned a {type(part).__name__} as a column: make a list of "
                "it, with one value for each item, or leave it out"
            )
    sized = isinstance(output, list) or (is_array(output) and output.ndim)
    rows = len(output) if sized else len(list(split(output)))
    if rows != count:
        raise ValueError(f"the batch function returned {rows} results for {count} items{hint}")


def _has_columns(part: Any) -> bool:
    return (isinstance(part, Mapping) or is_columns(part)) and not has_own_rows(part)


def _members(columns: Any) -> list[Any]:
    return list(columns.values() if isinstance(columns, Mapping) else columns)


def _parts(output: Any, *, into_own_classes: bool = True) -> Iterator[Any]:
    """Yields the output and its columns, and their columns too.

    A model's own class of output, such as a `ModelOutput`, vouches for the tuples in it.
    """
    yield output
    if _has_columns(output) and (into_own_classes or not is_dataclass(output)):
        for column in _members(output):
            yield from _parts(column, into_own_classes=into_own_classes)


def _is_a_column(part: Any) -> bool:
    """A set has no order, a table gives its columns or their names, and a KV cache its layers."""
    if part is None or is_array(part) or has_own_rows(part) or isinstance(part, Mapping):
        return True
    if isinstance(part, Sequence):
        return not isinstance(part, (str, bytes))
    return getattr(part, "ndim", None) == 1  # as a pandas Series has


class Squares:
    """Tells, for one function, whether a square output has columns.

    It has if the function has returned that many members for a batch of another size.
    """

    def __init__(self) -> None:
        self._known_widths: set[int] = set()

    def in_doubt(self, output: Any, items: Sequence[object], count: int) -> list[Any]:
        """Returns the parts of `output` that may have a member for each item."""
        doubts = []
        for part in filter(_has_columns, _parts(output, into_own_classes=False)):
            if _has_names(part):
                if count > 1 and _is_keyed_by(items, part):
                    doubts.append(part)
            elif len(part) != count:
                self._known_widths.add(len(part))
            elif count > 1 and count not in self._known_widths:
                doubts.append(part)
        return doubts


def _has_names(columns: Any) -> bool:
    if isinstance(columns, Mapping):
        return all(isinstance(key, str) for key in list(columns.keys()))
    return hasattr(columns, "_fields") or hasattr(columns, "n_sequence_fields")


def _is_keyed_by(items: Sequence[object], columns: Any) -> bool:
    """Whether it maps each text to its result, so that its keys are no names after all."""
    are_texts = isinstance(columns, Mapping) and all(type(item) is str for item in items)
    return are_texts and set(items) == set(columns.keys())


def refusal_of(doubts: list[Any]) -> TypeError | None:
    """For squares that no smaller batch can test. Those whose members differ pass for columns."""
    for part in doubts:
        if len({_outline(member) for member in _members(part)}) == 1:
            return TypeError(
                f"the batch function returned a {type(part).__name__} with a like member for each "
                "item, which may be rows or columns: return a list of rows, or a dict "
                "or named tuple of columns"
            )
    return None


def _outline(member: Any) -> tuple[object, ...]:
    return tuple((x.shape, x.dtype) if is_array(x) else type(x) for x in _parts(member))
