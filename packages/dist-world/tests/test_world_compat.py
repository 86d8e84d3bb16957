"""The names of Cellarium, stable-pretraining and TorchOpt."""

import pytest

import dist_world
from dist_world import compat


def test_without_a_group_cellarium_warns_and_falls_back(launched):
    launched(RANK=1, WORLD_SIZE=2)
    with pytest.warns(UserWarning, match="has not been initialized") as caught:
        assert compat.get_rank_and_num_replicas() == (0, 1)
    assert caught[0].filename == __file__
    assert compat.get_worker_info() == (0, 1)
    assert not compat.is_dist_avail_and_initialized()


@pytest.mark.ranks(1, 3)
def test_with_a_group():
    import torch.distributed as dist

    place = dist.get_rank(), dist.get_world_size()
    assert compat.get_rank_and_num_replicas() == place
    assert compat.get_world_info() == (*place, *place)
    assert compat.is_dist_avail_and_initialized()
    with dist_world.standalone():
        assert compat.get_rank_and_num_replicas() == (0, 1)
        assert compat.get_world_info() == (0, 1, 0, 1)


def test_torchopt_fills_in_what_is_unknown(launched):
    assert compat.get_world_info() == (0, 1, 0, 1)
    launched(RANK=3)
    assert compat.get_world_info() == (3, 1, 0, 1)
    launched(WORLD_SIZE=12, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2)
    assert compat.get_world_info().rank == compat.get_rank() == compat.get_world_rank() == 3
    assert compat.get_world_size() == 12
    assert (compat.get_local_rank(), compat.get_local_world_size()) == (1, 2)


def test_a_later_node_is_not_taken_for_rank_zero(launched):
    launched(WORLD_SIZE=4, NODE_RANK=1, LOCAL_RANK=0)
    with pytest.raises(dist_world.WorldError, match="Export RANK"):
        compat.get_rank()


def test_worker_names():
    info = compat.WorldInfo(3, 12, 1, 2)
    assert info.worker_name == "worker03"
    assert compat.default_worker_name_format(9, 10, 0, 1) == "worker09"
    compat.set_worker_name_format("w{world_rank}.{local_rank}".format)
    try:
        assert info.worker_name == "w3.1"
    finally:
        compat.set_worker_name_format(compat.default_worker_name_format)
    with pytest.raises(TypeError, match="not callable"):
        compat.set_worker_name_format("w{world_rank}")
