import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from aiotensor import Batcher, fence, ready, to_host
from tests.backends.kinds import Jax
from tests.helpers import turns

pytestmark = pytest.mark.anyio


async def test_to_host_gives_numpy_arrays_in_the_same_nest(spawn):
    work, t = Jax(None), torch.ones(1)
    reader = spawn(to_host({"jax": (work.x,), "torch": t}))
    await turns(50)
    assert not reader.done
    work.release()
    result = await reader
    assert (type(result["jax"][0]), result["jax"][0].tolist()) == (np.ndarray, [3, 3])
    assert result["torch"] is t


@pytest.mark.parametrize("start", [ready, to_host])
def test_a_deleted_or_donated_array_is_refused(start):
    deleted, donated = jnp.ones(2), jnp.ones(2)
    deleted.delete()
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
    for array in (deleted, donated):
        with pytest.raises(ValueError, match="deleted or donated"):
            start([array])


def test_a_tracer_is_refused():
    with pytest.raises(TypeError, match="inside a traced JAX function"):
        jax.jit(fence)(1.0)


async def test_keys_and_a_batcher():
    assert await to_host(await ready([key := jax.random.key(0)])) == [key]
    async with Batcher(lambda items: jnp.array(items) * 2) as batcher:
        assert await batcher.submit(2) == 4
