"""Every collective against one process's computation, on seeded random values."""

import pytest
import torch.distributed as dist
from collective_properties import BODIES
from random_values import cases

import dist_world
from full_run import FULL, only_in_full
from in_memory import in_memory
from routes import group_without_cpu_backend, on_host, on_ranks, place


@pytest.mark.parametrize("body", BODIES)
def test_without_a_group(body):
    for rng in cases(150 if FULL else 50):
        body(rng, None)


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(("size", "hosts"), [(2, None), (5, [[0, 3], [1], [2, 4]])])
def test_in_memory(body, size, hosts):
    in_memory(
        size, lambda group: [body(rng, group) for rng in cases(40 if FULL else 20)], hosts=hosts
    )


@pytest.mark.slow
@only_in_full
@pytest.mark.ranks(5, backend="gloo")
@pytest.mark.parametrize("hosts", ["aabbc", "abcab"])
def test_a_private_link_carries_all_cpu_data(hosts):
    with on_host(hosts[dist.get_rank()]):
        group = group_without_cpu_backend()
        for body in BODIES:
            for rng in cases(15):
                body(rng, group)


@pytest.mark.parametrize("body", BODIES)
@on_ranks(1, 3)
def test_on_the_world_a_subgroup_and_alone(body):
    rank, size = place()
    for rng in cases(40 if FULL else 20):
        body(rng, None)
    without_rank_zero = dist.new_group(list(range(1, size))) if size > 1 else None
    for rng in cases(5):
        if rank:
            body(rng, without_rank_zero)
        else:
            with dist_world.standalone():
                body(rng, None)
