"""The link between hosts, on real processes: when it is used, and what happens when it fails."""

import logging
import os
import re
import sys
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import dist_collectives as dc
from dist_collectives._protocol.state import state_for
from dist_collectives._transport import spanning_tree
from full_run import only_in_full
from programs import run_in_a_group
from routes import BackendCalls, group_without_cpu_backend, on_host, on_ranks, place


def ports():
    return sum(each.status == "LISTEN" for each in psutil.Process().net_connections("inet"))


@pytest.mark.ranks(5, backend="gloo")
@pytest.mark.parametrize("private", [False, True])
def test_a_subset_of_uneven_hosts_and_what_listens(private):
    rank, _ = place()
    members = [0, 2, 3, 4]
    group = (group_without_cpu_backend if private else dist.new_group)(ranks=members)
    if rank == 1:
        return
    before, groups = ports(), len(dist.distributed_c10d._world.pg_map)
    with on_host("aabab"[rank] if rank else "c"), BackendCalls() as seen:
        assert dc.all_gather(rank, group=group) == members
    assert seen.calls.count(("handshake", [])) == (0 if private else 1)  # from all ranks to all
    assert ports() - before == private
    assert len(dist.distributed_c10d._world.pg_map) == groups
    with BackendCalls() as seen:
        assert dc.all_reduce({"a": rank, "b": 0.5}, group=group) == {"a": 9, "b": 2}
    assert not seen.calls
    dist.destroy_process_group(group)
    del group
    assert ports() <= before


@pytest.mark.ranks(3, backend="gloo")
def test_one_host_opens_no_port():
    for shm in "10":
        os.environ["DIST_COLLECTIVES_SHM"] = shm
        group = dist.new_group()
        before = ports()
        assert dc.all_reduce(1, group=group) == 3
        assert ports() == before


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("dist_collectives").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [("GLOO_SOCKET_IFNAME", "nowhere0", "Rank 1 .*nowhere0"), ("DIST_COLLECTIVES_LINK", "0", None)],
)
@on_ranks(3, routes=["cuda_hosts"])
def test_one_ranks_doubt_sends_all_to_the_device(variable, value, reason):
    rank, log = place()[0], Lines()
    with mock.patch.dict(os.environ, {variable: value} if rank == 1 else {}):
        for _ in range(2):
            assert dc.all_gather(torch.tensor([rank])).tolist() == [0, 1, 2]
    assert state_for(None).routes.tree is None
    assert len(log.lines) == (rank == 0 and reason is not None)
    assert all(re.search(reason, line) and "\n" not in line for line in log.lines)


@pytest.mark.ranks(9, backend="gloo")
def test_a_large_gather_is_one_call_of_the_backend():
    rank, size = place()
    parts = [torch.arange(1 + 20_000 * r, dtype=torch.float64) - r for r in range(size)]
    with on_host(rank % 2):
        dc.barrier()
    with BackendCalls() as seen:
        assert torch.equal(dc.all_gather(parts[rank]), torch.cat(parts))
    assert len(seen.calls) == 1


@pytest.mark.ranks(3, backend="gloo")
def test_messages_longer_than_a_frame():
    rank, size = place()
    with on_host(rank % 2):
        dc.barrier()
    tree = state_for(None).routes.tree
    packets = [bytes([r]) * (3 * spanning_tree.FRAME_BYTES + r) for r in range(size)]
    for _ in range(3):
        assert tree.meet(packets[rank], 60) == packets


@pytest.mark.versions
@pytest.mark.slow
def test_torchs_debugging_wrapper_stays_usable(tmp_path):
    program = """
import torch
import dist_collectives as dc

for _ in range(3):
    total = torch.tensor(dc.all_reduce(rank))
    dist.all_reduce(total)
print(total.item())
destroy_all_groups()
"""
    env = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "DIST_COLLECTIVES_SHM": "0"}
    assert [out[-2:] for out in run_in_a_group(program, [env] * 3, tmp_path)] == ["9\n"] * 3


DYING = """
import os, sys
import torch
import dist_collectives as dc
from routes import group_without_cpu_backend, on_host

group = group_without_cpu_backend() if {private} else None
with on_host("abca"[rank]):
    dc.barrier(group=group)
dist.barrier()
if rank == {lost}:
    os._exit(0)
try:
    dc.all_reduce(torch.ones(3), group=group, timeout=60)
except dc.GroupError as error:
    print("lost", error.lost_rank)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lost", "private"), [pytest.param(2, False, marks=only_in_full), (3, True)]
)
def test_a_dead_rank_is_named_and_the_others_exit(lost, private, tmp_path):
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    outputs = run_in_a_group(DYING.format(lost=lost, private=private), [env] * 4, tmp_path)
    del outputs[lost]
    assert all(output.endswith(f"lost {lost}\n") for output in outputs)
