"""Groups as `init_device_mesh` makes them with a bound device: split from the default one."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import init_device_mesh

import dist_collectives as dc
import dist_launch
import simulated_gpus
from dist_launch._torch_private import _group_key
from routes import needs_gpus, on_host, place


def split_as_before_2_10(name, listed):
    """Both pairs get one name and one store prefix, and a backend for GPUs only, never used."""
    rank, world = dist.get_rank(), distributed_c10d._world
    ranks, store = [[0, 1], [2, 3]][rank // 2], distributed_c10d._get_default_store()
    shared = dist.PrefixStore(f"{name}/", store)
    group, kind = dist.ProcessGroup(shared, rank % 2, 2), dist.ProcessGroup.BackendType.NCCL
    backend = dist.ProcessGroupGloo(dist.PrefixStore(f"{name}{ranks}", store), rank % 2, 2)
    group._set_default_backend(kind)
    group._register_backend(torch.device("cuda"), kind, backend)
    group._set_group_name(name)
    world.pg_map[group], world.pg_names[group] = (listed, shared), name
    world.pg_backend_config[group] = listed
    world.pg_group_ranks[group] = {member: index for index, member in enumerate(ranks)}
    dist.barrier()
    return group, ranks


@pytest.mark.versions
@pytest.mark.ranks(4, backend="gloo")
@pytest.mark.parametrize("hosts", [1, 2])
def test_siblings_of_one_name_keep_apart(hosts):
    rank, _ = place()
    with on_host(rank % hosts):
        for number, listed in enumerate(["cpu:gloo,cuda:nccl", "cuda:nccl"] * 3):
            group, ranks = split_as_before_2_10(f"split{number}", listed)
            assert dc.all_gather(rank, group=group) == ranks
    assert len(set(dc.all_gather_object(_group_key(group)))) == 2  # for the hang report


@pytest.mark.ranks(4, backend="gloo")
def test_the_end_of_a_group_is_not_its_siblings():
    rank, _ = place()
    group, _ = split_as_before_2_10("split", "cuda:nccl")
    dc.barrier(group=group)
    for absent in (1, 3):
        if rank == absent - 1:
            with pytest.raises(dc.CollectiveTimeout) as caught:
                dc.barrier(group=group, timeout=0.1)
            assert caught.value.absent == [absent]
        dist.barrier()


def use_a_mesh():
    job = dist_launch.init()
    rank, mesh = job.world.rank, init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    own = torch.tensor([rank], device=job.device)
    assert mesh["tp"].get_group().bound_device_id == dist.group.WORLD.bound_device_id
    halves = dc.split_group(rank // 2, group=mesh["dp"])
    return [
        (dc.all_gather(own, group=group).tolist(), dc.all_reduce(rank, group=group))
        for group in (mesh["dp"], mesh["tp"], halves)
    ]


@needs_gpus(1 if simulated_gpus.ACTIVE else 4)
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_a_mesh_of_gpus(backend, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPUS", "4")
    for rank, results in enumerate(dist_launch.spawn(use_a_mesh, nprocs=4, backend=backend)):
        members = [[rank % 2, rank % 2 + 2], [rank // 2 * 2, rank // 2 * 2 + 1], [rank]]
        assert results == [(ranks, sum(ranks)) for ranks in members]
