"""On every route, a rank that is late, dead or interrupted never leaves the others hanging."""

import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dist_collectives as dc
from clocks import wait_until
from dist_collectives._internals import own_store
from dist_collectives._protocol.group import Scope
from dist_collectives._protocol.state import state_for
from dist_collectives._protocol.turn import Turn
from dist_collectives._transport.device import DeviceBackend
from full_run import only_in_full
from lateness import TIMEOUT, going_by, run_out_the_time
from routes import EVERY_ROUTE, group_of, on_each_route, on_ranks, place

pytestmark = pytest.mark.versions

TRANSFERS = ["gather", "exchange", "send_receive", "reduce_scatter", "all_reduce"]
# Without a link, NCCL does not notice a dead rank before its timeout.
HANGING_UP = [route for route in EVERY_ROUTE if route not in ("nccl_rules", "cuda_nccl")]


def store():
    return dist.distributed_c10d._get_default_store()


def others_have(event):
    """In rank 1: whether all other ranks have set this key."""
    return store().check([f"{event} {rank}" for rank in range(place()[1]) if rank != 1])


def used_groups(route):
    """Each method that Python waits for on this route, with a new group that has made one call."""
    for method in ["meet", *TRANSFERS]:
        group = group_of(route)
        dc.barrier(group=group)
        dist.barrier()
        yield method, group
        dist.barrier()
        if isinstance(state_for(group).routes.host, DeviceBackend):
            return


def call(method, group):
    """The handshake alone, or one transfer without it, in which each rank needs every other."""

    def transfer(call):
        call.agree()
        size, ones = call.size, [1] * call.size
        send, recv = torch.ones(2, size, dtype=torch.uint8, device="cpu")
        arguments = {
            "gather": (send[:1], recv, ones),
            "reduce_scatter": (send, recv[:1], ones, "sum"),
            "all_reduce": (send, recv, "sum"),
        }.get(method, (send, ones, recv, ones))
        getattr(call.transport("cpu"), method)(*arguments, call.completion)

    if method == "meet":
        dc.barrier(group=group, timeout=TIMEOUT)
    else:
        Turn(method, Scope(group, TIMEOUT, check=False)).run(transfer)


def assert_rank_one_is_named_as_late(method, group, number, clock):
    rank, size = place()
    if rank == 1:
        run_out_the_time(clock, own_store(group), {*range(size)} - {1}, number)
        wait_until(lambda: others_have(f"timed out in {method}"))
        return
    with pytest.raises(dc.CollectiveTimeout, match=f"for rank 1 in call {number} of") as caught:
        call(method, group)
    assert caught.value.absent == [1]
    with pytest.raises(dc.GroupError, match="An earlier call failed"):
        dc.barrier(group=group)
    store().set(f"timed out in {method} {rank}", "")


@on_each_route(3)
def test_a_timeout_in_any_method_names_the_absent_rank_and_ends_the_group(route, clock):
    with going_by(clock):
        for method, group in used_groups(route):
            assert_rank_one_is_named_as_late(method, group, 2, clock)


@pytest.mark.slow
@on_each_route(3)
def test_so_does_one_in_the_first_call(route, clock):
    with going_by(clock):
        assert_rank_one_is_named_as_late("meet", group_of(route), 1, clock)


@pytest.mark.parametrize("number", [1, 2])
@on_ranks(3, routes=["shm", "gloo_only", "hosts"])
def test_the_latecomer_is_told_what_happened(number, clock):
    if number > 1:
        dc.barrier()
    dist.barrier()
    with going_by(clock):
        assert_rank_one_is_named_as_late("meet", dist.group.WORLD, number, clock)
    if place()[0] == 1:
        with pytest.raises(dc.CollectiveTimeout, match=r"for rank 1 in call . of the default"):
            [dc.barrier() for _ in range(2)]  # the others' packets may complete the first


@on_each_route(3, routes=HANGING_UP)
def test_a_rank_that_hangs_up_without_a_word_is_named_in_any_method(route, clock):
    with going_by(clock):
        for method, group in used_groups(route):
            routes = state_for(group).routes
            if place()[0] == 1:
                routes.tree = None  # which would tell its neighbours
                routes.abort(b"")
                wait_until(lambda m=method: others_have(f"lost it in {m}"))
                continue
            with pytest.raises(dc.GroupError, match="Lost the connection to ") as caught:
                call(method, group)
            assert caught.value.lost_rank == 1
            store().set(f"lost it in {method} {place()[0]}", "")


@on_each_route(3)
def test_ctrl_c_interrupts_a_wait_and_the_others_learn_of_it(route):
    rank, group = place()[0], group_of(route)
    dc.barrier(group=group)
    dist.barrier()
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt_when_waiting, args=(group,), daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            dc.barrier(group=group)
        with pytest.raises(dc.GroupError, match="KeyboardInterrupt"):
            dc.barrier(group=group)
    elif rank == 2:
        with pytest.raises(dc.GroupError, match="Rank 0 left call 2") as caught:
            dc.barrier(group=group)
        assert caught.value.lost_rank == 0
    store().set(f"ended {rank}", "")
    wait_until(lambda: others_have("ended"))


def interrupt_when_waiting(group):
    wait_until(lambda: own_store(group).add("dist_collectives/at/0", 0) == 2)
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_ranks(2, routes=["gloo_only", "shm"])
def test_the_default_timeout_is_the_one_that_the_group_has_now(clock):
    group = group_of("any", timeout=timedelta(seconds=77))
    dc.barrier(group=group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT), group)  # as torchtitan does
    dist.barrier()
    with going_by(clock):
        if place()[0] == 1:
            run_out_the_time(clock, own_store(group), [0], 2)
        else:
            with pytest.raises(dc.CollectiveTimeout, match=f"after {TIMEOUT} s waiting for rank 1"):
                dc.barrier(group=group)
        assert dc.all_reduce(1, timeout=float("inf")) == 2  # other groups go on


@on_each_route(3, routes=["shm", "gloo_only", "hosts", "cuda_nccl", "cuda_hosts"])
def test_calls_work_where_no_thread_can_start(route):
    """As in an exit handler on Python 3.12."""
    group = group_of(route)
    refusal = RuntimeError("can't create new thread at interpreter shutdown")
    with mock.patch.object(threading.Thread, "start", side_effect=refusal):
        assert dc.all_reduce(1, group=group) == 3
        if place()[0] == 1:
            wait_until(lambda: own_store(group).add("dist_collectives/at/0", 0) == 2)
        assert dc.all_reduce(torch.ones(9000), group=group).unique() == 3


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
        pytest.param("0", "killed", "GroupError Lost the connection to rank 1", marks=only_in_full),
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
