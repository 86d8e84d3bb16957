"""`split_group`, and what `node_group` shares with it."""

import os
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import dist_collectives as dc
import dist_world
from dist_collectives._internals import own_timeout
from routes import HOST, on_ranks, place

pytestmark = pytest.mark.versions


def members(group):
    """By our collectives, and by torch's."""
    total = torch.tensor(2 ** dist.get_rank())
    dist.all_reduce(total, group=group)
    ranks = dc.all_gather(dist.get_rank(), group=group)
    assert ranks == dist.get_process_group_ranks(group)
    assert total.item() == sum(2**rank for rank in ranks)
    return ranks


@on_ranks(3)
def test_ranks_of_one_color_form_a_group():
    rank, _ = place()
    for colors, expected in [
        ([0, None, np.int64(0)], [[0, 2], None, [0, 2]]),
        (["1", 1, torch.tensor(1)], [[0], [1, 2], [1, 2]]),
        ([("a", True), ("a", 1), -1], [[0, 1], [0, 1], [2]]),
        ([None] * 3, [None] * 3),
        ([7] * 3, [[0, 1, 2]] * 3),
    ]:
        group = dc.split_group(colors[rank])
        assert (None if group is None else members(group)) == expected[rank]
    assert dist.get_backend(group) == dist.get_backend()
    assert members(dist.new_group()) == [0, 1, 2]  # torch's own count is undisturbed
    with dist_world.standalone():
        assert dc.split_group(rank) is None


@on_ranks(5, routes=HOST)
def test_within_a_subgroup_whose_ranks_have_made_different_groups():
    """torch names a subgroup after the number of groups in each process, and would hang here."""
    rank, _ = place()
    dist.new_group([1])
    parent = dist.new_group([1, 2, 3, 4], timeout=timedelta(seconds=77))
    if rank == 0:
        return
    os.environ.update(GROUP_RANK=str(rank // 3), GROUP_WORLD_SIZE="2")
    os.environ.update(LOCAL_RANK=str(rank % 3), LOCAL_WORLD_SIZE=str(3 - rank // 3))
    node = dc.node_group(group=parent)
    assert members(node) == [[1, 2], [3, 4]][rank // 3]
    if rank < 3:
        assert members(dc.split_group(0, group=dc.split_group(rank, group=node))) == [rank]
    for _ in range(2):  # the same ranks again, after their group was destroyed
        group = dc.split_group(rank % 2, group=parent, timeout=50)
        assert members(group) == [[2, 4], [1, 3]][rank % 2]
        assert own_timeout(group, "cpu") == own_timeout(node, "cpu") == 77
        dist.destroy_process_group(group)


@on_ranks(3, routes=["shm"])
def test_the_group_serves_ddp_and_a_mesh():
    rank, _ = place()
    group = dc.split_group(rank > 0)
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False), process_group=group)
    model(torch.tensor([1.0 + rank])).backward()
    assert model.module.weight.grad.item() == [1, 2.5, 2.5][rank]
    assert dc.all_reduce(rank, group=DeviceMesh.from_group(group, "cpu")) == [0, 3, 3][rank]


@on_ranks(3, routes=["shm"])
def test_ranks_that_disagree_all_raise():
    rank, _ = place()
    with pytest.raises(dc.MismatchError, match="split_group"):
        dc.split_group(0) if rank else dc.node_group()
    for color in (rank / 2, [0], torch.ones(2), (0, 0.5)):
        with pytest.raises(dc.MismatchError, match="Pass an integer such as"):
            dc.split_group(color if rank == 1 else 0)
    assert members(dc.split_group(0)) == [0, 1, 2]
