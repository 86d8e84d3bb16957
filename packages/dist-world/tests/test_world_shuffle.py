"""The samplers' shuffle: fixed for good, one to one, uniform, and small."""

import itertools
import math
import os
import statistics
import subprocess
import sys
import tracemalloc
from collections import Counter

import pytest

from dist_world import Sampler

# Both sides of the switch from a table, a prime, an odd square, and one past a square.
AWKWARD = [256, 257, 289, 325, 1031]


def shuffled(length, seed=0, epoch=0, *, skip=0, count=None):
    sampler = Sampler(length, shuffle=True, seed=seed)
    sampler.set_epoch(epoch, skip=skip)
    return list(itertools.islice(sampler, count))


def assert_uniform(draws, outcomes):
    """Pearson's statistic is within 4.5 standard deviations, by Wilson and Hilferty's cube root."""
    counts = Counter(draws)
    assert len(counts) == outcomes
    expected, freedom = counts.total() / outcomes, outcomes - 1
    statistic = sum((count - expected) ** 2 for count in counts.values()) / expected
    variance = 2 / (9 * freedom)
    assert abs((statistic / freedom) ** (1 / 3) - 1 + variance) < 4.5 * math.sqrt(variance)


def is_odd(order):
    swaps = 0
    for position in range(len(order)):
        while (index := order[position]) != position:
            order[position], order[index] = order[index], index
            swaps += 1
    return swaps % 2


@pytest.fixture(autouse=True)
def _alone(launched):
    launched(RANK=0, WORLD_SIZE=1)  # the quickest environment to read, for thousands of epochs


PINNED = {  # (length, seed, epoch): the first indices
    (10, 0, 0): [6, 0, 8, 2, 4, 1, 9, 7, 5, 3],
    (10, 1, 2): [0, 9, 6, 7, 3, 8, 1, 5, 4, 2],
    (256, 0, 0): [99, 22, 130, 235, 61, 70],
    (257, 0, 0): [214, 47, 139, 81, 7, 17],
    (50_000, -7, 3): [16993, 13885, 41871, 16602, 42589, 39495],
    (10**12, 42, 1): [25480970399, 447046710907, 835735767273],
    (10**30, 2**70, 0): [702454646548361320230887394773, 507479454764375866771114018633],
}


@pytest.mark.parametrize("key", PINNED)
def test_the_order_never_changes(key):
    """Checkpoints resume into these orders. If this fails, mend the code and not the numbers."""
    assert shuffled(*key, count=len(PINNED[key])) == PINNED[key]


def test_the_order_ignores_the_hash_seed():
    code = "import dist_world; print(list(dist_world.Sampler(10, shuffle=True)))"
    for hash_seed in ("1", "2"):
        env = {**os.environ, "PYTHONHASHSEED": hash_seed}
        output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        assert output.strip() == str(PINNED[10, 0, 0])


def test_each_index_comes_once():
    for length in [*range(20), *range(250, 330), 4096, 10_007]:
        assert sorted(shuffled(length, seed=length)) == list(range(length))


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_every_permutation_is_as_likely(length):
    orders = math.factorial(length)
    assert_uniform((tuple(shuffled(length, seed)) for seed in range(2400)), orders)
    assert_uniform((tuple(shuffled(length, 0, epoch)) for epoch in range(2400)), orders)


@pytest.mark.parametrize("length", [7, 257, 1089, 2**32 + 1, 10**12, 10**30])
def test_positions_and_pairs_are_uniform(length):
    firsts = [shuffled(length, seed, count=2) for seed in range(1500)]
    lasts = [shuffled(length, seed, skip=length - 1)[0] for seed in range(500)]
    assert_uniform((a * 7 // length for a, _ in firsts), 7)
    assert_uniform((a * 7 // length for a in lasts), 7)
    pairs = 42 if length == 7 else 49
    assert_uniform(((a * 7 // length, b * 7 // length) for a, b in firsts), pairs)
    assert_uniform(((a % 7, b % 7) for a, b in firsts), pairs)


@pytest.mark.parametrize("length", AWKWARD)
def test_whole_orders_look_random(length):
    orders = [shuffled(length, 0, epoch) for epoch in range(100)]
    # A weak network keeps the distance of positions that share one of their two digits.
    for lag in (1, 16, 18, 32):
        gaps = ((b - a) % length for o in orders for a, b in zip(o, o[lag:], strict=False))
        assert_uniform(gaps, length - 1)
    moves = ((index - at) % length for order in orders for at, index in enumerate(order))
    assert_uniform(moves, length)
    assert 30 <= sum(map(is_odd, orders)) <= 70


@pytest.mark.parametrize("length", [256, 257, 10**12])
def test_neighbouring_seeds_and_epochs_are_unrelated(length):
    keys = [*itertools.product(range(3), repeat=2), (-1, 0), (2**32, 0), (2**64, 0), (10**5000, 0)]
    orders = [shuffled(length, *key, count=256) for key in keys]
    for one, other in itertools.combinations([*orders, range(256)], 2):
        assert abs(statistics.correlation(one, other)) < 4.5 / math.sqrt(256)
        assert sum(a == b for a, b in zip(one, other, strict=True)) < 9


@pytest.mark.parametrize("length", [10**12, 10**30])
def test_memory_does_not_grow(length):
    sampler = Sampler(length, shuffle=True)
    next(iter(sampler))  # imports hashlib
    tracemalloc.start()
    try:
        assert all(0 <= index < length for index in itertools.islice(sampler, 1000))
        assert tracemalloc.get_traced_memory()[1] < 20_000
    finally:
        tracemalloc.stop()
