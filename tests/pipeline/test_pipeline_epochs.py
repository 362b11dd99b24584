"""`len`, the whole `shuffle()`, `epoch`, and batches by cost."""

import collections
import itertools
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from aiotensor import pipeline
from tests.helpers import PATIENCE


@pytest.mark.parametrize("length", [0, 1, 2, 7, 12])
def test_the_length_is_the_number_of_items(length):
    source = pipeline(range(length))
    chains = [source.shuffle().map(str).prefetch(4), source.shuffle(3).to("cpu").run(str)]
    for drop_last in (False, True):
        chains.append(source.batch(3, drop_last=drop_last))
    for uneven, rank in itertools.product(["drop", "pad", "keep"], range(3)):
        chains.append(source.shard(rank, 3, uneven=uneven).batch(1))
    for p in chains:
        assert len(p) == len(p.epoch(2)) == sum(1 for _ in p)


@pytest.mark.parametrize(
    ("p", "cause"),
    [
        (pipeline([1]).filter(bool), r"stage 1, filter\(bool\)"),
        (pipeline([1]).map(str, on_error=print).batch(2), r"stage 1, map\(str\)"),
        (pipeline([1]).batch(2, cost=len, max_cost=3), "stage 1, batch"),
        (pipeline([1]).batch(2, timeout=1), "stage 1, batch"),
        (pipeline([1]).batch(2).unbatch(), "stage 2, unbatch"),
        (pipeline([1]).lockstep(), "stage 1, lockstep"),
        (pipeline(iter([1])), "its source, a list_iterator"),
        (pipeline(list), "its source, a function"),
    ],
)
def test_an_uncertain_length_names_the_stage(p, cause):
    with pytest.raises(TypeError, match=cause):
        len(p)
    assert p


def test_a_whole_shuffle_has_one_order_for_every_kind_of_source():
    order = list(pipeline(range(3000)).shuffle(seed=5))
    assert sorted(order) == [*range(3000)] != order
    for source in (iter(range(3000)), np.arange(3000), lambda: range(3000)):
        assert list(pipeline(source).shuffle(seed=5)) == order
    assert list(pipeline(dict.fromkeys("ab", 0)).shuffle().map(len)) == [1, 1]
    assert list(pipeline([]).shuffle()) == []


def test_a_whole_shuffle_reads_a_dataset_only_as_far_as_it_is_needed():
    class Huge:
        def __len__(self):
            return 10**15

        def __getitem__(self, index):
            return index

    first = list(itertools.islice(pipeline(Huge()).shuffle(seed=0), 1000))
    assert len(set(first)) == 1000
    assert 0.4 < np.mean(first) / 10**15 < 0.6


def test_every_order_of_a_short_list_is_as_likely():
    from aiotensor._pipeline.seeds import shuffled_indices

    counts = collections.Counter(tuple(shuffled_indices(seed, 4)) for seed in range(24_000))
    assert len(counts) == 24
    assert 880 < min(counts.values()) <= max(counts.values()) < 1120


@pytest.mark.parametrize("buffer", [None, 10])
def test_each_epoch_has_its_own_order(buffer):
    def orders(seed):
        p = pipeline(range(50)).shuffle(buffer, seed=seed)
        assert list(p) == list(p.epoch(0))
        return [tuple(p.epoch(n)) for n in range(3)]

    assert orders(0) == orders(0)
    assert len({*orders(0), *orders(1)}) == 6


def test_the_epoch_holds_for_stages_that_are_added_after_it():
    p = pipeline(range(50))
    assert list(p.epoch(2).shuffle(seed=0).prefetch(3)) == list(p.shuffle(seed=0).epoch(2))


def test_worker_processes_draw_anew_in_each_epoch():
    p = pipeline(range(3)).map(lambda _: torch.rand(()).item(), processes=True, seed=0)
    assert list(p.epoch(1)) == list(p.epoch(1).progress()) != list(p)


def test_the_epoch_reaches_the_sources_samplers_and_dataset():
    class Data(list):
        def set_epoch(self, epoch):
            self.epoch = epoch

    data = Data(range(8))
    sampler = DistributedSampler(data, 1, 0)
    loader = DataLoader(data, batch_sampler=BatchSampler(sampler, 2, False))
    for epoch, source in ((3, loader), (0, lambda: loader)):
        list(pipeline(source).epoch(epoch))
        assert sampler.epoch == data.epoch == epoch
    sampler.set_epoch(9)
    list(pipeline(loader))
    assert sampler.epoch == 9


def by_cost(costs, size=4, **options):
    return pipeline(costs).batch(size, cost=abs, max_cost=10, **options)


def test_a_batch_ends_before_its_padded_cost_passes_the_limit():
    costs = [1, 2, 3, 3, 5, 10, 0, 0, 0, 0, 0, 2]
    expected = [[1, 2, 3], [3, 5], [10], [0, 0, 0, 0], [0, 2]]
    assert list(by_cost(costs)) == expected
    assert list(by_cost(costs, drop_last=True, collate=tuple)) == [*map(tuple, expected[:-1])]
    assert list(by_cost([1, 6], drop_last=True)) == [[1], [6]]


@pytest.mark.parametrize(
    ("costs", "before"), [([11, 1], []), ([5, 5, 11, 1], [[5, 5]]), ([9, 11], [[9]])]
)
def test_an_item_that_costs_too_much_is_an_error(costs, before):
    batches = []
    with pytest.raises(ValueError, match="this item costs 11, and max_cost is 10"):
        batches.extend(by_cost(costs))
    assert batches == before


def test_a_batch_by_cost_goes_on_when_its_time_is_up():
    seen = threading.Event()

    def source():
        yield 1
        assert seen.wait(PATIENCE)
        yield 2

    with by_cost(source, timeout=0.01) as batches:
        assert next(batches) == [1]
        seen.set()
        assert list(batches) == [[2]]
