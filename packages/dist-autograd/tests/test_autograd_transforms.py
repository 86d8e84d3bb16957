"""torch.func and forward mode through each collective, against one process that plays all ranks.

A transform on each rank equals that transform of all ranks' inputs at once, where gradients are
those of the sum of the ranks' losses.
"""

import random

import pytest
import torch
from collective_cases import CASES
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

import dist_autograd as da
import dist_collectives as dc
from full_run import FULL
from routes import on_ranks, place

# Forward mode loads rules that torch wrote with its own deprecated tools.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch"
)


def scalar(function, ranks):
    def loss(xs):
        pairs = zip(function(xs), ranks, strict=True)
        return sum(((rank + 1) * y).sin().sum() * (1 + y.sum()) for y, rank in pairs)

    return loss


def directions(xs):
    return [x.detach().cos() for x in xs]


def batches(xs, dim):
    return [torch.stack([x, x.sin(), 2 - x], dim) for x in xs]


def duals(function, xs, ranks):
    with forward_ad.dual_level():
        ys = function(list(map(forward_ad.make_dual, xs, directions(xs))))
        return [forward_ad.unpack_dual(y).tangent for y in ys]


def then_backward(function, xs, ranks):
    xs = [x.requires_grad_() for x in batches(xs, 0)]
    total = sum(g.square().sum() for g in vmap(grad(scalar(function, ranks)))(xs))
    return list(torch.autograd.grad(total, xs, materialize_grads=True))


def tangent(function):
    return lambda xs: jvp(function, (xs,), (directions(xs),))[1]


def pulled_back(function, xs, ranks):
    ys, pull = vjp(function, xs)
    return vmap(pull)(batches(ys, 0))[0]


# `f` maps a list with one tensor for each of `ranks` to another, and so does each transform.
TRANSFORMS = {
    "grad": lambda f, xs, ranks: grad(scalar(f, ranks))(xs),
    "jvp": lambda f, xs, ranks: tangent(f)(xs),
    "forward mode": duals,
    "vmap": lambda f, xs, ranks: vmap(f)(batches(xs, 0)),
    "vmap of the last dim": lambda f, xs, ranks: vmap(f, -1)(batches(xs, -1)),
    "vmap of vmap": lambda f, xs, ranks: vmap(vmap(f, -1))(batches(batches(xs, -1), 0)),
    "vmap of grad": lambda f, xs, ranks: vmap(grad(scalar(f, ranks)))(batches(xs, 0)),
    "vmap of jvp": lambda f, xs, ranks: vmap(tangent(f))(batches(xs, 0)),
    "vmap of vjp": pulled_back,
    "grad of vmap": lambda f, xs, ranks: grad(scalar(vmap(f), ranks))(batches(xs, 0)),
    "grad of grad": lambda f, xs, ranks: grad(scalar(grad(scalar(f, ranks)), ranks))(xs),
    "grad of jvp": lambda f, xs, ranks: grad(scalar(tangent(f), ranks))(xs),
    "jvp of grad": lambda f, xs, ranks: tangent(grad(scalar(f, ranks)))(xs),
    "jvp of vmap": lambda f, xs, ranks: tangent(vmap(f))(batches(xs, 0)),
    "jvp of jvp": lambda f, xs, ranks: tangent(tangent(f))(xs),
    "backward of vmap of grad": then_backward,
}
FORWARD = [name for name in TRANSFORMS if "jvp" in name or "forward" in name]


def compare(case, seed, names=TRANSFORMS):
    rng, (rank, size) = random.Random(seed), place()
    shapes, call, alone = case(rng, rank, size, {"group": None, "check": seed % 3 > 0})
    torch.manual_seed(seed)
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]

    def mine(xs):
        constant = torch.ones(shapes[rank], dtype=torch.float64)
        return [call({"a": xs[0].sin(), "frozen": constant})["a"]]

    def everyones(xs):
        return list(alone([x.sin() for x in xs]))

    for name in names:
        transform = TRANSFORMS[name]
        expected = transform(everyones, inputs, range(size))[rank]
        (got,) = transform(mine, [inputs[rank]], [rank])
        assert_close(got, expected, rtol=1e-9, atol=1e-9, msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.parametrize("case", CASES)
def test_without_a_group(case):
    compare(case, 1)


def compare_all(names):
    for index, case in enumerate(CASES):
        for seed in (3 * index, 3 * index + 1):  # unchecked, and checked
            compare(case, seed, names)


@pytest.mark.slow
@pytest.mark.versions
@on_ranks(3, routes=["shm"] + ["cuda_nccl"] * FULL)
def test_backward_mode_and_vmap():
    compare_all([name for name in TRANSFORMS if name not in FORWARD])


@pytest.mark.slow
@on_ranks(3, routes=["shm", "cuda_nccl"], lacking="forward mode")
def test_forward_mode():
    compare_all(FORWARD)


@on_ranks(3, routes=["shm"])
def test_a_jacobian_over_equal_shapes_moves_all_ranks_inputs_together():
    rank, size = place()
    shared = torch.tensor([0.3, 0.5], dtype=torch.float64)

    def mine(w):
        return da.all_gather((w * (rank + 1)).sin()).cumsum(0)

    def everyones(w):
        return torch.cat([(w * (r + 1)).sin() for r in range(size)]).cumsum(0)

    expected = jacrev(everyones)(shared)
    assert_close(jacfwd(mine)(shared), expected)
    assert_close(dc.all_reduce(jacrev(mine)(shared), "mean"), expected)
    got = hessian(lambda w: mine(w).prod())(shared)
    assert_close(dc.all_reduce(got, "mean"), hessian(lambda w: everyones(w).prod())(shared))


@on_ranks(3, routes=["shm"])
def test_what_has_no_meaning_is_refused_on_every_rank():
    rank = place()[0] % 2
    ragged, one = torch.ones(rank + 1), torch.ones(2)
    for call, message in [
        (lambda: jacfwd(da.all_gather)(ragged), "Jacobian has no meaning"),
        (lambda: jacrev(da.ring_shift)(ragged), "Jacobian has no meaning"),
        (lambda: hessian(lambda x: da.all_gather(x).prod())(ragged), "Jacobian has no meaning"),
        (lambda: vmap(lambda x: da.all_reduce(x, check=False))(ragged), "same length"),
        (lambda: vmap(lambda x: da.all_reduce([x, one[0]][:: 1 - 2 * rank]))(one), "same leaves"),
        (lambda: jvp(lambda x: x * da.all_reduce([x, one][rank]), (one,), (one,)), "tangent"),
        (lambda: grad(lambda x: da.all_reduce([x, one][rank]).sum())(one), "require gradients"),
        (lambda: grad(lambda x: da.broadcast([x, None][rank]).sum())(one), "every rank"),
    ]:
        with pytest.raises(da.MismatchError, match=message):
            call()
    for call, message in [
        (lambda: grad(lambda x: dc.all_reduce(x).sum())(one), "dist_autograd"),
        (lambda: vmap(dc.all_reduce)(one), "dist_autograd"),
        (lambda: grad(lambda x: da.losses.clip_loss(x, x, 1))(one[None]), "plain torch"),
    ]:
        with pytest.raises(da.ArgumentError, match=message):
            call()
    assert grad(lambda x: x * dc.all_reduce(3) * dc.all_reduce(one)[0])(one[0]) == 27
