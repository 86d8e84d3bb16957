"""An error on one rank reaches all ranks at the same step, and the next step is right."""

import cProfile
import pstats

import pytest
import torch

import dist_autograd as da
from in_memory import in_memory

CALLS = {
    "all_gather": da.all_gather,
    "local gather": lambda x, **options: da.all_gather(x, grad="local", **options),
    "gather": da.gather,
    "reduce": da.reduce,
    "reduce_scatter": da.reduce_scatter,
    "max": lambda x, **options: da.all_reduce(x, "max", **options),
    "weighted mean": lambda x, **options: da.all_reduce(x, "mean", weight=2, **options),
    "all_to_all": lambda x, **options: da.all_to_all([x] * 3, **options),
    "broadcast": lambda x, **options: da.broadcast(x, 1, **options),
    "scatter": lambda x, **options: da.scatter([x] * 3, 1, **options),
    "ring_shift": da.ring_shift,
    "clip_loss": lambda x, **options: da.losses.clip_loss(x, x, 2.0, **options),
    "siglip_loss": lambda x, **options: da.losses.siglip_loss(x, x, 2.0, 0.0, **options),
    "nt_xent_loss": lambda x, **options: da.losses.nt_xent_loss(x, x, 2.0, **options),
}


class Unreadable(dict):
    def __getitem__(self, key):
        raise KeyError(key)


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_value_or_another_tag_on_one_rank(name):
    call = CALLS[name]

    def body(group):
        rank = group.rank()
        x = (torch.arange(6.0).view(3, 2) + rank).requires_grad_()
        expected = call(x, group=group, tag="same")
        for bad in (x.to_sparse(), x.to("meta"), {"a set"}, Unreadable(a=x)):
            with pytest.raises(da.MismatchError) as caught:
                call(bad if rank == 1 else x, group=group)
            assert [bool(info.error) for info in caught.value.calls.values()] == [0, 1, 0]
            torch.testing.assert_close(call(x, group=group), expected)
        with pytest.raises(da.MismatchError, match="tag=1"):
            call(x, group=group, tag=rank)

    in_memory(3, body)


def test_the_pad_that_a_mismatch_recommends():
    def body(group):
        x = torch.ones(1, 1 + group.rank(), requires_grad=True)
        with pytest.raises(da.MismatchError, match="pad="):
            da.all_gather(x, group=group)
        return da.all_gather(x, pad=-1, group=group).tolist()

    assert in_memory(2, body) == [[[1, -1], [1, 1]]] * 2


def test_the_work_is_linear_in_the_leaves():
    def calls(count):
        x = [*(torch.ones(1, requires_grad=index > 0) for index in range(count)), 1.0]
        with cProfile.Profile() as profile:
            torch.stack(da.all_gather(x)[:-1]).sum().backward()
        return pstats.Stats(profile).total_calls

    calls(2)  # fills the caches
    assert calls(2000) < 11 * calls(200)
