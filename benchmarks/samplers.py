"""What an index costs, beside torch's DistributedSampler.

Each contender shuffles for rank 0 of 8, and its time includes the start of the epoch.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import chain, islice

from torch.utils.data import DistributedSampler

from dist_world import BatchSampler, Sampler, WorldInfo

RANKS = 8
LENGTHS = (10**3, 10**6, 10**12)
MOST_INDICES = 125_000  # a whole epoch of 10**6 items
LONGEST_FOR_TORCH = 10**6  # it holds the whole order in memory, on every rank


def measure(rounds: int = 9) -> dict[str, dict[str, list[float]]]:
    """For each length and contender, each round's seconds per index. Our two come first."""
    rows = {}
    for length in LENGTHS:
        samples: dict[str, list[float]] = {}
        for epoch in range(1 + rounds):  # the first round warms up
            for name, sampler in _contenders(length).items():
                sampler.set_epoch(epoch)
                samples.setdefault(name, []).append(_seconds_per_index(sampler))
        rows[f"one shuffled index of {length:,}"] = {k: times[1:] for k, times in samples.items()}
    return rows


def _contenders(length: int) -> dict[str, Sampler | BatchSampler | DistributedSampler]:
    world = WorldInfo(0, RANKS)
    contenders = {
        "Sampler": Sampler(length, shuffle=True, world=world),
        "BatchSampler": BatchSampler(length, 32 * RANKS, shuffle=True, world=world),
    }
    if length <= LONGEST_FOR_TORCH:
        contenders["DistributedSampler"] = DistributedSampler(range(length), RANKS, rank=0)
    return contenders


def _seconds_per_index(sampler: Iterable) -> float:
    start = time.process_time()
    indices = chain.from_iterable(sampler) if isinstance(sampler, BatchSampler) else sampler
    count = len(list(islice(indices, MOST_INDICES)))
    return (time.process_time() - start) / count
