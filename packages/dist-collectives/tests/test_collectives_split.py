"""`split_group`, and what `node_group` shares with it."""

import itertools
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import dist_collectives as dc
import dist_world
from dist_collectives import _internals
from dist_collectives._api import groups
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


@pytest.mark.parametrize("colors", [[0, 0, 0], [0, 0, 1]])
@on_ranks(3, routes=["shm"])
def test_a_failure_on_one_rank_reaches_all(colors):
    rank, parent = place()[0], dist.new_group()
    dc.barrier(group=parent)
    broken = mock.patch.object(dist.distributed_c10d, "_new_process_group_helper")
    late = mock.patch.object(groups, "time", monotonic=itertools.count(0, 100).__next__)
    with broken as helper, late:
        helper.side_effect = OSError("too many files") if rank == 1 else hastily
        with pytest.raises(OSError if rank == 1 else dc.GroupError, match="too many files"):
            dc.split_group(colors[rank], group=parent, timeout=45)
    if rank == 1:
        dist.barrier()
    assert dc.all_reduce(1) == 3


@on_ranks(3, routes=["shm"])
def test_a_rank_without_descriptors_gives_up_within_the_timeout():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(dist.DistError):
            _internals.own_connection("prefix", 0.2)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


MAKE_GROUP = dist.distributed_c10d._new_process_group_helper


def hastily(size, *arguments, timeout, **options):
    """As if the call's timeout were short, which would also bound its handshake."""
    assert timeout == timedelta(seconds=45)
    dist.barrier()  # once rank 1 has failed
    return MAKE_GROUP(size, *arguments, timeout=timedelta(seconds=0.2), **options)


@on_ranks(3, routes=["shm"])
def test_threads_split_their_own_groups_at_once():
    parents = [dc.split_group(0) for _ in range(3)]

    def work(parent):
        made = [dc.split_group(0, group=parent) for _ in range(4)]
        assert [dc.all_reduce(1, group=group) for group in made] == [3] * 4
        return [group.group_name for group in made]

    with ThreadPoolExecutor() as pool:
        names = [name for own in pool.map(work, parents) for name in own]
    assert len(set(names)) == 12
    dc.assert_in_sync(names)
