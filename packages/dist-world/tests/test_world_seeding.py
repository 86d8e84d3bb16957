"""seed_everything: the usual streams on rank 0, and no stream twice."""

import itertools
import random
import subprocess
import sys

import pytest

import dist_world
from dist_world import seed_everything


def draws():
    import numpy
    import torch

    return random.random(), numpy.random.rand(), torch.rand((), dtype=torch.float64).item()


def assert_no_shared_stream(rows):
    for stream in zip(*rows, strict=True):
        assert len(set(stream)) == len(rows)


@pytest.fixture
def libraries():
    return pytest.importorskip("numpy"), pytest.importorskip("torch")


@pytest.fixture
def seed_of(launched, monkeypatch):
    """The seed of a rank, without the time that seeding the libraries takes."""
    for library in ("numpy", "torch"):
        monkeypatch.setitem(sys.modules, library, None)

    def seed_of(seed, rank):
        launched(RANK=rank, WORLD_SIZE=2**20)
        return seed_everything(seed, per_rank=True)

    return seed_of


@pytest.mark.parametrize(("rank", "per_rank"), [(0, False), (0, True), (2, False), (2, True)])
def test_the_streams_are_those_of_the_returned_seed(libraries, launched, rank, per_rank):
    numpy, torch = libraries
    launched(RANK=rank, WORLD_SIZE=3)
    used = seed_everything(numpy.int64(7), per_rank=per_rank)
    assert type(used) is int
    assert (used == 7) == (rank == 0 or not per_rank)
    ours = draws()
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(used)
    assert draws() == ours
    assert not torch.cuda.is_initialized()
    with dist_world.standalone():
        assert seed_everything(7, per_rank=True) == 7


def test_neighbouring_runs_share_none_of_32_bits(seed_of):
    seeds = [seed_of(seed, rank) for seed in range(60) for rank in (*range(60), 2**16 - 1)]
    assert len(set(seeds)) == len(seeds)
    assert max(seeds) < 2**32
    assert len({seed_of(seed + 1, 1) - seed_of(seed, 1) for seed in range(20)}) == 20


def test_a_block_of_seeds_deals_out_each_other_seed_once(seed_of, monkeypatch):
    """With blocks of 16 in place of 65,536, every run and rank can be tried."""
    monkeypatch.setattr("dist_world._seeding._BLOCK", 16)
    for first in (0, 80, 240):
        seeds = [seed_of(first + run, rank) for run in range(16) for rank in range(16)]
        assert sorted(seeds) == list(range(256))


def test_the_seeds_of_ranks_never_change(seed_of):
    pinned = [2489925668, 193090239030176599, 559447062073290276]
    assert [seed_of(42, 1), seed_of(-1, 1), seed_of(42, 2**16)] == pinned


def test_negative_and_huge_seeds_have_streams_of_their_own(libraries, launched):
    _, torch = libraries
    rows = []
    seeds = [5, -5, 2**32 + 5, 2**33 + 5, 2**64 + 5, 2**64 - 5, 2**32 - 5, 10**5000]
    for seed, rank in itertools.product(seeds, range(2)):
        launched(RANK=rank, WORLD_SIZE=2)
        used = seed_everything(seed, per_rank=True)
        rows.append(draws())
        assert seed_everything(used) == used
        assert draws() == rows[-1]
    assert_no_shared_stream(rows)
    with torch.device("meta"):
        seed_everything(2**32 + 5)
    assert (torch.initial_seed(), draws()) == (2**32 + 5, rows[4])
    assert torch.rand(10_000).mean() == pytest.approx(0.5, abs=0.015)


def test_bad_arguments_seed_nothing():
    before = random.getstate()
    for seed in (None, "1", 1.0, True):
        with pytest.raises(TypeError, match="is not an integer"):
            seed_everything(seed)
    with pytest.raises(TypeError, match="per_rank='no'"):
        seed_everything(1, per_rank="no")
    assert random.getstate() == before


def test_nothing_heavy_is_imported():
    code = (
        "import sys, dist_world\n"
        "dist_world.seed_everything(-1, per_rank=True)\n"
        "list(dist_world.BatchSampler(2000, 4, shuffle=True))\n"
        "print({'numpy', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


class Draws:
    """A dataset of two samples, one for each worker."""

    def __init__(self, prepare=None):
        self.prepare = prepare

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if self.prepare:
            self.prepare()
        return draws()


def from_two_workers(dataset, init=None):
    from unittest import mock

    from torch.utils.data import DataLoader

    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
    with mock.patch.object(DataLoader, "check_worker_number_rationality"):  # it warns on one core
        return list(map(tuple, DataLoader(dataset, worker_init_fn=init, **options)))


def from_all_ranks(rows):
    import torch.distributed as dist

    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, rows)
    return list(itertools.chain.from_iterable(everyone))


@pytest.mark.versions
@pytest.mark.ranks(3)
@pytest.mark.parametrize("where", ["in the ranks", "as worker_init_fn", "in worker_init_fn"])
def test_no_two_workers_ranks_epochs_or_runs_share_a_stream(libraries, where):
    def run(seed, epochs):
        seed_everything(seed, per_rank=where == "in the ranks")
        inits = {
            "as worker_init_fn": seed_everything,
            "in worker_init_fn": lambda _: seed_everything(seed),
        }
        rows = [row for _ in range(epochs) for row in from_two_workers(Draws(), inits.get(where))]
        return [*rows, draws()] if where == "in the ranks" else rows

    first = run(0, epochs=2)
    assert run(0, epochs=1)[:2] == first[:2]
    assert_no_shared_stream(from_all_ranks(first + run(1, epochs=1)))


@pytest.mark.ranks(3)
def test_a_dataset_gets_the_seed_that_it_asks_for(libraries):
    draws()  # imports the libraries
    seed_everything(7)
    expected = draws()
    assert from_two_workers(Draws(lambda: seed_everything(7))) == [expected] * 2
    own = from_two_workers(Draws(lambda: seed_everything(7, per_rank=True)))
    assert_no_shared_stream([expected, *from_all_ranks(own)])
