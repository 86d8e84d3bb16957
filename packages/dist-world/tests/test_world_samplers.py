"""Sampler and BatchSampler: any number of ranks gives what one process gives."""

import copy
import doctest
import functools
import itertools
import pickle
import sys

import pytest

import dist_world
from dist_world import BatchSampler, Sampler, WorldInfo

both = pytest.mark.parametrize(
    "make", [Sampler, functools.partial(BatchSampler, global_batch_size=4)], ids=["plain", "batch"]
)


def joined(lists):
    return list(itertools.chain.from_iterable(lists))


def on_each_rank(size, kind, *args, skip=0, **options):
    shares = []
    for rank in range(size):
        sampler = kind(*args, shuffle=True, seed=5, world=WorldInfo(rank, size), **options)
        sampler.set_epoch(2, skip=skip)
        shares.append(list(sampler))
        assert len(sampler) == len(shares[-1])
    return shares


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("length", [0, 1, 2, 5, 11, 1031])
def test_ranks_take_turns_along_the_rest_of_one_order(size, length):
    (order,) = on_each_rank(1, Sampler, length)
    for skip in {0, length // 3, max(length - 1, 0), length}:
        rest = order[skip:]
        shares = [rest[rank::size] for rank in range(size)]
        assert on_each_rank(size, Sampler, length, skip=skip) == shares
        even = [share[: len(rest) // size] for share in shares]
        assert on_each_rank(size, Sampler, length, skip=skip, drop_last=True) == even


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("size", "batch"), [(1, 1), (1, 4), (2, 4), (3, 3), (3, 4), (5, 7)])
def test_slices_make_up_the_batches_of_one_process(size, batch, drop_last):
    for length, skip in itertools.combinations_with_replacement(range(16, -1, -1), 2):
        rest = on_each_rank(1, Sampler, length, skip=skip)[0]
        batches = [rest[at : at + batch] for at in range(0, len(rest), batch)]
        run = functools.partial(
            on_each_rank, size, BatchSampler, length, batch, skip=skip, drop_last=drop_last
        )
        if drop_last:
            batches = [each for each in batches if len(each) == batch]
        elif 0 < len(rest) < size or 0 < length < size:
            with pytest.raises(ValueError, match=f"makes no batch for {size} ranks"):
                run()
            continue
        elif batches and len(batches[-1]) < size:
            batches[-2:] = [joined(batches[-2:])]
        steps = list(zip(*run(), strict=True))
        assert [joined(step) for step in steps] == batches
        for sizes in ([len(part) for part in step] for step in steps):
            assert sizes == sorted(sizes, reverse=True)
            assert sizes[-1] >= max(sizes[0] - 1, 1)


@pytest.mark.parametrize("rank", range(3))
def test_every_rank_refuses_a_batch_that_leaves_one_empty(launched, rank):
    small, short, resumed = BatchSampler(9, 2), BatchSampler(2, 4), BatchSampler(9, 4)
    resumed.set_epoch(0, skip=8)
    launched(RANK=rank, WORLD_SIZE=3)
    for sampler, fix in [(small, "pass 3 or more"), (short, "drop_last=True"), (resumed, "skip=9")]:
        for use in (iter, len):
            with pytest.raises(ValueError, match=fix):
                use(sampler)
    with pytest.raises(ValueError, match="pass 3 or more"):
        BatchSampler(9, 2, world=WorldInfo(rank, 3))


def test_skip_may_count_a_short_last_batch_as_full_but_no_more():
    for sampler, most in [(Sampler(10), 10), (BatchSampler(10, 4), 12)]:
        sampler.set_epoch(0, skip=most)
        with pytest.raises(ValueError, match="beyond the end of an epoch of 10 items"):
            sampler.set_epoch(0, skip=most + 1)
        assert (list(sampler), len(sampler)) == ([], 0)


@both
def test_set_epoch_holds_until_the_next_and_spares_running_iterators(make):
    sampler = make(12, shuffle=True)
    whole = list(sampler)
    sampler.set_epoch(0, skip=4)
    rest = whole[4:] if make is Sampler else whole[1:]
    assert list(sampler) == list(sampler) == rest
    unstarted, started = iter(sampler), iter(sampler)
    next(started)
    sampler.set_epoch(1)
    assert (list(unstarted), list(started)) == (rest, rest[1:])
    assert len(list(sampler)) == len(whole)
    assert list(sampler) != whole


def test_the_world_and_the_length_are_asked_at_each_use(launched):
    launched(RANK="not a number", WORLD_SIZE=3)
    data = list("abcdefg")
    sampler, batches, fixed = (
        Sampler(data),
        BatchSampler(data, 4),
        Sampler(7, world=WorldInfo(1, 2)),
    )
    launched(RANK=1)
    assert (list(sampler), list(batches), len(sampler)) == ([1, 4], [[2], [5]], 2)
    with dist_world.standalone():
        assert (list(sampler), len(sampler)) == (list(range(7)), 7)
        assert list(batches) == [[0, 1, 2, 3], [4, 5, 6]]
        assert list(fixed) == [1, 3, 5]
    data.append("h")
    assert (list(sampler), list(batches)) == ([1, 4, 7], [[2], [6]])


@both
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_keeps_its_own_place(make, clone):
    sampler = make(2000, shuffle=True, seed=3, world=WorldInfo(1, 3))
    sampler.set_epoch(4, skip=1900)
    expected, twin = list(sampler), clone(sampler)
    sampler.set_epoch(5)
    assert list(twin) == expected


def test_lengths_beyond_maxsize():
    length = 4 * (sys.maxsize + 1)

    class Endless:
        def __len__(self):
            return length

    for data in (length, range(0, 2 * length, 2), Endless()):
        sampler, batches = Sampler(data, world=WorldInfo(1, 5)), BatchSampler(data, 8)
        assert (len(sampler), len(batches)) == ((length + 3) // 5, length // 8)
        assert (next(iter(sampler)), next(iter(batches))) == (1, list(range(8)))
        sampler.set_epoch(0, skip=length - 2)
        batches.set_epoch(0, skip=length - 2)
        assert (list(sampler), list(batches)) == ([length - 1], [[length - 2, length - 1]])


@both
def test_bad_arguments_fail_at_once(make):
    for options, error, match in [
        ({"data": -1}, ValueError, "data=-1 is too small"),
        ({"data": 1e6}, TypeError, "float, which has no length"),
        ({"data": True}, TypeError, "not an integer"),
        ({"data": iter([1])}, TypeError, "dist_world.shard"),
        ({"seed": None}, TypeError, "seed=None"),
        ({"seed": 1.0}, TypeError, "seed=1.0"),
        ({"shuffle": "False"}, TypeError, "True or False"),
        ({"drop_last": 2}, TypeError, "True or False"),
        ({"world": 3}, TypeError, "get_world_info"),
    ]:
        with pytest.raises(error, match=match):
            make(**{"data": 8, **options})
    for name, (value, error) in itertools.product(
        ["epoch", "skip"], [(-1, ValueError), (0.5, TypeError), (True, TypeError)]
    ):
        with pytest.raises(error, match=f"{name}={value}"):
            make(8).set_epoch(**{"epoch": 0, name: value})
    with pytest.raises(ValueError, match="global_batch_size=0"):
        BatchSampler(8, 0)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_numbers_of_numpy_and_torch(library):
    number = pytest.importorskip(library).asarray
    results = []
    for of in (lambda x: x, number, lambda x: number([x])[0]):
        world = WorldInfo(of(1), of(2))
        sampler = BatchSampler(of(2000), of(4), shuffle=of(True), seed=of(3), world=world)
        sampler.set_epoch(of(1), skip=of(1990))
        results.append(list(sampler))
        assert set(map(type, joined(sampler))) == {int}
        with pytest.raises(TypeError, match="not an integer"):
            Sampler(of(True))
    assert results[0] == results[1] == results[2]
    assert list(Sampler(number([7]))) == [0]  # one row, and not the length 7


@pytest.mark.parametrize("kind", [Sampler, BatchSampler])
def test_the_examples(kind):
    results = [doctest.DocTestRunner().run(test) for test in doctest.DocTestFinder().find(kind)]
    assert [result.failed for result in results if result.attempted] == [0, 0]


@pytest.mark.ranks(3)
def test_dataloaders_on_three_ranks_and_a_subgroup():
    import torch.distributed as dist
    from torch.utils.data import DataLoader

    def gathered(loader):
        mine, everyone = [batch.tolist() for batch in loader], [None] * 3
        assert len(mine) == len(loader)
        dist.all_gather_object(everyone, mine)
        return everyone

    data = range(23)
    sampler, batches = Sampler(data, shuffle=True), BatchSampler(data, 5, shuffle=True)
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    with pytest.MonkeyPatch.context() as patch:  # torch warns of more workers than cores
        patch.setattr(DataLoader, "check_worker_number_rationality", lambda self: None)
        by_index = DataLoader(data, batch_size=2, sampler=sampler, **workers)
        by_batch = DataLoader(data, batch_sampler=batches, **workers)
        for epoch, skip in [(0, 10), (1, 0)]:
            sampler.set_epoch(epoch, skip=skip)
            batches.set_epoch(epoch, skip=skip)
            with dist_world.standalone():
                order, steps = list(sampler), list(batches)
            assert len(order) == 23 - skip
            assert list(map(joined, gathered(by_index))) == [order[r::3] for r in range(3)]
            assert list(map(joined, zip(*gathered(by_batch), strict=True))) == steps

    group = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        mine = list(Sampler(5, world=dist_world.get_world_info(group)))
        assert mine == ([1, 3] if dist.get_rank() else [0, 2, 4])
