"""A group without a CPU backend, as plain NCCL is, on two hosts with a real network between."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hosts import ADDRESSES, two_hosts

pytestmark = pytest.mark.launchers

PROGRAM = """
import os, sys, time
import torch, torch.distributed as dist
import dist_collectives as dc
from dist_collectives._protocol.state import state_for

def create(store, rank, size, timeout):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return dist.ProcessGroupGloo(store, 0, 1, options)

dist.Backend.register_backend("unusable", create, devices=["cuda"])
dist.init_process_group("unusable")
routes, started = state_for(None).routes, time.monotonic()
routes.open_host(60)
print("linked" if routes.tree else "not linked", time.monotonic() - started < 20)
if routes.tree:
    rank = dist.get_rank()
    print(dc.all_reduce(rank), dc.all_reduce(torch.ones(500_000)).unique().item())
    if rank == 0:  # and with it goes the store
        sys.stdout.flush()
        os._exit(0)
    try:
        dc.barrier(timeout=60)
    except dc.GroupError as error:
        print("lost", error.lost_rank)
elif dist.get_rank() == 0:  # it must outlive the others' use of its store
    dist.distributed_c10d._get_default_store().wait(["1", "2", "3"])
else:
    dist.distributed_c10d._get_default_store().set(str(dist.get_rank()), "")
"""


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as hosts:
        yield hosts


def run_four_ranks(hosts, **variables):
    def run(rank):
        env = {"RANK": str(rank), "WORLD_SIZE": "4", "MASTER_ADDR": "alpha", "MASTER_PORT": "29500"}
        return hosts[rank % 2].run([sys.executable, "-c", PROGRAM], env=env | variables)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(run, range(4)))


def test_it_finds_the_interface_and_names_a_dead_rank_0(hosts):
    outputs = [done.stdout for done in run_four_ranks(hosts)]
    assert outputs == ["linked True\n6 4.0\n"] + ["linked True\n6 4.0\nlost 0\n"] * 3


def assert_falls_back(runs):
    assert [done.stdout for done in runs] == ["not linked True\n"] * 4
    logged = [len(re.findall("No link between the hosts.*LINK=0", done.stderr)) for done in runs]
    assert logged == [1, 0, 0, 0]


def test_a_wrong_interface(hosts):
    assert_falls_back(run_four_ranks(hosts, GLOO_SOCKET_IFNAME="near"))


def test_a_firewall_that_lets_only_the_store_through(hosts):
    for host, other in zip(hosts, reversed(ADDRESSES.values()), strict=True):
        for port in ("sport", "dport"):
            host.run(f"ip rule add priority 1 ipproto tcp {port} 29500 lookup main".split())
        host.run(f"ip route add {other} dev near table 7".split())  # where nothing answers
        host.run(f"ip rule add priority 2 ipproto tcp to {other} lookup 7".split())
    assert_falls_back(run_four_ranks(hosts))
