"""Tensors whose memory is missing, shared with another leaf, or saved for backward."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dist_collectives as dc
from dist_collectives._values.memory import overlapping
from in_memory import in_memory
from routes import HOST, on_ranks, place

VIEWS = [
    lambda w: [w, w.T],
    lambda w: [w.view(-1), w[5:900]],
    lambda w: [w[5:900], w.view(-1)],
    lambda w: [w[:1000], w[500:], w[:1000], w[7, 7]],
    lambda w: [w[:, :700], w[:, 700:]],
    lambda w: [w.view(-1).unfold(0, 3000, 1500)],
]


@on_ranks(2, 3, routes=["shm", "gloo_only", "cuda_nccl"])
def test_leaves_that_overlap_are_reduced_once():
    rank, size = place()
    base = torch.arange(1500 * 1500.0).view(1500, 1500) % 1000
    for views in VIEWS:
        w = base + rank
        dc.all_reduce_(views(w))
        assert torch.equal(w, base * size + sum(range(size)))
    for views in (VIEWS[1], lambda w: [w, w]):  # on one rank only, they are apart
        leaves = [leaf.clone() if rank else leaf for leaf in views(base + rank)]
        assert_close(dc.all_reduce_(leaves, "mean"), views(base + (size - 1) / 2))
    with pytest.raises(dc.ArgumentError, match="shares memory with a leaf of another dtype"):
        dc.all_reduce_([base, base.view(torch.int32)])


def test_an_array_that_shares_a_tensors_memory():
    def body(group):
        w = torch.ones(1500, 1500)
        dc.all_reduce_([w, w.numpy().T], group=group)
        return w.unique().tolist()

    assert in_memory(2, body) == [[2], [2]]


def test_no_overlap_is_missed_and_columns_are_seen_to_be_apart():
    rng, base = np.random.default_rng(0), torch.arange(400)

    def view():
        shape, strides = rng.integers(1, 5, 2).tolist(), rng.choice([1, 2, 3, 8, 12], 2).tolist()
        return base.as_strided(shape, strides, int(rng.integers(20)))

    for _ in range(3000):
        a, b = view(), view()
        found = {tuple(sorted(pair)) for pair in overlapping([a, b])}
        assert (0, 1) in found or not np.isin(a.numpy(), b.numpy()).any()
        assert (0, 0) in found or a.unique().numel() == a.numel()
    assert not overlapping(base.view(20, 20).chunk(3, 1))
    assert not overlapping([base[::2], base[1::2]])
    assert not overlapping(base.view(20, 20).T.split(5, 1))


@pytest.mark.parametrize("length", [3, 3_000_000])
@on_ranks(3)
def test_backward_notices_that_a_saved_tensor_was_reduced(length):
    x, saved = torch.ones(length, requires_grad=True), torch.ones(length)
    loss = (x * saved).sum()
    dc.all_reduce_(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def freed(select, keep=0):
    tensor = torch.ones(100_000)
    view = select(tensor)
    tensor.untyped_storage().resize_(keep)
    return view


@on_ranks(3, routes=HOST)
def test_tensors_without_their_memory_are_refused():
    lost = [freed(lambda t: t), freed(lambda t: t[7:]), freed(lambda t: t[0])]
    lost += [freed(lambda t: t[9]), freed(lambda t: t[::1000], 400), freed(torch.nn.Parameter)]
    others = [torch._to_functional_tensor(torch.ones(2)), torch.nn.LazyLinear(2).weight]
    with torch.no_grad():
        for x in lost + others:
            for call in (dc.all_reduce, dc.all_reduce_, dc.all_gather, dc.broadcast):
                for value in (x, [x] * 5, dict.fromkeys("ab", x)):
                    with pytest.raises(dc.ArgumentError, match=r"memory|lazy module"):
                        call(value)
    for call in (
        lambda: dc.all_gather_object({"w": lost[1]}),
        lambda: dc.all_reduce(1.0, "mean", weight=lost[3]),
        lambda: dc.all_gather_samples(torch.ones(1), lost[0]),
    ):
        with pytest.raises(dc.ArgumentError, match="lost its memory"):
            call()
    assert dc.all_reduce(torch._efficientzerotensor(2)).tolist() == [0, 0]
    assert dc.all_gather(freed(lambda t: t[:0])).shape == (0,)


@pytest.mark.ranks(1, backend="gloo")
def test_a_tensor_on_the_lazy_device_is_refused():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    with pytest.raises(dc.ArgumentError, match="is lazy"):
        dc.all_reduce(torch.ones(2, device="lazy"))
