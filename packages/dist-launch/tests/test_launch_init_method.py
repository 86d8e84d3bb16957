"""`init(init_method=)`, with and without a launcher."""

import os
import socket

import pytest
import torch.distributed as dist

import dist_collectives as dc
import dist_launch
import dist_world
from leaving import destroy_all_groups


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def join_twice(url, has_launcher):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    destroy_all_groups()
    if has_launcher:
        with pytest.raises(dist_launch.LaunchError, match="Leave rank and world_size out"):
            dist_launch.init(init_method=f"{url}?rank=0&world_size=9")
    else:
        for name in {*dist_world.launcher_variables(), "TORCHELASTIC_USE_AGENT_STORE"}:
            os.environ.pop(name, None)
        url += f"?rank={rank}&world_size={size}"
    for _ in range(2):
        with dist_launch.init("gloo", init_method=f" {url}\n", timeout=60) as job:
            assert (job.world.rank, job.world.world_size) == (rank, size)
            ranks = dc.all_gather(rank)
    return ranks, job.world.master_port


@pytest.mark.versions
@pytest.mark.parametrize("has_launcher", [True, False])
@pytest.mark.parametrize("scheme", ["TCP", "file"])
def test_the_ranks_meet_at_the_url(scheme, has_launcher, tmp_path):
    port = free_port()
    url = f"file://{tmp_path}/store" if scheme == "file" else f"TCP://127.0.0.1:{port}"
    for ranks, used in dist_launch.spawn(join_twice, (url, has_launcher), nprocs=3, timeout=100):
        assert ranks == [0, 1, 2]
        assert (used == port) == (scheme == "TCP")


@pytest.mark.parametrize(
    "url",
    ["localhost:1", "tcp://host", "tcp://host:x", "file://a/b", "zeus://a:1", "env://?size=2", ""],
)
def test_other_urls_are_refused(url):
    with pytest.raises(ValueError, match="Pass 'tcp://HOST:PORT'"):
        dist_launch.init(init_method=url)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_without_a_size_is_refused_where_no_launcher_gives_one(rank):
    with pytest.raises(ValueError, match="No launcher gives"):
        dist_launch.init(init_method=f"tcp://127.0.0.1:{free_port()}?rank={rank}")
