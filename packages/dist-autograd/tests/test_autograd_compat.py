"""The gather layers of Cellarium, Lightning and stable-pretraining."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import dist_collectives as dc
import dist_world
from dist_autograd import compat
from dist_autograd.compat import AllGatherGrad, FullGatherLayer, GatherLayer
from routes import on_ranks, place

ROUTES = ("shm", "gloo_only", "cuda_nccl")


def stacked(y):
    return torch.stack(y) if isinstance(y, tuple) else y


def gathers(size):
    """Each gather, and what it divides the sum of the ranks' gradients by."""
    return [
        (GatherLayer.apply, 1),
        (AllGatherGrad.apply, 1),
        (FullGatherLayer.apply, size),
        (compat.all_gather, 1),
        (lambda x: compat.all_gather_ddp_if_available(x, sync_grads=True), 1),
    ]


def check_gather(gather, divisor):
    rank, size = place()
    x = torch.tensor([1.0 + rank, -2.0], requires_grad=True)
    y = stacked(gather(x))
    assert y.tolist() == [[1 + r, -2] for r in range(size)]
    by_y, by_x = torch.autograd.grad((1 + rank) * (y**2).sum(), (y, x))
    assert_close(by_y, 2 * (1 + rank) * y)
    assert_close(by_x, 2 * x * sum(range(1, size + 1)) / divisor)


@on_ranks(1, 3, routes=ROUTES)
def test_gradients():
    rank, size = place()
    for gather, divisor in gathers(size):
        check_gather(gather, divisor)
    x = torch.tensor([1.0 + rank], requires_grad=True)
    assert torch.autograd.grad(compat.all_reduce(x), x)[0] == size
    product = compat.all_reduce(x, dist.ReduceOp.PRODUCT)
    assert torch.autograd.grad(product, x)[0] == size * product / x
    assert not compat.all_gather_ddp_if_available(x).requires_grad
    (first,) = torch.autograd.grad((AllGatherGrad.apply(x) ** 3).sum(), x, create_graph=True)
    assert torch.autograd.grad(first, x)[0] == 6 * size * x
    assert torch.func.grad(lambda x: sum(GatherLayer.apply(x)).sum())(x) == size
    with dist_world.standalone():
        assert compat.all_gather(x)[0] is compat.all_reduce(x) is x
        assert compat.all_gather_ddp_if_available(x) is x
        assert FullGatherLayer.apply(x).shape == (1, 1)


@on_ranks(3, routes=ROUTES)
def test_what_the_originals_take():
    rank, size = place()
    for gather in (GatherLayer.apply, compat.all_gather):
        x = torch.tensor([1.0 + rank, 2.0], requires_grad=True)
        parts = gather(x)
        loss = (parts[0] ** 2).sum() + parts[1].mul_(3).sum()
        assert torch.autograd.grad(loss, x)[0].tolist() == [[6, 12], [9, 9], [0, 0]][rank]
        assert [len(part) for part in gather(torch.ones(rank))] == [0, 1, 2]

    images = [torch.arange(24.0).view(2, 3, 2, 2) + 100 * r for r in range(size)]
    images = [image.contiguous(memory_format=torch.channels_last) for image in images]
    assert_close(GatherLayer.apply(images[rank]), images, check_stride=True)
    assert_close(compat.all_reduce(images[rank]), 3 * images[1], check_stride=True)
    for gather, divisor in gathers(size):
        assert_close(stacked(gather(images[rank])), torch.stack(images), check_stride=True)
        one = torch.full(() if rank else (1,), 1.0 + rank)
        assert stacked(gather(one)).tolist() == ([1, 2, 3] if rank else [[1], [2], [3]])
        with torch.set_grad_enabled(rank == 1):
            assert not stacked(gather(one)).requires_grad
        x = torch.ones(2, requires_grad=rank == 1)
        stacked(gather(x)).sum().backward()
        assert x.grad.tolist() == [size / divisor] * 2 if rank == 1 else not x.requires_grad

    one = torch.full((1,) * rank, 1.0 + rank, requires_grad=rank == 1)
    assert compat.all_reduce(one).tolist() == [6, [6], [[6]]][rank]
    bit = torch.tensor(1 << rank)
    assert (compat.all_reduce(bit, dist.ReduceOp.BOR), bit) == (7, 1 << rank)


@on_ranks(3, routes=("shm",))
def test_a_smaller_group():
    rank, _ = place()
    group, x = dist.new_group([1, 2]), torch.tensor(1.0 + rank, requires_grad=True)
    if rank:
        y = compat.all_gather_ddp_if_available(x, group, sync_grads=True)
        assert y.tolist() == [2, 3]
        assert torch.autograd.grad((y**2).sum(), x)[0] == 4 * x
        return
    with pytest.warns(UserWarning, match="does not belong"):
        assert (compat.all_gather(x, group), compat.all_reduce(x, group=group)) == ((x,), x)
    with pytest.raises(dc.GroupError, match="not a member"):
        AllGatherGrad.apply(x, group)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:.*should not be instantiated")
@on_ranks(3, routes=("shm",))
def test_the_layers_are_functions_that_can_be_subclassed_and_compiled():
    for layer in (GatherLayer, AllGatherGrad, FullGatherLayer):
        assert issubclass(layer, torch.autograd.Function)

        def backward(ctx, *grads, layer=layer):
            return layer.backward(ctx, *(grad / 4 for grad in grads))

        scaled = type("Scaled", (layer,), {"backward": staticmethod(backward)})
        for alone in (False, True):
            with dist_world.standalone(alone):
                divisor = place()[1] if layer is FullGatherLayer else 1
                check_gather(scaled.apply, 4 * divisor)
                torch.compiler.reset()
                double = torch.compile(lambda x, f=layer: f.apply(2 * x), backend="eager")
                check_gather(lambda x, f=double: f(x / 2), divisor)
