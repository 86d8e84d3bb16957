"""Shared memory is used when every rank can, and leaves nothing behind."""

import contextlib
import errno
import os
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dist_collectives as dc
from dist_collectives._transport import negotiation
from routes import on_ranks, place


def mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if "dist-collectives " in line]


def unix_sockets():
    inodes = {line.split()[6] for line in Path("/proc/net/unix").read_text().splitlines()}
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(descriptor))
    return sum("memfd" in link or link[len("socket:[") : -1] in inodes for link in links)


def failing(name):
    return lambda: mock.patch(name, side_effect=OSError(errno.ENOMEM, "no memory"))


DOUBTS = {
    "turned off": (1, lambda: mock.patch.dict(os.environ, DIST_COLLECTIVES_SHM="0")),
    "no memory file": (0, failing("os.memfd_create")),
    "no memory": (0, failing("os.posix_fallocate")),
    "no mapping": (1, failing("mmap.mmap")),
    "no descriptor": (2, lambda: mock.patch("socket.recv_fds", return_value=(b"", [], 0, None))),
    "unverified peer": (
        1,
        lambda: mock.patch.object(negotiation, "_process_of", return_value=None),
    ),
}


@pytest.mark.parametrize("doubt", DOUBTS)
@on_ranks(3, routes=["shm"])
def test_one_ranks_doubt_sends_all_to_the_backend(doubt):
    rank, _ = place()
    doubter, patch = DOUBTS[doubt]
    before = unix_sockets()
    with patch() if rank == doubter else contextlib.nullcontext():
        assert dc.all_gather(rank) == [0, 1, 2]
    assert dc.all_reduce(torch.ones(9000)).unique() == 3
    assert (mappings(), unix_sockets()) == ([], before)


@on_ranks(3, routes=["shm"])
def test_the_buffer_is_anonymous_bounded_and_freed_with_its_group():
    before = unix_sockets()
    group = dist.new_group()
    dc.all_reduce(torch.ones(10_000_000), group=group)
    (line,) = mappings()
    start, stop = (int(address, 16) for address in line.split()[0].split("-"))
    assert "/memfd:" in line
    assert stop - start <= 3 * (4 << 20)
    dist.destroy_process_group(group)
    assert (mappings(), unix_sockets()) == ([], before)


@on_ranks(2, routes=["shm"])
def test_a_stranger_on_the_socket_gets_nothing():
    settle, strangers = negotiation.Negotiation.share_memory, []

    def settle_with_a_stranger(self, offers, hosts, all_say):
        strangers.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        strangers[0].connect(self._listener.getsockname())
        all_say(True)  # so the stranger is first in line
        return settle(self, offers, hosts, all_say)

    with mock.patch.object(negotiation.Negotiation, "share_memory", settle_with_a_stranger):
        assert dc.all_reduce(1) == 2
    assert len(mappings()) == 1
    with strangers[0] as stranger, contextlib.suppress(ConnectionResetError):
        assert socket.recv_fds(stranger, 1, 1)[:2] == (b"", [])
