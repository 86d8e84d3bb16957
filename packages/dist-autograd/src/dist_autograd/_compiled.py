"""The autograd node under torch.compile: an operator whose backward is told by plain data.

Dynamo can trace an autograd Function instead, but in torch 2.6 it then mixes up what backward
captures when shapes are dynamic, and gives wrong gradients without an error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dist_world
from dist_collectives.lowlevel import Pinned, Scope, Split


class Memo(NamedTuple):
    """What a backward needs to know about its forward, with one entry per leaf in each list."""

    op: str = "sum"
    grad: str = "sum"
    splits: Sequence[Split] = ()
    stacked: Sequence[int] = ()
    tensors: Sequence[Tensor] = ()


@torch.library.custom_op(
    "dist_autograd::link",
    mutates_args=(),
    schema="(Tensor[] inputs, Tensor[] outputs, Tensor[] tensors, SymInt[] numbers, str backward,"
    " str op, str grad, str group, float? timeout) -> Tensor[]",
)
def _link(inputs: list[Tensor], outputs: list[Tensor], *memo: object) -> list[Tensor]:
    return [output.clone() for output in outputs]


@_link.register_fake
def _(inputs: list[Tensor], outputs: list[Tensor], *memo: object) -> list[Tensor]:
    return [output.clone() for output in outputs]


def link(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    backward: str,
    memo: Memo,
    group: Pinned,
    scope: Scope,
) -> list[Tensor]:
    """`outputs`, whose gradients go to `inputs` through the function of `_adjoints` so named."""
    numbers = [group.rank, group.size]
    for index, split in enumerate(memo.splits):
        numbers += [int(memo.stacked[index]) if memo.stacked else 0, split.dim, *split.sizes]
    timeout = dist_world.timeout_seconds(scope.timeout)
    tensors = [list(inputs), list(outputs), list(memo.tensors)]
    linked: list[Tensor] = _link(
        *tensors, numbers, backward, memo.op, memo.grad, group.compiled, timeout
    )
    return linked


def _remember(ctx: Any, inputs: Any, output: object) -> None:
    ctx.save_for_backward(*inputs[2])
    ctx.data = inputs[3:]


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    from . import _adjoints, _graph  # they import this module

    (rank, size, *numbers), backward, op, grad, group, timeout = ctx.data
    rows = [numbers[start : start + 2 + size] for start in range(0, len(numbers), 2 + size)]
    splits, stacked = [Split(row[1], row[2:]) for row in rows], [row[0] for row in rows]
    memo = Memo(op, grad, splits, stacked, ctx.saved_tensors)
    site = _graph.Site(Scope(Pinned(None, rank, size, group), timeout, check=False))
    results = getattr(_adjoints, backward)(list(grads), site, memo)
    return list(results), [None] * len(grads), [None] * len(memo.tensors), *[None] * 6


_link.register_autograd(_backward, setup_context=_remember)
