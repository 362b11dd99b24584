"""`mix`, which makes one pipeline of several."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from aiotensor._base.arguments import require_count, require_number
from aiotensor._pipeline.describing.nested import Mix
from aiotensor._pipeline.describing.pipeline import Pipeline

T = TypeVar("T")


def mix(
    pipelines: Sequence[Pipeline[T]] | Mapping[Any, Pipeline[T]],
    weights: Iterable[float] | Mapping[Any, float] | None = None,
    *,
    seed: int | None = None,
    until: Literal["first", "all"] = "first",
) -> Pipeline[T]:
    """Takes items from several pipelines, each in its share. Every one gets the mix's epoch.

    In each block of 32 items, or of 4 for each pipeline if that is more, every pipeline has its
    share to within one. A pipeline that comes from `epoch(n)` keeps that epoch.

    Args:
        pipelines: A list or a dict of them. None is repeated, unless it says `repeat`.
        weights: Their shares of the items, in the same form. By default they are equal. A weight of
            0 leaves a pipeline out.
        seed: With the epoch, it decides the order. By default it is 0, so that all ranks agree.
        until: Whether the mix ends with the "first" pipeline that is exhausted, or when "all" are.

    Raises:
        TypeError, ValueError: The weights do not match the pipelines, or none is above 0.

    Example:
        letters, digits = aiotensor.pipeline(["a", "b"]), aiotensor.pipeline(["1", "2"])
        mixed = aiotensor.mix([letters.repeat(), digits.repeat()], [3, 1]).take(100)
    """
    if isinstance(pipelines, (str, Pipeline)) or not isinstance(pipelines, (Sequence, Mapping)):
        raise TypeError(f"mix takes a list or a dict of pipelines, not {type(pipelines).__name__}")
    named = dict(pipelines if isinstance(pipelines, Mapping) else enumerate(pipelines))
    for name, each in named.items():
        if not isinstance(each, Pipeline):
            kind = type(each).__name__
            raise TypeError(f"source {name!r} is a {kind}: wrap it in aiotensor.pipeline()")
    if until not in ("first", "all"):
        raise ValueError(f"until must be 'first' or 'all', not {until!r}")
    shares = _shares(named, weights, is_dict=isinstance(pipelines, Mapping))
    kept = [named[name] for name in shares]
    source = Mix(
        inner=tuple(each._as_nested("mix") for each in kept),
        names=tuple(map(str, shares)),
        weights=tuple(shares.values()),
        fixed_epochs=tuple(getattr(each._epochs.fixed, "number", None) for each in kept),
        seed=0 if seed is None else require_count(seed, "seed", least=None),
        until=until,
    )
    return Pipeline((source,))


def _shares(named: dict[Any, Any], weights: Any, *, is_dict: bool) -> dict[Any, float]:
    """The share of each pipeline that has one, in the pipelines' order."""
    if weights is None:
        weights = dict.fromkeys(named, 1)
    elif isinstance(weights, Mapping) != is_dict or not isinstance(weights, Iterable):
        form = "a dict with the same keys" if is_dict else "a list"
        raise TypeError(f"weights must be {form}, as the pipelines are")
    elif not is_dict:
        weights = dict(enumerate(weights.tolist() if hasattr(weights, "tolist") else weights))
    if weights.keys() != named.keys():
        raise ValueError(
            f"the pipelines are {list(named)}, and the weights are for {list(weights)}"
        )
    numbers = {name: require_number(weights[name], f"weight {name!r}") for name in named}
    for name, number in numbers.items():
        if not 0 <= number < math.inf:
            raise ValueError(f"weight {name!r} must be finite and at least 0, not {number}")
    if not (total := math.fsum(numbers.values())):
        raise ValueError("mix needs at least one pipeline whose weight is above 0")
    return {name: number / total for name, number in numbers.items() if number / total}
