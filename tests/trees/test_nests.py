"""Finding the tensors in a nest, and copying it with its types."""

import collections
import concurrent.futures
import dataclasses
import functools
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree

from aiotensor import fence, ready, to_device, to_host
from aiotensor._trees.nest import Nest
from aiotensor._trees.rebuild import rebuild
from tests.helpers import batch_encoding, full, model_output, still_waiting


class Pair(NamedTuple):
    first: object
    second: object = "plain"


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Holder:
    def __init__(self, value):
        self.__value = value

    def get(self):
        return self.__value


class Registered:
    def __init__(self, value):
        self.get = lambda: value


_pytree.register_pytree_node(Registered, lambda r: ([r.get()], None), lambda v, _: Registered(*v))


def module_with(t):
    module = torch.nn.Sequential(torch.nn.Identity())
    module[0].register_buffer("state", t)
    return module


KINDS = {
    "list": (lambda t: [1, t], lambda x: x[1]),
    "tuple": (lambda t: (t, "a"), lambda x: x[0]),
    "set": (lambda t: {t}, lambda x: next(iter(x))),
    "deque": (lambda t: collections.deque([t], maxlen=3), lambda x: x[0]),
    "dict key": (lambda t: {t: 1}, lambda x: next(iter(x))),
    "OrderedDict": (lambda t: collections.OrderedDict(a=t), lambda x: x["a"]),
    "defaultdict": (lambda t: collections.defaultdict(list, a=t), lambda x: x["a"]),
    "mapping proxy": (lambda t: types.MappingProxyType({"a": t}), lambda x: x["a"]),
    "UserList": (lambda t: collections.UserList([t]), lambda x: x[0]),
    "named tuple": (Pair, lambda x: x.first),
    "torch.max": (lambda t: torch.return_types.max((t, t)), lambda x: x.values),
    "dataclass": (Frozen, lambda x: x.value),
    "namespace": (lambda t: types.SimpleNamespace(a=t), lambda x: x.a),
    "object": (Holder, Holder.get),
    "bound method": (lambda t: Holder(t).get, lambda x: x()),
    "partial": (lambda t: functools.partial(lambda a: a, t), lambda x: x()),
    "pytree": (Registered, lambda x: x.get()),
    "module": (module_with, lambda x: x[0].state),
    "BatchEncoding": (lambda t: batch_encoding({"ids": t}), lambda x: x.ids),
    "ModelOutput": (model_output, lambda x: x.last_hidden_state),
}


@pytest.mark.parametrize(("wrap", "unwrap"), KINDS.values(), ids=KINDS)
def test_each_kind_is_searched_and_copied(wrap, unwrap):
    old, new = torch.zeros(1), torch.ones(1)
    original = wrap(old)
    nest = Nest(original)
    assert [id(leaf) for leaf in nest.leaves] == [id(old)]
    copy = rebuild(nest, {id(old): new})
    assert type(copy) is type(original)
    assert unwrap(copy) is new
    assert unwrap(original) is old


@pytest.mark.anyio
async def test_a_mixed_nest_goes_there_and_back(hold, spawn):
    from transformers import BatchEncoding

    encoding = BatchEncoding({"ids": torch.arange(3)}, n_sequences=2)
    nest = collections.defaultdict(list, a=[Pair(Frozen(encoding)), torch.ones(2)], b="text")
    moved = await to_device(nest, "cuda")
    assert [t.is_cuda for t in Nest(moved).tensors] == [True, True]
    assert [t.is_cuda for t in Nest(nest).tensors] == [False, False]
    gate = hold()
    waiter = spawn(ready(moved))
    assert await still_waiting(waiter)
    gate.open()
    back = await to_host(await waiter)
    pair, ones = back["a"]
    assert (type(pair), type(pair.first), type(pair.first.value)) == (Pair, Frozen, BatchEncoding)
    assert pair.first.value.n_sequences == 2
    assert (pair.first.value.ids.tolist(), ones.tolist()) == ([0, 1, 2], [1, 1])
    assert (back["b"], back["missing"], pair.second) == ("text", [], "plain")


def test_cycles_and_sharing_survive_a_copy():
    old, new, plain = torch.zeros(1), torch.ones(1), [1, 2]
    root = [old, old, plain]
    root.append((root,))
    copy = rebuild(Nest(root), {id(old): new})
    assert copy[0] is copy[1] is new
    assert copy[2] is plain
    assert copy[3][0] is copy


def test_a_list_that_holds_itself_holds_its_copy():
    root = [old := torch.zeros(1)]
    root.append(root)
    copy = rebuild(Nest(root), {id(old): torch.ones(1)})
    assert copy[1] is copy


def test_a_copied_module_is_independent():
    module = module_with(old := torch.zeros(1))
    copy = rebuild(Nest(module), {id(old): torch.ones(1)})
    copy.eval().register_forward_hook(print)
    assert module.training
    assert not module._forward_hooks


def test_absurd_depth_is_searched_and_refused_for_copying():
    root = t = torch.zeros(1)
    for _ in range(100_000):
        root = [root]
    nest = Nest(root)
    assert len(nest.leaves) == 1
    with pytest.raises(ValueError, match="too deep"):
        rebuild(nest, {id(t): torch.ones(1)})


def test_a_container_without_end_is_refused():
    class Endless(collections.abc.Sequence):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return Endless()

    with pytest.raises(ValueError, match="Endless containers are nested"):
        ready(Endless())


def test_a_container_that_cannot_be_copied_is_refused():
    array = np.empty(1, dtype=object)
    array[0] = t = torch.zeros(1)
    with pytest.raises(TypeError, match="cannot make a copy of this ndarray"):
        rebuild(Nest([array]), {id(t): torch.ones(1)})


@pytest.mark.parametrize("empty", [[], {}, (1, "a", None), Frozen(np.ones(3)), torch.nn.ReLU()])
def test_a_nest_of_plain_data_is_ready(empty):
    assert fence(empty).wait(0) is empty


def test_tensors_inside_a_subclass_are_waited_for(hold):
    wrapper = TwoTensor(full(1), full(2))
    tagged = torch.ones(1).as_subclass(type("Tagged", (torch.Tensor,), {}))
    tagged.extra = full(1)
    hold()
    assert not fence(wrapper).done()
    assert not fence(tagged).done()


def test_a_future_of_the_host_is_refused_beside_a_tensor_too():
    with pytest.raises(TypeError, match="future of the host"):
        fence([torch.ones(1), concurrent.futures.Future()])


def test_plain_data_is_not_walked():
    records, t = [{"id": i, "box": [1.0, (2, "three", None)]} for i in range(1000)], torch.ones(1)
    nest = Nest({"records": records, "tensor": t})
    assert nest.leaves == [t]
    assert len(nest.nodes) == 3


@pytest.mark.parametrize("depth", [1, 15, 16, 17, 100])
@pytest.mark.parametrize("wrap", [lambda x: [1, x], lambda x: ("a", x), lambda x: {"key": x}])
def test_a_tensor_is_found_beneath_any_depth_of_plain_data(depth, wrap):
    nest = t = torch.ones(1)
    for _ in range(depth):
        nest = wrap(nest)
    assert Nest([{t: 1}]).leaves == Nest(nest).leaves == [t]


def test_plain_data_that_is_shared_or_cyclic_is_looked_at_once():
    shared, cyclic = [0], []
    for _ in range(12):
        shared = [shared] * 100
    cyclic += [cyclic] * 100
    assert Nest([shared, cyclic], passive=True).leaves == []
