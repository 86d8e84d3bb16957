"""Lightning's helpers and the list-based ones."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import dist_collectives as dc
from dist_collectives import compat
from dist_collectives.compat import ReduceOp, all_reduce, sync_ddp
from routes import on_ranks, place

ROUTES = ("shm", "gloo_only", "cuda_nccl")


def flags(rank):
    return torch.tensor([rank == 1, True, False])


def bits(rank):
    return torch.tensor([12 + rank, 7 << rank], dtype=torch.int32)


def image(rank):
    values = torch.arange(24.0).view(2, 3, 2, 2) + 100 * rank
    return values.contiguous(memory_format=torch.channels_last)


@on_ranks(3, routes=ROUTES)
def test_values():
    rank, _ = place()
    for op, make, expected in [
        (None, flags, [True, True, False]),
        ("SUM", flags, [True, True, False]),
        (ReduceOp.PRODUCT, flags, [False, True, False]),
        (ReduceOp.BXOR, flags, [True, True, False]),
        (ReduceOp.BOR, bits, [12 | 13 | 14, 7 | 14 | 28]),
        (ReduceOp(ReduceOp.BAND), bits, [12 & 13 & 14, 7 & 14 & 28]),
        (ReduceOp.BXOR, bits, [12 ^ 13 ^ 14, 7 ^ 14 ^ 28]),
        ("MAX", bits, [14, 28]),
        ("product", bits, [12 * 13 * 14, 7 * 14 * 28]),
        ("avg", lambda r: torch.tensor(1.0 + r), 2),
        (None, lambda r: torch.tensor([[1 + r], [10 * r]]).expand(2, 2), [[6, 6], [30, 30]]),
        (None, lambda r: torch.full((1,) * r, 1 + r), [6, [6], [[6]]][rank]),
        (ReduceOp.BOR, lambda r: torch.full((1,) * r, 1 << r), [7, [7], [[7]]][rank]),
    ]:
        x = make(rank)
        assert sync_ddp(x, compat.group.WORLD, op) is x
        assert x.tolist() == expected, op
    assert sync_ddp(torch.tensor(math.nan).expand(2)).isnan().all()
    assert sync_ddp(rank) == 3

    # Rank 0's memory cannot hold two different sums.
    x = torch.tensor([1.0, 5.0]) if rank else torch.ones(1).expand(2)
    assert sync_ddp(x).tolist() == [3, 11]
    count = torch.tensor(rank**2)
    assert_close(sync_ddp(count, reduce_op="mean"), torch.tensor(5 / 3, dtype=torch.float64))
    assert count == rank**2

    with pytest.raises(dc.ArgumentError, match="integers or bools"):
        sync_ddp(torch.ones(2), reduce_op=ReduceOp.BOR)
    with pytest.raises(dc.ArgumentError, match="Unknown op"):
        sync_ddp(count, reduce_op="median")
    with pytest.raises(dc.MismatchError):
        sync_ddp(count, reduce_op=ReduceOp.BOR if rank else ReduceOp.BAND)
    with pytest.raises(dc.MismatchError):
        sync_ddp(torch.ones((2, 3) if rank else (3, 2)))


@on_ranks(3, routes=ROUTES)
def test_containers_and_gathers():
    rank, size = place()
    for container in (list, tuple, iter, lambda items: dict(enumerate(items)).values()):
        for average in (False, True):
            tensors = [torch.tensor(1.0 + rank), image(rank)]
            given = container(tensors)
            result = all_reduce(given, average)
            assert result is given or container not in (list, tuple)
            assert [id(tensor) for tensor in result] == [id(tensor) for tensor in tensors]
            assert_close(
                tensors, [x * (1 if average else 3) for x in (torch.tensor(2.0), image(1))]
            )
    assert all_reduce([flags(rank)], average=False)[0].tolist() == [True, True, False]
    assert all_reduce((torch.tensor(rank**2),)) == (5 / 3,)

    (joined,) = compat.all_gather(x for x in [image(rank)])
    assert_close(joined, torch.cat([image(r) for r in range(size)]), check_stride=True)
    parts = compat.gather_all_tensors(image(rank))
    assert_close(parts, [image(r).contiguous() for r in range(size)], check_stride=True)
    x = torch.ones(1 + rank, requires_grad=True)
    parts = compat.gather_all_tensors(x)
    assert parts[rank] is x
    assert [len(part) for part in parts] == [1, 2, 3]


@on_ranks(1, 3, routes=ROUTES)
def test_gradients():
    rank, size = place()
    total = sum((1.0 + r) ** 2 for r in range(size))
    for reduce, divisor in [
        (sync_ddp, 1),
        (lambda y: sync_ddp(y, reduce_op="mean"), size),
        (lambda y: compat.sync_ddp_if_available(y, reduce_op="AVG"), size),
        (lambda y: sync_ddp(y, reduce_op=ReduceOp.AVG), size),
        (lambda y: sync_ddp(y.expand(2), reduce_op=ReduceOp.AVG)[1], size),
        (lambda y: sync_ddp(y[None].unbind()[0], reduce_op="mean"), size),
        (lambda y: all_reduce([y])[0], size),
        (lambda y: (all_reduce([y, y]), y)[1], size),
        (lambda y: all_reduce([y], average=False)[0], 1),
    ]:
        x = torch.tensor([1.0 + rank], requires_grad=True)
        loss = reduce((x * x).sum())
        loss.backward()
        assert_close([loss.item(), x.grad.item()], [total / divisor, 2 * (1 + rank) / divisor])

    x = torch.tensor(1.0 + rank, requires_grad=True)
    loss = 5 * x
    sync_ddp(loss, reduce_op="mean")  # only to log it
    assert torch.autograd.grad(loss, x)[0] == 5
    assert_close(torch.autograd.grad(sync_ddp(x, reduce_op="mean"), x)[0].item(), 1 / size)
    assert all_reduce([x])[0] is x
    if size > 1:  # the backward of exp needs the value that has been overwritten
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            sync_ddp(x.exp()).backward()


@on_ranks(3, routes=("shm",))
def test_sparse_tensors_and_a_rank_outside_the_group():
    rank, size = place()

    def dense(r):
        return torch.tensor([[1.0 + r, 0], [0, 0], [0, r == 2]]) * bool(r)

    total = sum(map(dense, range(size)))
    x = dense(rank).to_sparse()
    assert sync_ddp(x) is x
    assert_close(x.to_dense(), total)
    rows, number = all_reduce([dense(rank).to_sparse(1), torch.tensor(1.0 + rank)])
    assert_close((rows.to_dense(), number.item()), (total / size, 2.0))
    with pytest.raises(dc.MismatchError):
        sync_ddp(torch.ones(2 + rank).to_sparse())

    group, x = dist.new_group([1, 2]), torch.tensor(1.0 + rank)
    if rank:
        assert compat.gather_all_tensors(x, group) == [2, 3]
        assert sync_ddp(x, group, "mean") == 2.5
    else:
        with pytest.warns(UserWarning, match="does not belong") as caught:
            results = compat.gather_all_tensors(x, group), sync_ddp(x, group, "mean")
        assert results == ([], 1)
        assert [warning.filename for warning in caught] == [__file__] * 2


def test_a_world_of_one_without_a_group(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    x = torch.tensor([2.0])
    assert compat.sync_ddp_if_available(x) is sync_ddp(x, reduce_op="mean") is x
    assert compat.gather_all_tensors(x) == compat.all_gather([x]) == all_reduce([x]) == [x]
    with pytest.raises(dc.GroupError, match="init_process_group"):
        dc.all_reduce(x)
