import contextlib
import itertools
import sys

import anyio
import pytest
import torch
import torch._dynamo  # the first checkpoint would import it, and leave its own frames in a cycle
from torch.utils.checkpoint import checkpoint

from aiotensor import isolated, offload, run_in_worker
from aiotensor._base._torch import WeakStorage
from aiotensor.backends._stream_use import as_cuda_stream
from tests.cudasim import stat
from tests.helpers import eventually, full, no_gc, other_work, side_stream, spare_stream
from tests.layers import SIZE, Layer, chain


def backward(y, **options):
    y.backward(full(1, SIZE), **options)


def ends(reads):
    return [read.cpu().unique().tolist() for read in reads]


def allocated():
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated()


@pytest.mark.simulated
@pytest.mark.parametrize("held", ["compute", "offload", "reload"])
def test_values_are_right_however_far_the_host_runs_ahead(held, hold):
    side = side_stream(held) if held != "compute" else None
    gate, reads, syncs = hold(side), [], stat("synchronizes")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["active_bytes.all.current"]
    with offload() as saved:
        y = chain(24, lambda x: reads.append(x[-4:].clone()))
    backward(y)
    peak = torch.cuda.memory_stats()["active_bytes.all.peak"] - before
    assert (peak < 12 << 20, stat("synchronizes")) == (True, syncs)
    gate.open()
    assert ends(reads) == [[value] for value in reversed(range(24))]
    stats = saved.stats()
    assert (stats.downloads, stats.downloaded_bytes, stats.kept) == (23, 23 << 20, 1)
    assert 21 <= stats.uploads <= 23 and stats.late_uploads <= 1


def gone(*tensors):
    """For `eventually`: whether their blocks have been freed."""
    storages = [WeakStorage(tensor.untyped_storage()) for tensor in tensors]
    return lambda: all(storage() is None for storage in storages)


def test_a_block_is_given_back_when_its_download_ends(hold):
    gate = hold()
    with offload():
        x = Layer.apply(full(0, SIZE).requires_grad_(), 1, print)
        y, freed = Layer.apply(x, 2, print), gone(x)
    del x
    assert not freed()
    gate.open()
    eventually(freed)
    assert y.grad_fn.saved_tensors[0].cpu()[0] == 1


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_backward_uploads_ahead_in_the_order_of_need(prefetch, route):
    def seen(*tensors):
        counts.append(saved.stats().uploads)

    counts, before = [], allocated()
    with offload(prefetch=prefetch) as saved:
        x = full(0, SIZE).requires_grad_()
        for _ in range(4):
            x = Layer.apply(x, 1, seen, full(1, SIZE), full(2, SIZE))
    eventually(lambda: allocated() == before + (2 << 20))
    backward(x)
    assert counts == [min(needed + prefetch, 11) for needed in (3, 6, 9, 11)]
    assert saved.stats().late_uploads == (1 if prefetch else 11)


def test_views_survive_and_share_one_copy(route):
    def views(base):
        square = base.view(512, -1)
        return [
            base,
            base,
            square.t(),
            square[3:, 5::2],
            base.view(torch.int32),
            base[7:].expand(2, -1),
        ]

    def seen(_, *tensors):
        got.extend((t.stride(), t.dtype, t.cpu()) for t in tensors)

    got, host, large = [], torch.rand(2 * SIZE), torch.rand(8 * SIZE)
    with offload(min_bytes=1024) as saved:
        extras = [*views(host.cuda()), large.cuda()[SIZE + 1 : 2 * SIZE]]
        y = Layer.apply(full(0, SIZE).requires_grad_(), 1, seen, *extras)
    freed = gone(*extras)
    del extras
    eventually(freed)
    backward(y)
    for (stride, dtype, value), expected in zip(
        got, [*views(host), large[SIZE + 1 : 2 * SIZE]], strict=True
    ):
        assert (stride, dtype) == (expected.stride(), expected.dtype)
        assert torch.equal(value, expected)
    stats = saved.stats()
    assert (stats.downloads, stats.uploads, stats.downloaded_bytes) == (
        3,
        3,
        5 << 20,
    )  # the int32 view may have a version of its own


def test_what_stays(route):
    weight = torch.nn.Parameter(full(1, SIZE), requires_grad=False)
    staying = [weight, weight.view(4, -1).t(), full(1, SIZE - 1), full(1, 1).expand(SIZE)]
    with offload() as saved:
        y = Layer.apply(full(0, SIZE).requires_grad_(), 1, print, *staying, torch.ones(SIZE))
    assert (saved.stats().kept, saved.stats().downloads) == (6, 0)
    assert y.grad_fn.saved_tensors[2].data_ptr() == weight.data_ptr()


@pytest.mark.parametrize("min_bytes", [0, 1 << 30], ids=["moved", "kept"])
def test_a_change_in_place_raises_and_a_later_save_has_the_new_value(min_bytes, route):
    reads, extra, x = [], full(1, SIZE), full(0, SIZE).requires_grad_()
    with offload(min_bytes=min_bytes):
        early = Layer.apply(x, 1, print, extra)
        extra[:].fill_(2)
        late = Layer.apply(x, 1, lambda _, t: reads.append(t.clone()), extra)
    freed = gone(extra)
    del extra
    eventually(lambda: min_bytes or freed())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward(early)
    backward(late)
    assert ends(reads) == [[2]]


def retained(seen):
    y = chain(6, seen)
    torch.autograd.grad(y, y.grad_fn.saved_tensors, full(1, SIZE), retain_graph=True)
    backward(y)


def checkpointed(seen, reentrant):
    x = chain(2, seen)
    for _ in range(3):
        x = checkpoint(
            lambda t: chain(2, seen, t), x, use_reentrant=reentrant, preserve_rng_state=False
        )
    backward(x)


def failing(seen):
    with contextlib.suppress(KeyError):
        chain(6, seen), {}[0]


def failing_in_backward(seen):
    with contextlib.suppress(ZeroDivisionError):
        backward(Layer.apply(chain(6, seen), 0, lambda _: 1 / 0))


USES = {
    "retain_graph": (retained, [5, 5, 4, 3, 2, 1, 0]),
    "checkpoint": (lambda seen: checkpointed(seen, False), [1, 2] * 3 + [1, 0]),
    "reentrant checkpoint": (lambda seen: checkpointed(seen, True), [1, 2] * 3 + [1, 0]),
    "dropped": (lambda seen: chain(6, seen), []),
    "error": (failing, []),
    "error in backward": (failing_in_backward, []),
}


@pytest.mark.parametrize("use", USES)
def test_nothing_leaks(use, route):
    (run, expected), values = USES[use], []
    with no_gc():
        before = allocated()
        with offload() as saved:
            run(lambda x: values.append(int(x[-1].item())))
        eventually(lambda: allocated() == before)
        assert not any(saved._by_storage.values())
    assert (values, saved.stats().downloads > 0) == (expected, True)


def test_backward_on_other_streams(hold):
    side, reads = torch.cuda.Stream(), []
    gate = hold(side)
    with offload():
        x = chain(3, lambda t: reads.append(t[:4].clone()))
        side.wait_stream(torch.cuda.current_stream())
        x.record_stream(side)
        with torch.cuda.stream(side):
            x = chain(4, lambda t: reads.append(t[:4].clone()), x)
    backward(x)
    gate.open()
    torch.cuda.synchronize()
    assert ends(reads) == [[3], [2], [1], [3], [2], [1], [0]]


def test_a_graph_capture_moves_nothing(route):
    x = full(0, SIZE).requires_grad_()
    with offload() as saved, torch.cuda.graph(torch.cuda.CUDAGraph()):
        chain(3, print, x)
    assert (saved.stats().kept, saved.stats().downloads) == (3, 0)


@pytest.mark.anyio
async def test_it_reaches_a_worker_and_no_other_task(route, spawn):
    @isolated
    async def train():
        with offload() as saved:
            _kept = await run_in_worker(chain, 3, print)
            entered.set()
            await finished.wait()
        await run_in_worker(chain, 3, print)
        return saved.stats().downloads

    entered, finished = anyio.Event(), anyio.Event()
    training = spawn(train())
    await entered.wait()
    chain(3, print)
    finished.set()
    assert await training == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("twice", [False, True], ids=["backward", "double backward"])
def test_a_transformers_gradients_are_bit_for_bit_the_same(device, twice):
    def gradients(context):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 3).to(device)
        with context, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = model(torch.randn(4, 16, 32, device=device)).sin().sum()
            if twice:
                first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
                loss = sum(grad.square().sum() for grad in first)
        return torch.autograd.grad(loss, list(model.parameters()))

    saved = offload(min_bytes=0)
    assert all(map(torch.equal, gradients(saved), gradients(contextlib.nullcontext())))
    assert (saved.stats().kept > 0, saved.stats().downloads > 0) == (True, device == "cuda")


def test_on_the_cpu_a_change_in_place_raises():
    with offload():
        y = torch.ones(2, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()


@pytest.mark.parametrize("options", [{"min_bytes": -1}, {"prefetch": -1}, {"prefetch": 1.5}])
def test_a_wrong_argument_fails_at_once(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        offload(**options)


def test_saving_a_slice_does_not_look_at_the_earlier_ones(route):
    def calls_to_save(row):
        calls = []
        sys.setprofile(lambda *event: calls.append(None))
        outputs.append(Layer.apply(x, 1, print, row))
        sys.setprofile(None)
        return len(calls)

    x, outputs = full(0).requires_grad_(), []
    with offload(min_bytes=1024):
        counts = list(map(calls_to_save, full(0, 200 * 256).view(200, 256)))
    assert min(counts[-20:]) < 1.2 * min(counts[10:30])


def test_a_tensor_that_its_op_fills_after_saving_it(route):
    reads, x, noise = [], full(0, SIZE).requires_grad_(), full(0, SIZE)
    with offload():
        y = Layer.apply(x, 1, lambda _, t: reads.append(t.clone()), noise)
        torch.cuda.synchronize()
        noise.data.fill_(3)  # as rrelu does
    freed = gone(noise)
    del noise
    eventually(freed)
    backward(y)
    assert ends(reads) == [[3]]


def test_parts_with_their_own_versions_share_no_copy(route):
    reads, y = [], full(0, SIZE).requires_grad_()
    halves = full(0, 3 * SIZE).unsafe_split(2 * SIZE)
    with offload():
        for value, half in enumerate(halves, 1):
            y = Layer.apply(y, 0, lambda _, t: reads.append(t.clone()), half.fill_(value))
            chain(2, print)
    freed = gone(half)
    del halves, half
    eventually(freed)
    backward(y)
    assert ends(reads) == [[2], [1]]


def test_a_change_to_an_unpacked_tensor_is_noticed(route):
    with offload():
        y = Layer.apply(chain(1, id), 1, lambda t: t.fill_(9))
    torch.autograd.grad(y, y.grad_fn.saved_tensors, full(1, SIZE), retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward(y)


def test_a_block_from_the_default_stream_is_not_reused_early(hold):
    gate, reads, side = (
        hold(side_stream("offload")),
        [],
        torch.cuda.Stream(),
    )
    extra = full(7, SIZE)
    side.wait_stream(torch.cuda.current_stream())
    with offload(), torch.cuda.stream(side):
        y = Layer.apply(
            full(0, SIZE).requires_grad_(), 1, lambda _, t: reads.append(t.clone()), extra
        )
        y = chain(3, id, y)
    del extra
    reused = [full(99, SIZE) for _ in range(40)]
    other_work().wait()
    gate.open()
    backward(y)
    torch.cuda.synchronize()
    assert (ends(reads), len(reused)) == ([[7]], 40)


def test_a_parameters_data_may_be_swapped_before_backward():
    weight, x = torch.nn.Parameter(torch.ones(1)), torch.ones(1, requires_grad=True)
    with offload():
        y = x * weight
    weight.data = torch.full((1,), 3.0)
    assert torch.autograd.grad(y, x) == (3,)


def test_a_download_waits_for_the_end_of_a_capture(route):
    with offload() as saved, torch.cuda.stream(stream := torch.cuda.Stream()):
        y = chain(2, id)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            chain(1, id, y)
        assert saved.stats().downloads == 0
    assert saved.stats().downloads == 1


def test_an_upload_waits_for_its_download(hold):
    gate = hold(side_stream("offload"))
    with offload():
        y = chain(6, id, full(40, SIZE).requires_grad_().clone())
    first = y.grad_fn
    for _ in range(5):
        first = first.next_functions[0][0]
    with torch.cuda.stream(torch.cuda.Stream()):  # which, unlike the default one, is not held
        read = first.saved_tensors[0][:4].clone()
    other_work().wait()
    gate.open()
    torch.cuda.synchronize()
    assert ends([read]) == [[40]]


def test_a_tensor_that_was_brought_back_for_one_stream_is_safe_to_drop_on_another(hold):
    with offload():
        y = Layer.apply(x := full(41, SIZE).requires_grad_().clone(), 1, id)
    freed, side = gone(x), torch.cuda.Stream()
    del x
    eventually(freed)
    first, gate = y.grad_fn.saved_tensors[0], hold(side)
    freed = gone(first)
    with torch.cuda.stream(side):
        read = y.grad_fn.saved_tensors[0][:4].clone()
    del first
    eventually(freed)
    reused = [full(99, SIZE) for _ in range(40)]
    torch.cuda.current_stream().synchronize()
    gate.open()
    side.synchronize()
    assert (ends([read]), len(reused)) == ([[41]], 40)


def prefetching(hold):
    """Three layers' nodes, in backward's order. The second's input is on its way, behind a gate."""
    stays = [full(0, SIZE).requires_grad_().clone()]
    with offload(prefetch=1):
        moves = Layer.apply(stays[0], 42, id)
        stays.append(Layer.apply(moves, 0, id))
        # Kept, because in torch 2.11 a node's saved tensors are freed with its output.
        stays.append(Layer.apply(stays[1], 0, id))
        nodes = [stays[2].grad_fn, stays[1].grad_fn, moves.grad_fn]
    freed = gone(moves)
    del moves
    eventually(freed)
    gate = hold(side_stream("reload"))
    assert nodes[0].saved_tensors[0].data_ptr() == stays[1].data_ptr()
    return nodes, gate, stays


def test_an_upload_that_is_not_needed_after_all_overwrites_nothing(hold):
    nodes, gate, stays = prefetching(hold)
    assert nodes[2].saved_tensors[0].data_ptr() == stays[0].data_ptr()
    reused = [full(99, SIZE) for _ in range(40)]
    other_work().wait()
    gate.open()
    torch.cuda.synchronize()
    assert ends(reused) == [[99]] * 40


def test_another_stream_waits_for_an_upload_too(hold):
    nodes, gate, _stays = prefetching(hold)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        read = nodes[1].saved_tensors[0][:4].clone()
    other_work().wait()
    assert not side.query()
    gate.open()
    side.synchronize()
    assert ends([read]) == [[42]]


@pytest.mark.parametrize("kind", ["buffer", "detached parameter", "slices"])
@pytest.mark.parametrize("runs_backward", [True, False])
def test_what_has_outlived_a_step_stays(kind, runs_backward, route):
    def step():
        with offload() as saved:
            y = Layer.apply(chain(1, id), 1, lambda _, *ts: reads.extend(ts), *weights())
        if runs_backward:
            backward(y)
        return saved.stats().downloads

    reads, table, parameter = [], full(7, 2 * SIZE), torch.nn.Parameter(full(7, SIZE))
    weights = {
        "buffer": lambda: [table],
        "detached parameter": lambda: [parameter.detach()],
        "slices": lambda: table.chunk(2),
    }[kind]
    count = len(weights())
    with no_gc():
        assert [step(), step(), step()] == [1 + count, 1, 1]
    assert ends(reads) == [[7]] * 3 * count * runs_backward


@pytest.fixture(params=["pool", "external"])
def loader(request, route):
    """A stream on which inputs are made. No snapshot of the allocator names an external one."""
    return torch.cuda.Stream() if request.param == "pool" else as_cuda_stream(spare_stream())


def load(stream, value):
    """As a prefetcher does, with no `record_stream`."""
    with torch.cuda.stream(stream):
        batch = full(value, SIZE)
    torch.cuda.current_stream().wait_stream(stream)
    return batch


def reuse_freed_memory(stream):
    with torch.cuda.stream(stream):
        _reused = [full(99, SIZE) for _ in range(40)]
    stream.synchronize()


@pytest.mark.parametrize("allocator", ["native", "pluggable"])
def test_an_input_from_a_side_stream_lasts_until_its_download(allocator, loader, hold, monkeypatch):
    if allocator == "pluggable":
        monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: allocator)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    gate, reads, y = hold(), [], full(0, SIZE).requires_grad_()
    with offload():
        for value in range(5):
            y = Layer.apply(y, 0, lambda _, t: reads.append(t.clone()), load(loader, value))
    reuse_freed_memory(loader)
    gate.open()
    backward(y)
    assert ends(reads) == [[4], [3], [2], [1], [0]]


def test_an_input_from_a_side_stream_lasts_for_reads_after_its_download(loader, hold):
    with offload():
        _y = Layer.apply(full(0, SIZE).requires_grad_(), 0, id, batch := load(loader, 5))
    gate, freed = hold(), gone(batch)
    read = batch.clone()
    del batch
    eventually(freed)
    reuse_freed_memory(loader)
    gate.open()
    assert ends([read]) == [[5]]


def test_another_librarys_memory_stays(route):
    with offload() as saved:
        _y = Layer.apply(full(0, SIZE).requires_grad_(), 0, id, torch.from_dlpack(full(1, SIZE)))
    assert (saved.stats().kept, saved.stats().downloads) == (2, 0)


def fail_on_calls(monkeypatch, name, numbers, error):
    """Makes some calls of one of torch's functions fail, counting from 0."""

    def fail_or_call(*args, **kwargs):
        if next(count) in numbers:
            raise error
        return function(*args, **kwargs)

    function, count = getattr(torch, name), itertools.count()
    monkeypatch.setattr(torch, name, fail_or_call)


def test_a_tensor_for_which_nothing_can_be_pinned_stays(route, monkeypatch):
    reads, error = [], torch.AcceleratorError("CUDA error: out of memory")
    fail_on_calls(monkeypatch, "empty_like", {1, 4}, error)  # in a hook, and as the block ends
    with pytest.warns(RuntimeWarning, match="could not pin"), offload() as saved:
        y = chain(6, lambda x: reads.append(x.clone()))
    backward(y)
    assert ends(reads) == [[5], [4], [3], [2], [1], [0]]
    assert (saved.stats().kept, saved.stats().downloads) == (3, 3)


def test_a_prefetch_that_finds_no_room_is_put_off(route, monkeypatch):
    reads, outputs = [], [full(0, SIZE).requires_grad_()]
    with offload(prefetch=1) as saved:
        for value in (1, 2, 3):
            outputs.append(Layer.apply(outputs[-1], value, lambda x: reads.append(x.clone())))
    y, freed = outputs.pop(), gone(*outputs[1:])
    outputs.clear()
    eventually(freed)
    fail_on_calls(monkeypatch, "empty", {1}, torch.OutOfMemoryError())
    backward(y)
    assert (ends(reads), saved.stats().late_uploads) == ([[2], [1], [0]], 2)


def test_an_activation_moves_although_an_op_that_saved_it_was_dropped(route):
    with no_gc(), offload() as saved:
        x = full(0, SIZE).requires_grad_().clone()
        for value in range(4):
            Layer.apply(x, 0, id)  # as `x.norm().item()` does
            x = Layer.apply(x, value, id)
    assert (saved.stats().downloads, saved.stats().kept) == (4, 0)
