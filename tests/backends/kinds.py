"""One piece of unfinished work of each kind, whose result is all threes."""

import functools
import threading

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from tests.backends.peer import own
from tests.cudasim.gate import Gate
from tests.helpers import PATIENCE, full


class Kind:
    """`x` is what to wait for. It finishes after `release()`, or fails after `fail()`."""

    def __init__(self, peer, fails=False):
        self.peer, self.fails, self._released = peer, fails, False
        self.x = self.start()

    def release(self):
        if not self._released:
            self._released = True
            self.finish()

    def value(self):
        """By the runtime's own means, and only if the work has finished."""
        return self.x.tolist()


class Cuda(Kind):
    def start(self):
        self.gate = Gate()
        if self.fails:
            torch._assert_async(full(0, 1))
        return full(3, 2)

    def finish(self):
        self.gate.open()

    def value(self):
        assert torch.cuda.current_stream().query()
        return self.x.cpu().tolist()


class Future(Kind):
    def start(self):
        return torch.futures.Future()

    def finish(self):
        if self.fails:
            self.x.set_exception(RuntimeError("failed"))
        else:
            self.x.set_result(full(3, 2, "cpu"))

    def value(self):
        return self.x.value().tolist()


def all_reduce(t=None):
    return dist.all_reduce(own() if t is None else t, async_op=True)


def send_threes():
    return dist.isend(full(3, 2, "cpu"), 0)


def functional_sum():
    return functional.all_reduce(own(), "sum", dist.group.WORLD)


class Collective(Kind):
    peers_part = staticmethod(all_reduce)

    def start(self):
        self.peer.start()
        self.t = own()
        return self.launch()

    def launch(self):
        return all_reduce(self.t)

    def finish(self):
        self.peer.kill() if self.fails else self.peer.do(self.peers_part)

    def value(self):
        return self.t.tolist()


class CollectiveFuture(Collective):
    def launch(self):
        return all_reduce(self.t).get_future()


class Receive(Collective):
    peers_part = staticmethod(send_threes)

    def launch(self):
        return dist.irecv(self.t, 1)


class Functional(Collective):
    def launch(self):
        x = functional_sum()
        self.t = x.elem  # which does not wait when it is read
        return x


@functools.cache
def slow_jax():
    import jax

    def held(big):
        def wait(_):
            Jax.ran_inline = threading.get_ident() == Jax.caller
            assert Jax.ran_inline or (Jax.gate.wait(PATIENCE) and not Jax.failing)
            return np.full(2, 3, np.float32)

        return jax.pure_callback(wait, jax.ShapeDtypeStruct((2,), np.float32), big[0, 0])

    return jax.jit(held)


class Jax(Kind):
    def start(self):
        import jax.numpy as jnp

        Jax.gate, Jax.failing, big = threading.Event(), self.fails, jnp.ones((1500, 1500))
        Jax.caller = threading.get_ident()
        for _ in range(20):  # JAX runs a callback inline, unless its input is still being computed
            Jax.ran_inline = False
            x = slow_jax()(big @ big @ big)
            if not Jax.ran_inline:
                return x
        raise AssertionError("JAX never ran it in the background")

    def finish(self):
        self.gate.set()

    def value(self):
        assert self.x.is_ready()
        return self.x.tolist()


def slow_xla(value=3.0, device="xla"):
    """XLA has no gate, so this takes long: a few hundred milliseconds."""
    big = y = torch.full((1200, 1200), 0.5).to(device)
    for _ in range(6):
        y = torch.tanh(y @ big)
    return y[0, :2].round() * value


def xla_has_finished(t):
    """torch_xla's own callback runs inline if so. It is safe while little else is in flight."""
    from torch_xla.experimental.callback import on_ready_event

    return on_ready_event(t).is_set()


class Xla(Kind):
    def start(self):
        import torch_xla  # noqa: F401

        x = slow_xla()
        if self.fails:  # it needs more memory than any machine has
            rows = x[0] + torch.arange(1 << 23, device="xla")
            x = torch.sort(rows[:, None] * rows[None, :]).values[7, :2]
        return x

    def finish(self):
        pass

    def value(self):
        assert xla_has_finished(self.x)
        return self.x.cpu().tolist()


KINDS = {
    kind.__name__: kind
    for kind in (Cuda, Future, Collective, CollectiveFuture, Receive, Functional, Jax, Xla)
}
