"""A rank that is late, dead or interrupted never leaves the others hanging."""

import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import dist_collectives as dc
from routes import HOST, NCCL, on_ranks, place


def store():
    return dist.distributed_c10d._get_default_store()


@pytest.mark.parametrize("first_call", [True, False])
@on_ranks(3, routes=HOST + NCCL)
def test_a_timeout_names_the_absent_rank_and_ends_the_group(first_call, route):
    rank, _ = place()
    if not first_call:
        dc.barrier()
    dist.barrier()
    if rank == 1:
        store().wait(["done 0", "done 2"])
        if route in HOST:  # the latecomer is told what happened
            with pytest.raises(dc.CollectiveTimeout, match="waiting for rank 1 in"):
                dc.barrier()
        return
    with pytest.raises(dc.CollectiveTimeout, match=r"waiting for rank 1 in call \d of the default"):
        dc.all_reduce(1, timeout=timedelta(seconds=1.5))
    store().set(f"done {rank}", "")
    with pytest.raises(dc.GroupError, match="An earlier call failed"):
        dc.barrier()


@on_ranks(2, routes=HOST)
def test_the_default_timeout_is_the_groups():
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    dc.barrier(group=group, timeout=60)
    if place()[0] == 0:
        with pytest.raises(dc.CollectiveTimeout, match="after 2 s waiting for rank 1"):
            dc.barrier(group=group)
    assert dc.all_reduce(1, timeout=float("inf")) == 2  # other groups go on


@on_ranks(2, 3, routes=HOST)
def test_ctrl_c_interrupts_a_wait():
    dc.barrier()
    if place()[0] == 2:  # the others learn of it, without a timeout
        with pytest.raises(dc.GroupError, match="Rank 0 left call 2") as caught:
            dc.barrier()
        assert caught.value.lost_rank == 0
        store().set("told", "")
        return
    if place()[0] == 1:
        store().wait(["done", "told"][: place()[1] - 1])
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        dc.barrier()
    store().set("done", "")
    with pytest.raises(dc.GroupError, match="KeyboardInterrupt"):
        dc.barrier()


PROGRAM = """
import os, signal, sys, time
import torch.distributed as dist
import dist_collectives as dc

rank, fate, path = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=3)
dc.barrier()
if rank == 1:
    if fate == "killed with a child" and os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    if fate == "stuck":
        sys.stdin.read()
    os.kill(os.getpid(), signal.SIGKILL)
try:
    dc.all_reduce(1, timeout=2 if fate == "stuck" else 600)
except (dc.GroupError, dc.CollectiveTimeout) as error:
    print(type(error).__name__, error, getattr(error, "absent", None) or [error.lost_rank])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shm", "fate", "message"),
    [
        ("1", "killed with a child", "GroupError Lost the connection to rank 1"),
        ("0", "killed", "GroupError Lost the connection to rank 1"),
        ("0", "stuck", "CollectiveTimeout Timed out after 2 s waiting for rank 1"),
    ],
)
def test_the_others_raise_and_exit_by_themselves(shm, fate, message, tmp_path):
    env = {**os.environ, "DIST_COLLECTIVES_SHM": shm, "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": env}
    processes = [
        subprocess.Popen([sys.executable, "-c", PROGRAM, str(rank), fate, tmp_path / "s"], **pipes)
        for rank in range(3)
    ]
    deadline = time.monotonic() + 90
    try:
        for process in processes[::2]:
            output = process.communicate(timeout=deadline - time.monotonic())[0]
            assert message in output
            assert output.endswith("[1]\n")
            assert process.returncode == 0
    finally:
        for process in processes:
            process.kill()
            process.communicate(timeout=20)
