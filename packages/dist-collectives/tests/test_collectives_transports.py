"""What every route must do. The tests above the transport rely on it, and so take only one."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from collective_properties import BODIES
from random_values import cases
from torch.testing import assert_close

import dist_collectives as dc
from dist_collectives._protocol.state import state_for
from dist_collectives._transport import backend, device, gloo
from dist_collectives._transport.base import PACKET_BYTES, Completion, Solo, even_split
from dist_collectives._transport.shared_memory import SharedMemory
from full_run import FULL
from in_memory import in_memory
from routes import group_of, on_each_route, place

pytestmark = pytest.mark.versions

# For each route: what carries CPU data, what carries device data, and whether it has a tree.
CHOSEN = {
    "shm": (SharedMemory, SharedMemory, False),
    "gloo_only": (gloo.Gloo, gloo.Gloo, True),
    "hosts": (gloo.Gloo, gloo.Gloo, True),
    "unlinked": (gloo.Gloo, gloo.Gloo, False),
    "private_hosts": (gloo.Gloo, device.DeviceBackend, True),
    "nccl_rules": (device.DeviceBackend, device.DeviceBackend, False),
    "cuda_mixed": (SharedMemory, device.DeviceBackend, False),
    "cuda_shm": (SharedMemory, device.DeviceBackend, False),
    "cuda_nccl": (device.DeviceBackend, device.DeviceBackend, False),
    "cuda_hosts": (gloo.Gloo, device.DeviceBackend, True),
    "cuda_gloo": (SharedMemory, SharedMemory, False),
}
# Bytes on both sides of each size at which some transport changes its method.
SMALL, MEDIUM, LARGE = 40, 200_000, 4_400_000
FOLDS = {"sum": torch.sum, "prod": torch.prod, "min": torch.amin, "max": torch.amax}


def message(source, target, length):
    """Bytes that differ for each pair of ranks, and do not repeat with any slot's period."""
    period = (torch.arange(251, device="cpu") * (source + 2) + 31 * target) % 251
    return period.to(torch.uint8).repeat(length // 251 + 1)[:length]


def operands(size, length, dtype):
    """A row for each rank, of numbers whose sums and products are exact."""
    rows = torch.randint(-3, 4, (size, 1009), generator=torch.Generator("cpu"), device="cpu")
    rows = rows.to(dtype) + 1j * rows.roll(1, 1).to(dtype) if dtype.is_complex else rows.to(dtype)
    return rows.repeat(1, length // 1009 + 1)[:, :length].contiguous()


def layouts(size, length):
    """Counts by rank: equal, slightly ragged, one long among short, one alone, and none."""
    yield [length] * size
    yield [length + 8 * rank for rank in range(size)]
    yield [8] * (size - 1) + [8 * length if length == MEDIUM else length]
    yield [length] + [0] * (size - 1)
    yield [0] * size


def transfer(transport, method, send, count, *arguments):
    """The result of a blocking call, which a deferred one must repeat though its input changes.

    Among the arguments, `...` stands for the result.
    """
    results = []
    for deferred in (False, True):
        mine, done = send.to(transport.device, copy=True), Completion(60, deferred)
        recv = mine.new_full((count,), 7)
        getattr(transport, method)(mine, *[recv if a is ... else a for a in arguments], done)
        assert_same(mine, send)
        mine.zero_()
        done.finish()
        results.append(recv)
    assert_same(*results)
    return results[0]


def assert_same(got, expected):
    got, expected = got.cpu(), expected.cpu()
    if not torch.equal(got, expected):
        assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def check_meet(meet, rank, size):
    for length in (1, 100, PACKET_BYTES):
        packets = [bytes([peer + 1]) * max(length - peer, 1) for peer in range(size)]
        assert [packet.rstrip(b"\0") for packet in meet(packets[rank], 60)] == packets


def check_gather_bytes(transport):
    """One rank's call is deferred while the others block."""
    for length in (1, PACKET_BYTES, PACKET_BYTES + 1):
        data = [bytes([rank + 1]) * length for rank in range(transport.size)]
        done = Completion(60, deferred=transport.rank == 1)
        got = transport.gather_bytes(data[transport.rank], done)
        done.finish()
        assert [each.rstrip(b"\0") for each in got] == data


def check_gather(transport, length):
    for counts in layouts(transport.size, length):
        parts = [message(rank, 0, count) for rank, count in enumerate(counts)]
        got = transfer(transport, "gather", parts[transport.rank], sum(counts), ..., counts)
        assert_same(got, torch.cat(parts))


def check_exchanges(transport, length):
    me, ranks = transport.rank, range(transport.size)
    for method, count in [
        ("exchange", lambda source, target: length // 2 + 3 * source + target),
        ("exchange", lambda source, target: length * (source == 0) * target),
        ("send_receive", lambda source, target: length * (target == (source + 1) % len(ranks))),
        ("send_receive", lambda source, target: (length + source) * (target == 0)),
        ("send_receive", lambda source, target: length * (source == target == 0)),
    ]:
        sent, due = [count(me, peer) for peer in ranks], [count(peer, me) for peer in ranks]
        send = torch.cat([message(me, peer, sent[peer]) for peer in ranks])
        got = transfer(transport, method, send, sum(due), sent, ..., due)
        assert_same(got, torch.cat([message(peer, me, due[peer]) for peer in ranks]))


def check_reductions(transport, length):
    rank, size = transport.rank, transport.size
    kinds = [(torch.float32, "sum"), (torch.float32, "max"), (torch.complex64, "prod")]
    if length < LARGE:
        kinds += [(torch.float64, "min"), (torch.int64, "prod"), (torch.complex128, "sum")]
    for dtype, how in kinds:
        count = length // dtype.itemsize + 1
        rows = operands(size, count, dtype)
        if how in ("min", "max"):  # whichever rank has a NaN, of either sign
            rows[0, 0], rows[-1, 1], rows[-1, 2] = math.nan, -math.nan, -math.inf
        whole = FOLDS[how](rows, 0)
        assert_same(transfer(transport, "all_reduce", rows[rank], count, ..., how), whole)
        own = rows[rank].to(transport.device, copy=True)
        transport.all_reduce(own, own, how, Completion(60))
        assert_same(own, whole)
        for counts in (
            [count // size] * size,
            even_split(count - (count % size == 0), size),
            [0] * (size - 1) + [count],
        ):
            send = rows[rank, : sum(counts)]
            got = transfer(transport, "reduce_scatter", send, counts[rank], ..., counts, how)
            assert_same(got, whole[: sum(counts)].split(counts)[rank])


def check_methods(transport, lengths):
    check_meet(transport.meet, transport.rank, transport.size)
    check_gather_bytes(transport)
    for length in lengths:
        for check in (check_gather, check_exchanges, check_reductions):
            check(transport, length)


def as_if_the_ranks_were_many():
    stack = contextlib.ExitStack()
    for module in (backend, device, gloo):
        stack.enter_context(mock.patch.object(module, "FEW_RANKS", 0))
    return stack


@on_each_route(2, 3)
def test_each_method(route):
    (rank, size), group = place(), group_of(route)
    dc.all_reduce(torch.ones(1), group=group)  # which chooses the routes, and the device
    routes = state_for(group).routes
    host, on_device, has_tree = CHOSEN[route]
    if size > 1:
        assert (type(routes.host), type(routes.device)) == (host, on_device)
        assert bool(routes.tree) == (has_tree and size > 2)
    check_meet(routes.meet, rank, size)
    transport = routes.device if route.startswith("cuda") else routes.host
    if route in ("hosts", "unlinked", "cuda_shm", "cuda_hosts") and not FULL:
        check_methods(transport, [SMALL])  # the same transport has every size on another route
        return
    check_methods(transport, [SMALL, MEDIUM, LARGE])
    if isinstance(transport, backend.Backend) and size > 2:
        with as_if_the_ranks_were_many():
            check_gather(transport, MEDIUM)
            check_reductions(transport, MEDIUM)


def test_each_method_in_a_world_of_one():
    check_methods(Solo(), [SMALL])


def test_each_method_of_the_transport_that_other_tests_stand_on():
    in_memory(3, lambda group: check_methods(state_for(group).routes.host, [SMALL]))


@on_each_route(3)
def test_every_collective(route):
    """The layers above ask the route where to put their data, and what fits in a handshake."""
    group = group_of(route) if route == "private_hosts" else dist.group.WORLD
    for body in BODIES:
        for rng in cases(20 if FULL else 4):
            body(rng, group)


@on_each_route(3)
def test_every_rank_gets_the_same_bits(route):
    group = group_of(route)
    torch.manual_seed(place()[0])
    for length in (7, 3001, 1_000_003):
        x = torch.randn(length) * 10 ** torch.randn(length)
        total = dc.all_reduce(x, "mean", group=group)
        assert all(torch.equal(total, other) for other in dc.all_gather_list(total, group=group))
