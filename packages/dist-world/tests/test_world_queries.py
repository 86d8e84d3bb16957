"""The queries, with and without a live group."""

import os
import subprocess
import sys
from datetime import timedelta
from fractions import Fraction
from unittest import mock

import pytest

import dist_world as world
from dist_world import WorldError, WorldInfo


def answers():
    return (
        world.get_rank(),
        world.get_world_size(),
        world.get_local_rank(),
        world.get_local_world_size(),
        world.is_rank_zero(),
        world.is_local_rank_zero(),
    )


def test_the_environment_is_read_at_each_call(launched):
    assert answers() == (0, 1, 0, 1, True, True)
    launched(RANK=1, WORLD_SIZE=2, LOCAL_RANK=0, LOCAL_WORLD_SIZE=1)
    assert answers() == (1, 2, 0, 1, False, True)
    launched(RANK=" 4\r", WORLD_SIZE=5, LOCAL_RANK=2, LOCAL_WORLD_SIZE=3)
    assert answers() == (4, 5, 2, 3, False, False)
    assert not world.is_initialized()
    launched(RANK=4, DIST_WORLD_LAUNCHER="none")
    assert answers() == (0, 1, 0, 1, True, True)


def test_a_replaced_environ():
    with mock.patch("os.environ", {"RANK": "2", "WORLD_SIZE": "3"}):
        assert (world.get_rank(), world.get_world_size()) == (2, 3)


@pytest.mark.parametrize("query", [world.get_rank, world.get_world_size, world.is_rank_zero])
@pytest.mark.parametrize(
    "rank", ["abc", "4", "-2", "\u00b2", "1" * 5000], ids=lambda rank: rank[:4]
)
def test_bad_variables_raise(launched, query, rank):
    launched(RANK=rank, WORLD_SIZE=4)
    with pytest.raises(WorldError, match=f"RANK='{rank[:4]}"):
        query()


def test_a_query_needs_only_its_own_facts(launched):
    launched(PALS_RANKID=3, PALS_LOCAL_RANKID=1, MASTER_PORT="oops")
    assert (world.get_rank(), world.get_local_rank()) == (3, 1)
    with pytest.raises(WorldError, match="PMI_SIZE"):
        world.get_world_size()
    with pytest.raises(WorldError, match="Export PALS_LOCAL_SIZE"):
        world.get_local_world_size()


def test_lightning_beyond_its_first_node(launched):
    launched(WORLD_SIZE=4, LOCAL_RANK=0, NODE_RANK=1)
    assert (world.is_rank_zero(), world.is_local_rank_zero()) == (False, True)
    assert world.get_world_size() == 4
    with pytest.raises(WorldError, match="NODE_RANK='1'"):
        world.get_rank()


def test_a_size_alone_does_not_make_every_process_rank_zero(launched):
    launched(WORLD_SIZE=4)
    with pytest.raises(WorldError, match="Export RANK"):
        world.is_rank_zero()


def test_a_group_needs_a_default_group():
    with pytest.raises(WorldError, match="no process group is initialised"):
        world.get_rank(object())


@pytest.mark.ranks(1, 3)
def test_the_live_group_wins():
    import torch.distributed as dist

    rank, size = dist.get_rank(), dist.get_world_size()
    assert world.is_initialized()
    assert answers() == (rank, size, rank, size, rank == 0, rank == 0)
    with world.standalone():
        assert answers() == (0, 1, 0, 1, True, True)
        assert (world.get_world_size(dist.group.WORLD), world.is_initialized()) == (1, False)

    parents = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}
    for variables in (parents, {}):
        with mock.patch.dict(os.environ, variables, clear=True):
            assert (world.get_rank(), world.get_world_size()) == (rank, size)
            if size == 1:
                assert world.get_world_info() == WorldInfo(0, 1, 0, 1, 0, 1)
                assert world.get_local_rank() == 0
                continue
            assert world.get_world_info() == WorldInfo(rank, size)
            with pytest.raises(WorldError, match="LOCAL_RANK"):
                world.is_local_rank_zero()


@pytest.mark.ranks(3)
def test_the_live_group_completes_a_launcher():
    import torch.distributed as dist

    rank = dist.get_rank()
    node, local_rank = divmod(rank, 2)
    lightning = {"WORLD_SIZE": "3", "NODE_RANK": str(node), "LOCAL_RANK": str(local_rank)}
    with mock.patch.dict(os.environ, lightning, clear=True):
        expected = WorldInfo(rank, 3, local_rank, node_rank=node, launcher="lightning")
        assert world.get_world_info() == expected
    with mock.patch.dict(os.environ, lightning | {"RANK": str(node)}, clear=True):  # in pods
        assert (world.get_local_rank(), world.get_world_info().node_rank) == (local_rank, node)
    mpi = {"PMI_RANK": str(rank), "PMI_SIZE": "3", "MPI_LOCALRANKID": str(local_rank)}
    with mock.patch.dict(os.environ, mpi | {"RANK": "0", "WORLD_SIZE": "1"}, clear=True):
        assert world.get_local_rank() == local_rank


@pytest.mark.versions
@pytest.mark.ranks(3)
def test_subgroups_and_meshes():
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

    rank = dist.get_rank()
    for group in (dist.new_group([1, 2]), DeviceMesh("cpu", [1, 2])):
        if rank == 0:
            with pytest.raises(WorldError, match="Rank 0 is not a member"):
                world.get_rank(group)
            continue
        assert (world.get_rank(group), world.get_world_size(group)) == (rank - 1, 2)
        info = world.get_world_info(group)
        assert (info.rank, info.world_size, info.local_rank) == (rank - 1, 2, rank)
    grid = DeviceMesh("cpu", [[0, 1, 2]], mesh_dim_names=("pp", "dp"))
    assert (world.get_rank(grid["dp"]), world.get_world_size(grid["pp"])) == (rank, 1)
    assert (world.get_rank(grid), world.get_world_size(grid)) == (rank, 3)
    with pytest.raises(TypeError, match="Pass a ProcessGroup"):
        world.get_rank([1, 2])


@pytest.mark.ranks(3, backend="gloo")
def test_groups_that_were_built_by_hand():
    import torch.distributed as dist

    rank = dist.get_rank()
    store = dist.PrefixStore("by hand", dist.distributed_c10d._get_default_store())
    for group in (dist.ProcessGroupGloo(store, 2 - rank, 3), dist.ProcessGroup(store, 2 - rank, 3)):
        assert (world.get_rank(group), world.get_world_size(group)) == (2 - rank, 3)
        dist.barrier()


COMPILED = """
import os, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
import dist_world as world

def describe(x, group):
    limit = len(world.active_ranks() or ())
    place = world.get_rank(group), world.get_world_size(group)
    return x + torch.tensor([*place, limit, world.is_standalone(), world.is_initialized()])

torch._dynamo.config.cache_size_limit = 20
compiled = torch.compile(describe, fullgraph=True, backend="eager")

def expect(*values, group=None):
    found = compiled(torch.zeros(5), group).tolist()
    assert found == list(values), (found, values)

expect(0, 1, 0, False, False)
dist.init_process_group("fake", rank=2, world_size=5, store=FakeStore())
expect(2, 5, 0, False, True)
with world.standalone():
    expect(0, 1, 0, True, False)
for ranks in [0, 2], [2]:
    with world.only_ranks(ranks):
        expect(2, 5, len(ranks), False, True)
expect(1, 2, 0, False, True, group=dist.new_group([1, 2]))
expect(0, 3, 0, False, True, group=dist.new_group([2, 3, 4]))
expect(2, 5, 0, False, True)
dist.destroy_process_group()
expect(0, 1, 0, False, False)

os.environ.update(SLURM_PROCID="1", SLURM_STEP_NUM_TASKS="3", SLURM_PTY_PORT="1")  # reads /proc
os.environ.update(RANK="0", WORLD_SIZE="3")
torch._dynamo.reset()
expect(1, 3, 0, False, False)
"""


@pytest.mark.slow
def test_compiled_code_follows_the_world():
    pytest.importorskip("torch")
    subprocess.run([sys.executable, "-c", COMPILED], check=True, timeout=110)


def test_timeouts():
    given = [None, 0, 2, 0.5, Fraction(1, 4), timedelta(minutes=1), float("inf")]
    seconds = [None, 0.0, 2.0, 0.5, 0.25, 60.0, float("inf")]
    assert [repr(world.timeout_seconds(timeout)) for timeout in given] == list(map(repr, seconds))
    for timeout in (-1, float("nan"), timedelta(seconds=-1)):
        with pytest.raises(ValueError, match="Pass seconds"):
            world.timeout_seconds(timeout)
    for timeout in (True, "5", [1]):
        with pytest.raises(TypeError, match="Pass seconds"):
            world.timeout_seconds(timeout)
