"""An object arrives as its own `to` would deliver it, and the input is not changed."""

import dataclasses
import enum
import functools
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from aiotensor._trees.moving import plan_move
from aiotensor._trees.nest import Nest
from tests.trees.helpers import CPU, CUDA, move, places, rows

pytestmark = pytest.mark.cuda


class InPlace:
    """A mover that records its device, and leaves its lengths on the CPU."""

    def __init__(self, **extras):
        self.data = rows()
        self.lengths = torch.tensor([4])
        self.records = {"nested": {"device": CPU}}
        vars(self).update(extras)

    def to(self, device):
        self.data = self.data.to(device)
        self.records["nested"]["device"] = device


@dataclasses.dataclass(frozen=True)
class OutOfPlace:
    data: torch.Tensor
    device: torch.device = CPU

    def to(self, dtype=None, device=None):
        return OutOfPlace(self.data.to(device), device)


class Tagged(torch.Tensor):
    pass


class TaggedParameter(nn.Parameter):
    pass


def test_a_mover_chooses_what_moves_and_corrects_its_records():
    original = InPlace()
    [up] = move([original], CUDA)
    down = move(up, CPU)
    assert (places(original), places(up), places(down)) == (
        ["cpu", "cpu"],
        ["cuda", "cpu"],
        ["cpu", "cpu"],
    )
    assert [x.records["nested"]["device"] for x in (original, up, down)] == [CPU, CUDA, CPU]
    assert torch.equal(down.data, rows())


def test_a_new_object_from_to_takes_the_movers_place_everywhere():
    mover = OutOfPlace(rows())
    holder = types.SimpleNamespace(pair=(mover, mover), get=lambda: mover, plain=rows())
    up = move(holder, CUDA)
    assert up.pair[0] is up.pair[1] is up.get()
    assert (up.get().device, places(up)) == (CUDA, ["cuda", "cuda"])
    assert move(up, CPU).get().device == CPU


def test_a_tensor_inside_and_outside_a_mover_arrives_in_both_places():
    packed = nn.utils.rnn.pack_sequence([rows()[:2], rows()], enforce_sorted=False)
    moved, data = move([packed, packed.data], CUDA)
    assert places(moved) == places(packed.to(CUDA)) == ["cuda", "cpu", "cuda", "cuda"]
    assert data.is_cuda


def test_only_the_outermost_mover_is_called_and_it_may_not_synchronize():
    calls = []

    class Recorder:
        def __init__(self, inner):
            self.inner = inner

        def to(self, *args, **kwargs):
            calls.append((args, kwargs))

    move(Recorder(Recorder(rows())), CUDA)
    assert calls == [((CUDA,), {"non_blocking": False})]


def test_a_mover_that_is_there_already_is_passed_on():
    model = nn.Linear(2, 2).to(CUDA)
    assert move([model, rows()], CUDA)[0] is model


def test_a_mover_without_tensors_learns_its_device_on_a_copy():
    class Sampler:
        device = CPU

        def to(self, device):
            self.device = device

    class Owner(InPlace):
        def to(self, device):
            self.helper.sampler.to(device)

    alone, owner = Sampler(), Owner(helper=type("Helper", (), {})())
    owner.helper.sampler = Sampler()
    moved = move([alone, owner], CUDA)
    assert (moved[0].device, moved[1].helper.sampler.device) == (CUDA, CUDA)
    assert (alone.device, owner.helper.sampler.device) == (CPU, CPU)


@pytest.mark.parametrize("to", [lambda self, unit, *contexts: 1 / 0, lambda self, *people: 1 / 0])
def test_a_to_that_takes_no_device_is_not_called(to):
    quantity = type("Quantity", (), {"to": to})()
    quantity.magnitude = rows()
    assert move(quantity, CUDA).magnitude.is_cuda


@pytest.mark.parametrize(
    ("error", "raised"), [(ValueError, TypeError), (torch.OutOfMemoryError, torch.OutOfMemoryError)]
)
def test_a_to_that_raises_is_refused_by_name(error, raised):
    class Quantized(InPlace):
        def to(self, device):
            raise error("Quantized stays")

    with pytest.raises(raised, match="Quantized") as caught:
        move(Quantized(), CUDA)
    assert isinstance(caught.value.__cause__ or caught.value, error)


def test_sentinels_enums_and_locks_keep_their_identity():
    class Missing:
        instance = None

        def __new__(cls):
            cls.instance = cls.instance or super().__new__(cls)
            return cls.instance

        def __eq__(self, other):
            return self is other

    kept = {
        "sentinel": object(),
        "missing": Missing(),
        "mode": enum.Enum("Mode", "FAST").FAST,
        "event": threading.Event(),
        "lock": threading.Lock(),
        "size": torch.Size([1]),
    }
    moved = move(InPlace(**kept), CUDA)
    assert [name for name in kept if getattr(moved, name) is not kept[name]] == []


def test_a_singleton_that_holds_a_tensor_is_refused_by_name():
    class Once(type):
        instances = {}  # noqa: RUF012

        def __call__(cls):
            return cls.instances.setdefault(cls, super().__call__())

    registry = Once("Registry", (), {})()
    registry.table = rows()
    with pytest.raises(TypeError, match=r"Registry .* singleton"):
        move([registry], CUDA)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_module_that_keeps_its_tensors_in_cpp_is_refused_unchanged():
    scripted = torch.jit.script(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"Script(Module|Method)"):
        move(scripted, CUDA)
    assert scripted.weight.is_cpu


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_parameters_keep_their_class_attributes_gradients_and_ties(mode):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].weight = model[1].weight = weight = TaggedParameter(torch.ones(2, 2))
    weight.no_decay, weight.grad = True, torch.full((2, 2), 3.0)
    with mode():
        up = move(model, CUDA)
        down = move(up, CPU)
    for copy, device in (model, CPU), (up, CUDA), (down, CPU):
        moved = copy[0].weight
        assert moved is copy[1].weight
        assert (type(moved), moved.no_decay, moved.requires_grad) == (TaggedParameter, True, True)
        assert moved.device == moved.grad.device == device
        assert moved.grad.tolist() == [[3, 3], [3, 3]]


def test_a_sparse_gradient_comes_down_with_its_parameter():
    model = nn.Embedding(4, 2, sparse=True)
    model(torch.tensor([1])).sum().backward()
    down = move(move(model, CUDA), CPU)
    assert torch.equal(down.weight.grad.to_dense(), model.weight.grad.to_dense())


@pytest.mark.torch_2_10
def test_a_gradient_may_have_another_dtype_than_its_parameter():
    model = nn.Linear(2, 2, dtype=torch.bfloat16)
    model.bias.grad_dtype = torch.float32
    model.bias.grad = torch.ones(2)
    assert move(move(model, CUDA), CPU).bias.grad.dtype == torch.float32


def test_an_optimizer_stays_tied_to_its_model():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    model(rows()).sum().backward()
    optimizer.step()
    pair = [optimizer, model]
    for device in CUDA, CPU:
        pair = new_optimizer, new_model = move(pair, device)
        assert new_optimizer.param_groups[0]["params"][0] is new_model.weight
        assert new_optimizer.state[new_model.weight]["momentum_buffer"].device == device
        assert new_model.weight.device == device
    assert set(places([model, optimizer])) == {"cpu"}


@pytest.mark.parametrize("wrap", [OutOfPlace, lambda t: t.as_subclass(Tagged)])
def test_gradients_flow_back_through_a_mover_and_a_subclass(wrap):
    leaf = rows().requires_grad_()
    down = move(move(wrap(leaf), CUDA), CPU)
    (down if isinstance(down, Tagged) else down.data).backward(rows())
    assert leaf.grad.tolist() == rows().tolist()


def test_backward_does_not_run_on_the_stream_that_moved_a_subclass():
    leaf = rows().requires_grad_()
    plan = plan_move(Nest(leaf.as_subclass(Tagged)), CUDA)
    plan.assemble({})
    with torch.cuda.stream(torch.cuda.Stream()):
        moved = plan.finish()
    streams = []
    moved.grad_fn.register_hook(lambda *_: streams.append(torch.cuda.current_stream()))
    moved.backward(rows().to(CUDA))
    assert streams == [torch.cuda.current_stream()]


def test_a_download_has_the_structure_and_the_values_of_its_call():
    tagged = rows().to(CUDA).as_subclass(Tagged)
    tagged.label, tagged.mask = "boxes", rows().to(CUDA)
    wrapper = TwoTensor(rows().to(CUDA), rows().to(CUDA))
    mover = move(InPlace(tagged=tagged, wrapper=wrapper), CUDA)

    def overwrite():
        for tensor in mover.data, tagged, tagged.mask, wrapper.a:
            tensor.fill_(0)
        mover.records["later"] = True

    down = move(mover, CPU, meanwhile=overwrite)
    for tensor in down.data, down.tagged, down.tagged.mask, down.wrapper.a:
        assert (tensor.device, tensor.tolist()) == (CPU, rows().tolist())
    assert (type(down.tagged), down.tagged.label) == (Tagged, "boxes")
    assert type(down.wrapper) is TwoTensor
    assert "later" not in down.records


def test_a_subclass_with_its_own_to_corrects_its_records():
    class Packed(nn.Parameter):
        def to(self, device):
            moved = Packed(self.data.to(device), requires_grad=False)
            moved.place = device
            return moved

    up = move(Packed(rows(), requires_grad=False), CUDA)
    down = move(up, CPU)
    assert (type(down), up.place, down.place) == (Packed, CUDA, CPU)


def test_a_wrapper_keeps_its_class_even_if_detach_would_lose_it():
    class Index(TwoTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            result = func(args[0].a, *args[1:], **(kwargs or {}))
            return result if func is torch.ops.aten.detach.default else cls(result, result)

    up = move([Index(rows(), rows()), OutOfPlace(Index(rows(), rows()))], CUDA)
    for (alone, held), device in (up, CUDA), (move(up, CPU), CPU):
        assert (type(alone), type(held.data)) == (Index, Index)
        assert alone.a.device == held.data.a.device == device


def test_plain_tensors_need_no_steps_and_those_in_place_keep_their_identity():
    there, here = rows().to(CUDA), rows()
    nest = types.SimpleNamespace(tensors=[there, there, here])
    plan = plan_move(Nest(nest), CPU)
    assert (list(map(id, plan.sources)), plan.others) == ([id(there)], ())
    assert not plan.has_own_steps
    assert move(nest, CPU).tensors[2] is here


def recursive_closure(target):
    def get(depth=1):
        return get(depth - 1) if depth else target

    return get


def through(container, key):
    return lambda: container[key]


REFERENCES = {
    "closure": lambda net: lambda: net,
    "recursive closure": recursive_closure,
    "default": lambda net: lambda net=net: net,
    "keyword default": lambda net: lambda *, net=net: net,
    "list in a closure": lambda net: through([net], 0),
    "method in a closure": lambda net: (lambda method: lambda: method())(net.eval),
    "partial of a closure": lambda net: functools.partial(lambda: net),
    "ref": weakref.ref,
    "weak set": lambda net: functools.partial(min, weakref.WeakSet([net])),
}
RARE_REFERENCES = {
    "builtin_function": lambda net: functools.partial({"net": net}.get, "net"),
    "lru_cache": lambda net: functools.lru_cache(lambda: net),
    "ProxyType": lambda net: (lambda proxy: lambda: proxy.eval())(weakref.proxy(net)),
    "WeakMethod": lambda net: (lambda weak: lambda: weak()())(weakref.WeakMethod(net.eval)),
    "KeyedRef": lambda net: weakref.WeakValueDictionary(a=net),
    "Handle": type("Handle", (weakref.ref,), {}),
}


@pytest.mark.parametrize("refer", REFERENCES.values(), ids=REFERENCES)
def test_a_reference_points_at_the_copy(refer):
    model = nn.Module()
    model.net = nn.Linear(2, 2)
    model.get = refer(model.net)
    up = move(model, CUDA)
    down = move(up, CPU)
    for copy in model, up, down:
        assert copy.get() is copy.net
    assert places([model.net, up.net]) == ["cpu", "cpu", "cuda", "cuda"]


def test_references_to_other_things_are_shared_and_own_nothing():
    seen, elsewhere = [], rows()
    dead = weakref.proxy(nn.ReLU())
    mover = InPlace(hook=lambda: seen.append(elsewhere), weak=weakref.ref(elsewhere), dead=[dead])
    moved = move(mover, CUDA)
    assert (moved.hook, moved.weak) == (mover.hook, mover.weak)
    assert moved.dead[0] is dead


@pytest.mark.parametrize("name", RARE_REFERENCES)
def test_a_rare_reference_to_something_moved_is_refused_by_name(name):
    model = nn.Module()
    model.net = nn.Linear(2, 2)
    model.get = RARE_REFERENCES[name](model.net)
    with pytest.raises(TypeError, match=f"{name}.*run_in_worker"):
        move(model, CUDA)


@pytest.mark.parametrize("base", [InPlace, object])
def test_cached_properties_are_not_stale(base):
    class Cached(base):
        place = functools.cached_property(lambda self: self.data.device)
        first = functools.cached_property(lambda self: self.data[0])

    original = Cached()
    original.data = rows()
    assert original.place == original.first.device == CPU
    moved = move(original, CUDA)
    assert moved.place == moved.first.device == CUDA


HOOKS = ["register_hook", "register_post_accumulate_grad_hook"]


@pytest.mark.parametrize("register", HOOKS)
@pytest.mark.parametrize(("start", "end"), [(CPU, CUDA), (CUDA, CPU)], ids=["up", "down"])
def test_a_module_is_refused_while_its_parameters_have_hooks(register, start, end):
    model = nn.Linear(2, 2).to(start)
    handle = getattr(model.bias, register)(print)
    with pytest.raises(TypeError, match=r"hooks.*run_in_worker\(module.to, device\)"):
        move({"model": model}, end)
    assert move(model, start) is model
    assert move(model, CPU, snapshot=True).bias.is_cpu
    handle.remove()
    assert move(model, end).bias.device == end


def test_an_optimizer_is_refused_while_its_parameters_have_hooks():
    parameter = nn.Parameter(rows())
    optimizer = torch.optim.SGD([parameter])
    assert type(move(optimizer, CUDA).param_groups[0]["params"][0]) is nn.Parameter
    parameter.register_hook(print)
    with pytest.raises(TypeError, match="hooks"):
        move(optimizer, CUDA)


HOLDERS = {
    "alone": lambda p: p,
    "dict": lambda p: {"p": p},
    "object": lambda p: types.SimpleNamespace(p=p),
    "mover": OutOfPlace,
    "beside a module": lambda p: [p, nn.Linear(1, 1)],
}


@pytest.mark.parametrize("hold_in", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize(("start", "end"), [(CPU, CUDA), (CUDA, CPU)], ids=["up", "down"])
def test_a_parameter_outside_a_module_gets_its_gradient_through_its_hooks(hold_in, start, end):
    parameter = nn.Parameter(rows().to(start))
    parameter.register_hook(torch.zeros_like)
    moved = Nest(move(hold_in(parameter), end)).tensors[0]
    moved.backward(rows().to(end))
    assert (moved.device, parameter.grad.tolist()) == (end, [[0, 0]] * 4)
    assert type(move(parameter, CPU, snapshot=True)) is nn.Parameter
