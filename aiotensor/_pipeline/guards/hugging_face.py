"""Gives each reader its own copy of a streaming Hugging Face dataset.

Such a dataset is a chain of steps, which keep their position on themselves. `filter`, `map`, `take`
and the like build on the very same steps. So two readers would skip each other's rows.
"""

from typing import Any

from torch.utils.data import DataLoader

from aiotensor._pipeline.describing.source_kinds import parts_of

_MODULE = "datasets.iterable_dataset"


def own_stream(source: Any) -> Any:
    """Returns a copy with its own position and epoch, of a dataset or of a plain loader of one.

    Any other wrapper may have a state, and is not copied. Its dataset only gets steps of its own.
    """
    if type(source) is DataLoader and _is_part(source.dataset) and not source.persistent_workers:
        return _with_fields(source, vars(source) | {"dataset": _copy(source.dataset)})
    if _is_part(source):
        return _copy(source)
    for part in filter(_is_part, parts_of(source)):
        if steps := vars(part).get("_ex_iterable"):
            vars(part)["_ex_iterable"] = _copy(steps)
    return source


def _is_part(value: object) -> bool:
    """Whether it is a dataset, a column or a step."""
    return any(cls.__module__ == _MODULE for cls in type(value).__mro__)


def _copy(value: Any) -> Any:
    if type(value) is list and value and _is_part(value[0]):
        return list(map(_copy, value))
    if not _is_part(value):
        return value
    fields = {name: _copy(field) for name, field in vars(value).items()}
    if "_epoch" in fields:
        fields["_epoch"] = int(fields["_epoch"])  # `set_epoch` changes the tensor in place
    return _with_fields(value, fields)


def _with_fields(value: object, fields: dict[str, Any]) -> Any:
    """`copy.copy` would give a dataset's copy the same `__dict__`."""
    copy = object.__new__(type(value))
    vars(copy).update(fields)
    return copy
