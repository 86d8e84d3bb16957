"""Estimate a loss's time on an H100, without one: trace it on the meta device and price each step.

An operator takes as long as its arithmetic or its memory traffic, whichever is longer, plus a
launch. Collectives are replaced by stand-ins of the right shapes, each priced as one local copy, so
the links between GPUs are left out. These are estimates, not measurements.
"""

import contextlib
import importlib
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from losses import open_clip_loss
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dist_autograd import losses
from dist_autograd._losses import contrastive, kernels
from dist_collectives.operations import AllGather, Axis, Outcome, ReduceScatter

FEATURES = 768
FLOPS = {torch.float32: 50e12, torch.bfloat16: 700e12}
BYTES_PER_SECOND = 2.8e12
LAUNCH_SECONDS = 8e-6

aten = torch.ops.aten
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}
_PRODUCTS = {aten.mm, aten.addmm, aten.addmm_}
# These overwrite their first argument without reading it, or read only its shape.
_IGNORE_FIRST = {aten.copy_, aten.fill_, aten.zero_, aten.new_zeros, aten.zeros_like}


class Estimate(NamedTuple):
    work: float  # seconds of arithmetic and memory traffic
    launches: int

    @property
    def seconds(self) -> float:
        return self.work + self.launches * LAUNCH_SECONDS


def _bytes(values) -> int:
    """A broadcast dim is read once."""
    total = 0
    for x in tree_leaves(values):
        if isinstance(x, torch.Tensor):
            lengths = (n for n, step in zip(x.shape, x.stride(), strict=True) if step)
            total += x.itemsize * torch.Size(lengths).numel()
    return total


class Prices(TorchDispatchMode):
    work, launches = 0.0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        op = func.overloadpacket
        if func.is_view or op in _FREE:
            return result
        read = args[1:] if op in _IGNORE_FIRST else args
        if op in (aten.nll_loss_forward, aten.nll_loss_backward):  # they read one entry per row
            read = [x for x in args if getattr(x, "ndim", 0) < 2]
        seconds = (_bytes(read) + _bytes(result)) / BYTES_PER_SECOND
        if op in _PRODUCTS:
            x, y = args[-2:]
            seconds = max(seconds, 2 * x.numel() * y.shape[1] / FLOPS[x.dtype])
        self.work += seconds
        self.launches += 1
        return result


class Autocast(TorchFunctionMode):
    """The two rules of CUDA's bfloat16 autocast that matter here. It ignores meta tensors."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("matmul", "__matmul__", "mm", "linear"):
            args = tree_map_only(torch.Tensor, torch.Tensor.bfloat16, args)
        elif func is F.cross_entropy:
            args = (args[0].float(), *args[1:])
        return func(*args, **(kwargs or {}))


def _gathered(x, ranks):
    return x.repeat(ranks, 1)


def _scattered(x, ranks):
    return x[: len(x) // ranks].clone()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ranks):
        ctx.ranks = ranks
        return _gathered(x, ranks)

    @staticmethod
    def backward(ctx, grad):
        return _scattered(grad, ctx.ranks), None


@contextlib.contextmanager
def _pretend_ranks(ranks):
    def run(operation, x, scope, terms=()):
        if isinstance(operation, AllGather):
            return Outcome(_gathered(x, ranks), axes=[Axis(0, [len(x)] * ranks)])
        if isinstance(operation, ReduceScatter):
            return Outcome(_scattered(x, ranks))
        return Outcome(tree_map_only(torch.Tensor, lambda leaf: leaf.clone().mul_(1), x))

    with (
        mock.patch.object(contrastive, "run", run),
        mock.patch.object(kernels, "all_reduce_", lambda x, op, **scope: x.mul_(1)),
        mock.patch.object(
            importlib.import_module("open_clip.loss"),
            "_all_gather_with_grad",
            lambda x: _Gather.apply(x, ranks),
        ),
    ):
        yield


def _estimate(loss_of, rows: int) -> Estimate:
    shapes = [(rows, FEATURES), (rows, FEATURES), ()]
    inputs = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    loss_of(*inputs)  # so that open_clip has its labels
    with Prices() as prices:
        torch.autograd.grad(loss_of(*inputs), inputs)
    return Estimate(prices.work, prices.launches)


def beside_open_clip(rows: int, batch: int) -> dict[str, Estimate]:
    """Forward and backward from raw float32 features, with a learnable scale, on one rank."""
    warnings.simplefilter("ignore")
    ranks = batch // rows
    peer = open_clip_loss(rank=0, size=ranks)

    def open_clip(a, b, scale):
        with Autocast():
            return peer(F.normalize(a), F.normalize(b), scale)

    contenders = {
        "clip_loss": losses.clip_loss,
        "clip_loss, bfloat16": lambda *inputs: losses.clip_loss(*inputs, dtype=torch.bfloat16),
        "open_clip, autocast": open_clip,
    }
    with _pretend_ranks(ranks):
        return {name: _estimate(loss_of, rows) for name, loss_of in contenders.items()}
