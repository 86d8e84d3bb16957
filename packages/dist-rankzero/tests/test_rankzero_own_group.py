"""Cases that need a group of their own: explicit ranks, a short timeout, a store on rank 0."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest

from dist_rankzero import _store_choice, rank_zero_broadcast, rank_zero_first, rank_zero_only
from dist_world import DistributedError


@rank_zero_only
def decorated_before_the_group():
    return "ran"


def outlast_the_group(rank, store):
    import torch
    import torch.distributed as dist

    assert decorated_before_the_group() == (None if rank else "ran")
    dist.barrier()  # connecting had all the time it needed
    timeout = timedelta(seconds=2)
    store.set_timeout(timeout)
    dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(timeout)
    with rank_zero_first():
        if rank == 0:
            time.sleep(timeout.seconds + 1)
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


def stop_rank_zero(rank, store):
    """Rank 0 hosts the store, whose calls then neither return nor fail."""
    host = rank_zero_broadcast(os.getpid)()
    if rank == 0:
        store.wait(["done"])
        return
    os.kill(host, signal.SIGSTOP)
    while any(  # each of its threads has to stop
        ") T " not in status.read_text() for status in Path(f"/proc/{host}/task").glob("*/stat")
    ):
        time.sleep(0.01)
    with pytest.raises(TimeoutError, match="store is silent"), rank_zero_first(timeout=0.1):
        pytest.fail("entered")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt), rank_zero_first():
        pytest.fail("entered")
    os.kill(host, signal.SIGCONT)
    store.set("done", "")


def restart_on_the_same_store(rank, store):
    import torch.distributed as dist

    os.environ["TORCHELASTIC_MAX_RESTARTS"] = "1"
    if rank == 0:
        with rank_zero_first(timeout=0):  # rank 1 has failed before it came here
            pass
    dist.barrier()
    _store_choice._of_groups.clear()  # as in a new process
    while any(thread.name.endswith("(_offer)") for thread in threading.enumerate()):
        time.sleep(0.01)
    dist.barrier()
    if rank == 1:
        with pytest.raises(TimeoutError), rank_zero_first(timeout=0):
            pytest.fail("entered")
    dist.barrier()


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
    timeout = timedelta(seconds=40)
    dist.init_process_group("gloo", rank=rank, world_size=2, store=store, timeout=timeout)
    store.set_timeout(timeout)
    scenario(rank, store)
    os._exit(0)  # at once, and without waiting for the other rank


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        "outlast_the_group",
        "lose_rank_zero",
        "stop_rank_zero",
        "restart_on_the_same_store",
        "start_again_on_a_file",
    ],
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
