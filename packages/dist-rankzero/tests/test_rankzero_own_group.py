"""Cases that need a group of their own: explicit ranks, a short timeout, a store on rank 0."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from datetime import timedelta

import pytest

from dist_rankzero import rank_zero_broadcast, rank_zero_first, rank_zero_only
from dist_world import DistributedError

GROUP_TIMEOUT = 3


@rank_zero_only
def decorated_before_the_group():
    return "ran"


def outlast_the_group(rank, store):
    assert decorated_before_the_group() == (None if rank else "ran")
    with rank_zero_first():
        if rank == 0:
            time.sleep(GROUP_TIMEOUT + 1)
            store.set("done", "")
        assert store.check(["done"])
    if rank == 1:
        time.sleep(0.5)  # rank 0 must not take its store away before a late rank has read it
    assert rank_zero_broadcast(lambda: rank + 7)() == 7


def lose_rank_zero(rank, store):
    store.set(f"ready {rank}", "")
    if rank == 0:
        store.wait(["ready 1"])
    with pytest.raises(DistributedError, match="store does not answer"), rank_zero_first():
        os._exit(rank)


def start_again_on_a_file(rank, store):
    import torch.distributed as dist

    echo = rank_zero_broadcast(lambda value: value)
    assert echo(rank) == 0
    dist.destroy_process_group()
    on_disk = dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", rank=rank, world_size=2, store=on_disk)
    for step in range(3):
        with rank_zero_first():
            assert echo((step, rank)) == (step, 0)


def run_rank(scenario, rank, listener):
    import torch.distributed as dist

    host, port = listener.getsockname()
    fd = listener.fileno() if rank == 0 else listener.close()
    store = dist.TCPStore(host, port, 2, rank == 0, master_listen_fd=fd, use_libuv=False)
    timeout = timedelta(seconds=GROUP_TIMEOUT)
    dist.init_process_group("gloo", rank=rank, world_size=2, store=store, timeout=timeout)
    store.set_timeout(timeout)
    scenario(rank, store)
    os._exit(0)  # at once, and without waiting for the other rank


@pytest.mark.parametrize(
    "scenario", ["outlast_the_group", "lose_rank_zero", "start_again_on_a_file"]
)
def test_scenario(monkeypatch, tmp_path, scenario):
    pytest.importorskip("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    subprocess.run(
        [sys.executable, __file__, scenario, tmp_path / "store"], check=True, timeout=110
    )


if __name__ == "__main__":
    import torch  # noqa: F401 - once, for both ranks

    with socket.create_server(("127.0.0.1", 0)) as listener:
        fork, scenario = multiprocessing.get_context("fork"), globals()[sys.argv[1]]
        ranks = [fork.Process(target=run_rank, args=(scenario, rank, listener)) for rank in (0, 1)]
        for process in ranks:
            process.start()
    for process in ranks:
        process.join(40)
        process.kill()
    sys.exit([process.exitcode for process in ranks] != [0, 0])
