"""The ImageNet example's launcher."""

import os
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from launch_helpers import free_port, total

import dist_world
from dist_launch.compat import lanuch_mp_worker, launch_mp_worker

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="n would be the number of GPUs")


def arguments(**changes):
    defaults = {"dist_url": "env://", "world_size": -1, "rank": -1, "gpu": None}
    return Namespace(**{**defaults, "multiprocessing_distributed": True, **changes})


def main_worker(gpu, n, folder, args):
    """The example's own opening lines."""
    assert not dist.is_initialized()
    if args.dist_url == "env://" and args.rank == -1:
        args.rank = int(os.environ["RANK"])
    args.rank = args.rank * n + gpu
    assert (dist_world.get_rank(), dist_world.get_world_size()) == (args.rank, args.world_size)
    dist.init_process_group("gloo", args.dist_url, world_size=args.world_size, rank=args.rank)
    (folder / f"{args.rank} {gpu} {n} {total(2**args.rank)}").touch()
    dist.barrier()
    sys.exit()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("own_master", [False, True])
def test_one_node_from_the_environment(own_master, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    if own_master:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(free_port()))
    args = arguments(nprocs=3)
    lanuch_mp_worker(main_worker, tmp_path, args)
    assert (args.world_size, args.distributed) == (3, True)
    assert names(tmp_path) == ["0 0 3 7", "1 1 3 7", "2 2 3 7"]


def test_two_nodes_with_a_url(tmp_path):
    url = f"tcp://127.0.0.1:{free_port()}"
    nodes = [arguments(dist_url=url, world_size=2, rank=rank, nprocs=2) for rank in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda args: launch_mp_worker(main_worker, tmp_path, args), nodes))
    assert names(tmp_path) == ["0 0 2 15", "1 1 2 15", "2 0 2 15", "3 1 2 15"]


@pytest.mark.parametrize(("size", "distributed"), [(1, False), (4, True)])
def test_in_place(size, distributed, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(size))
    args, calls = arguments(multiprocessing_distributed=False, gpu=2), []
    launch_mp_worker(lambda *given: calls.append(given), "config", args)
    assert calls == [(2, 1, "config", args)]
    assert (args.world_size, args.distributed) == (size, distributed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "pass --world-size"),
        ({"world_size": 2}, "pass --rank"),
        ({"dist_url": "tcp://127.0.0.1:1"}, "number of nodes"),
    ],
)
def test_what_is_missing_is_named(changes, message, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match=message):
        launch_mp_worker(main_worker, None, arguments(**changes))
