"""Jobs of several nodes, all on loopback. tests/launchers has them on separate hosts."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist
from launch_helpers import alive, free_port, note_pid, noted_pids, total, wait_until

from dist_launch import LaunchError, LaunchTimeout, RankDied, RankFailed, init, spawn
from dist_launch._join.rendezvous import Poller, connect_store, exchange
from dist_launch._run import nodes
from dist_launch._run.messages import Nodes


def on_nodes(fn, sizes, port=None):
    """Each node's future, finished."""
    options = {"nnodes": len(sizes), "master_addr": "127.0.0.1", "timeout": 90}
    options["master_port"] = port or free_port()
    with ThreadPoolExecutor(len(sizes)) as pool:
        return [
            pool.submit(spawn, fn, nprocs=size, node_rank=node, **options)
            for node, size in enumerate(sizes)
        ]


def test_nodes_may_differ_in_size_and_reuse_their_port():
    def body():
        world = init().world
        return world.rank, world.local_rank, world.node_rank, total(2**world.rank)

    port = free_port()
    for _ in range(2):
        assert [future.result() for future in on_nodes(body, (2, 1, 2), port)] == [
            [(0, 0, 0, 31), (1, 1, 0, 31)],
            [(2, 0, 1, 31)],
            [(3, 0, 2, 31), (4, 1, 2, 31)],
        ]


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("others", [dist.barrier, lambda: time.sleep(600), lambda: None])
def test_an_exception_ends_every_node(failing, others, tmp_path):
    def body():
        note_pid(tmp_path)
        dist.barrier()
        return {}["absent"] if dist.get_rank() == failing else others()

    errors = [future.exception() for future in on_nodes(body, (1, 1))]
    own, other = errors[failing], errors[1 - failing]
    assert type(own) is KeyError
    assert (type(other), other.rank) == (RankFailed, failing)
    assert f"On node {failing}" in str(other)
    assert "KeyError: 'absent'" in str(other)
    assert alive(noted_pids(tmp_path)) == []


def test_a_killed_rank_is_named_on_every_node():
    def body():
        if dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    for error in (future.exception() for future in on_nodes(body, (2, 1))):
        assert (type(error), error.rank, error.exitcode) == (RankDied, 2, -9)


def test_the_loss_of_node_zero_ends_the_others():
    def body():
        dist.barrier()
        if dist.get_rank() == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(LaunchError, match="Lost touch with the job"):
        on_nodes(body, (1, 1))[1].result()


@pytest.mark.parametrize("node", [0, 1])
def test_a_node_that_waits_alone_times_out(node):
    options = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
    with pytest.raises(LaunchTimeout, match="not every node had joined"):
        spawn(os.getpid, nprocs=1, node_rank=node, timeout=0.3, **options)


@pytest.mark.ranks(1)
def test_a_node_that_falls_silent_counts_as_lost():
    nodes.HEARTBEAT_TIMEOUT, port, poller = 0.3, free_port(), Poller(60)
    link = nodes.NodeLink(Nodes(1, 2, 0, "127.0.0.1", port), chosen_interface=False)
    store = connect_store("127.0.0.1", lambda: port, poller)
    exchange(store, "node", 1, 2, (1, "127.0.0.1", "name"), poller)
    with pytest.raises(LaunchTimeout, match="node 1, or node 0, has been silent"):
        raise wait_until(link.check).error()


@pytest.mark.ranks(1)
def test_a_store_that_times_out_is_a_timeout():
    with mock.patch.object(dist, "TCPStore", side_effect=dist.DistStoreError("Socket Timeout")):
        link = nodes.NodeLink(Nodes(1, 2, 0, "127.0.0.1", free_port()), chosen_interface=False)
        with pytest.raises(LaunchTimeout, match="the store on node 0 failed"):
            raise wait_until(link.check).error()
