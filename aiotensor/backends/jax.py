"""JAX's arrays. They have no callback, so a thread waits for them."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from aiotensor._markers import Marker
from aiotensor._nest import is_jax_array
from aiotensor._process import per_process
from aiotensor.backends._base import Backend
from aiotensor.backends._waiters import Waiters, outcome_of

_waiters = per_process(lambda: Waiters("jax-wait", limit=32))


class JaxBackend(Backend):
    def claims(self, leaf: Any) -> bool:
        return is_jax_array(leaf)

    def place(self, leaves: Sequence[Any], stream: torch.Stream | None) -> list[Marker]:
        _check(leaves)
        # It is ready after a failure too. An array of random keys cannot say.
        if all(getattr(array, "is_ready", bool)() for array in leaves):
            return [outcome_of(partial(_wait, leaves))]
        return [_waiters().start(partial(_wait, leaves))]

    def fetch(self, leaves: Sequence[Any], values: dict[int, Any]) -> Marker:
        def copy() -> None:
            _wait(leaves)
            jax, numpy = sys.modules["jax"], sys.modules["numpy"]
            for array in leaves:
                is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
                values[id(array)] = array if is_key else numpy.array(array)

        _check(leaves)
        return _waiters().start(copy)


def _check(arrays: Sequence[Any]) -> None:
    for array in arrays:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise TypeError("cannot wait inside a traced JAX function: wait for its result")
        if array.is_deleted():  # first, because `is_ready` would crash
            raise ValueError(
                "this JAX array was deleted or donated: wait for the result that took its place"
            )


def _wait(arrays: Sequence[Any]) -> None:
    for array in arrays:
        _check([array])
        array.block_until_ready()
