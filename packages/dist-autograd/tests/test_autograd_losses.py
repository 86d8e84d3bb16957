"""The tiled losses against their textbook formulas on one process."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import dist_autograd as da
from dist_autograd import losses
from dist_autograd._losses import kernels
from routes import on_ranks, place


def clip(a, b, scale):
    logits, pairs = scale * a @ b.T, torch.arange(len(a))
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


def siglip(a, b, scale, bias):
    signs = 2 * torch.eye(len(a)) - 1
    return -F.logsigmoid(signs * (scale * a @ b.T + bias)).sum() / len(a)


def nt_xent(a, b, temperature):
    z = torch.cat([a, b])
    logits = (z @ z.T / temperature).masked_fill(torch.eye(len(z), dtype=torch.bool), -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(z)).roll(len(a)))


# Each with ordinary knobs, and with a scale of 100.
LOSSES = [
    (losses.clip_loss, clip, [5.0], [100.0]),
    (losses.siglip_loss, siglip, [5.0, -2.0], [100.0, -10.0]),
    (losses.nt_xent_loss, nt_xent, [0.3], [0.01]),
]


def compare(ours, textbook, knobs, lengths, normalize=True, group=None, dtype=torch.float64):
    rank, size = place(group)
    torch.manual_seed(0)
    a, b = (torch.randn(sum(lengths), 5).to(dtype).double().requires_grad_() for _ in "ab")
    exact = [torch.tensor(knob, dtype=torch.float64, requires_grad=True) for knob in knobs]
    expected = textbook(*(F.normalize(x) if normalize else x for x in (a, b)), *exact)
    grads = torch.autograd.grad(expected, [a, b, *exact])

    mine = [x.detach().split(lengths)[rank].to(dtype).requires_grad_() for x in (a, b)]
    options = {"normalize": normalize, "group": group}
    got = ours(*mine, *exact, **options)
    assert got.dtype == torch.promote_types(dtype, torch.float32)
    close = (
        {"rtol": 1e-10, "atol": 1e-10} if dtype == torch.float64 else {"rtol": 1e-4, "atol": 1e-4}
    )
    assert_close(got.double(), expected, **close)
    assert_close(ours(*mine, *knobs, **options), got)
    got = torch.autograd.grad(got, mine + exact)
    assert_close(got[2:], grads[2:], **close)
    if dtype.itemsize == 2:
        close = {"rtol": 1e-2, "atol": 1e-3}
    for own, whole in zip(got[:2], grads, strict=False):
        assert_close(own.double() / size, whole.split(lengths)[rank], **close)


@on_ranks(1, 2, 3, 4)
def test_values_and_gradients():
    rank, size = place()
    pair = dist.new_group([1, 2]) if size > 2 else None
    for ours, textbook, knobs, large in LOSSES:
        with mock.patch.multiple(kernels, _CPU_SIDE=4, _DEVICE_SIDE=4):
            compare(ours, textbook, knobs, [[9, 0, 5, 1][r % 4] for r in range(size)])
            compare(ours, textbook, large, [r + 2 for r in range(size)], normalize=False)
        compare(ours, textbook, knobs, [0] * (size - 1) + [1])
        if size > 2 and rank in (1, 2):
            compare(ours, textbook, knobs, [2, 3], group=pair)


@on_ranks(3)
def test_low_precision_at_a_scale_of_100():
    for ours, textbook, _, large in LOSSES:
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            with torch.autocast(torch.get_default_device().type, torch.bfloat16):
                compare(ours, textbook, large, [6, 1, 4], dtype=dtype)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.slow
@pytest.mark.parametrize(("ours", "knobs"), [(row[0], row[2]) for row in LOSSES])
def test_no_tensor_is_larger_than_a_tile_and_none_is_kept(ours, knobs):
    a, b = (torch.randn(2100, 4, requires_grad=True) for _ in "ab")
    saved = []
    keep = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with LargestTensor() as largest, keep:
        ours(a, b, *knobs).backward()
    assert largest.elements == kernels._CPU_SIDE**2
    assert sum(x.numel() for x in saved) < 20 * a.numel()


@pytest.mark.parametrize(("ours", "textbook", "knobs"), [row[:3] for row in LOSSES])
def test_any_input_alone_gets_its_gradient(ours, textbook, knobs):
    torch.manual_seed(0)
    values = [*torch.randn(2, 6, 3).double(), *torch.tensor(knobs).double()]
    values[0][1], values[1][2] = 0, 1e-14  # too short to be normalised
    for wanted in range(len(values)):
        inputs = [x.clone().requires_grad_(i == wanted) for i, x in enumerate(values)]
        expected = textbook(*map(F.normalize, inputs[:2]), *inputs[2:])
        expected, got = torch.autograd.grad(3 * expected, inputs[wanted]), 3 * ours(*inputs)
        for _ in range(2):  # the kept tile must survive a backward
            assert_close(torch.autograd.grad(got, inputs[wanted], retain_graph=True), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@on_ranks(3, routes=["shm", "cuda_mixed"])
def test_half_precision_products(dtype):
    rank, _ = place()
    torch.manual_seed(0)
    a, noise = torch.randn(2, 60, 32)
    for ours, _, knobs, large in LOSSES:
        # Close pairs have probabilities near 1, whose gradients half precision would round away.
        for b, settings, side in [
            (noise, knobs, 6144),
            (a + 0.1 * noise, [3 * knobs[0], *large[1:]], 8),
        ]:
            inputs = [x.split([25, 0, 35])[rank].clone() for x in (a, b)]
            inputs = [x.requires_grad_() for x in (*inputs, *map(torch.tensor, settings))]
            results = []
            for products in (None, dtype):
                with mock.patch.multiple(kernels, _CPU_SIDE=side, _DEVICE_SIDE=side):
                    loss = ours(*inputs, dtype=products)
                    results.append([loss, *torch.autograd.grad(loss, inputs)])
            assert results[1][0].dtype == torch.float32
            assert results[1][0] != results[0][0]
            for exact, got in zip(*results, strict=True):
                assert (got - exact).norm() <= 8 * torch.finfo(dtype).eps * exact.norm()


@on_ranks(3)
def test_refusals():
    rank = place()[0] % 2
    x = torch.randn(3, 2, requires_grad=True)
    halves = [torch.float16, torch.bfloat16]
    for call, kind, message in [
        (lambda: losses.clip_loss(x, x[:2], 1.0), da.ArgumentError, "one row of b"),
        (lambda: losses.clip_loss(x[0], x[0], 1.0), da.ArgumentError, r"\(rows, features\)"),
        (lambda: losses.clip_loss(x, x, 1.0, dtype=torch.int8), da.ArgumentError, "torch.bfloat16"),
        (lambda: losses.clip_loss(x, x, 1.0, dtype=halves[rank]), da.MismatchError, "bfloat16"),
        (
            lambda: losses.clip_loss(x, [x, x.detach()][rank], 1.0),
            da.MismatchError,
            "requires_grad",
        ),
        (lambda: losses.clip_loss(x, x, [1.0, x[0, 0]][rank]), da.MismatchError, "scale=1.0"),
        (lambda: losses.nt_xent_loss(x, x, 0), da.ArgumentError, "positive"),
        (lambda: losses.clip_loss(x[:0], x[:0], 1.0), da.ArgumentError, "No rank has any rows"),
        (lambda: losses.clip_loss(x, x[rank:], 1.0), da.MismatchError, "one row of b"),
        (lambda: losses.clip_loss(x, x, 1.0 + rank), da.MismatchError, "scale=2.0"),
        (
            lambda: torch.autograd.grad(losses.clip_loss(x, x, 1.0), x, create_graph=True),
            da.ArgumentError,
            "no second derivative",
        ),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert losses.clip_loss(x, x, 1.0).isfinite()


@on_ranks(3, routes=["shm", "cuda_mixed"])
def test_extreme_logits():
    rank, _ = place()
    mine = torch.eye(5).split([2, 0, 3])[rank].requires_grad_()
    for scale in (99.7, 12345.6, 1e12):
        loss = losses.clip_loss(mine, mine, scale)
        assert 0 <= loss < 1e-6
        assert torch.autograd.grad(loss, mine)[0].abs().sum() < 1e-6
        assert_close(losses.clip_loss(mine, -mine, scale), torch.tensor(scale + math.log(4)))
    for ours, _, knobs, _ in LOSSES:
        for bad in (torch.nan, torch.inf):  # a GradScaler must see it on every rank
            broken = mine * (bad if rank == 2 else 1)
            assert not ours(broken, mine, *knobs, normalize=False).isfinite()
