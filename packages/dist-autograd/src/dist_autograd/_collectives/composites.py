"""Calls that are not linear, or whose gradient is local, made of linear ones and plain torch."""

from typing import Any

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.operations import (
    AllGather,
    AllReduce,
    Group,
    Reduce,
    Scope,
    Term,
    Timeout,
    flatten,
    pin,
    unflatten,
    weight_for,
)

from .._graph.node import Tag, apply, call
from .._graph.step import SAME_LEAVES, may_have_derivative, no_result
from .._internals import transforms_active
from .._nestings import tensors_in, with_tensors, without_dtensors

_LOCAL = (Term("grad", "local", "Pass the same grad= on every rank."),)
_DERIVATIVES = (Term("derivatives", None, SAME_LEAVES["requires_grad"]),)


def _detached(x: Any) -> Any:
    return with_tensors(x, [tensor.detach() for tensor in tensors_in(x)])


def _with_value(tensor: Tensor, value: Tensor) -> Tensor:
    """`value`, with the derivatives of `tensor`. Adding a difference would turn inf into NaN."""
    result = tensor.clone(memory_format=torch.contiguous_format)
    result.detach().copy_(value)
    return result


def local_gather(operation: AllGather, x: Any, scope: Scope) -> Any:
    """The gather without gradients, with this rank's part written over it again."""
    outcome = apply(operation, _detached(x), scope, _LOCAL)
    rank, wholes = pin(scope.group).rank, iter(tensors_in(outcome.result))
    for index, leaf in enumerate(flatten(x)):
        whole = next(wholes) if isinstance(leaf, Tensor) else None
        if whole is not None and may_have_derivative(leaf):
            dim, sizes, is_new = outcome.axes[index]
            part = leaf.unsqueeze(dim) if is_new else leaf
            for axis, length in enumerate(part.shape):
                whole = whole.narrow(axis, sum(sizes[:rank]) if axis == dim else 0, length)
            whole.copy_(part)
    return outcome.result


def reduction(
    operation: AllReduce | Reduce, x: Any, scope: Scope, grad: str, terms: tuple[Term, ...] = ()
) -> Any:
    """`operation.op` is the name of one."""
    if operation.op in ("min", "max"):
        return _extreme(operation, x, scope, grad)
    if grad == "sum":
        return apply(operation, x, scope, terms).result
    totals = flatten(apply(operation, _detached(x), scope, _LOCAL + terms).result)
    for index, leaf in enumerate(flatten(x)):
        if may_have_derivative(leaf):
            share = leaf / pin(scope.group).size if operation.op == "mean" else leaf
            totals[index] = _with_value(share, totals[index])
    return unflatten(x, totals)


def _extreme(operation: AllReduce | Reduce, x: Any, scope: Scope, grad: str) -> Any:
    """Its derivative is that of the mean over the ranks that hold the extreme. A NaN wins."""
    leaves = flatten(x)
    active = [index for index, leaf in enumerate(leaves) if may_have_derivative(leaf)]
    if not active:
        return apply(operation, x, scope).result
    term = Term("requires_grad", tuple(active), SAME_LEAVES["requires_grad"], True)
    best = flatten(apply(AllReduce(op=operation.op), _detached(x), scope, (term,)).result)
    wins = [(leaves[index] == best[index]) | leaves[index].isnan() for index in active]
    winning = [leaves[index].masked_fill(~wins[i], 0) for i, index in enumerate(active)]
    summed: AllReduce | Reduce = AllReduce(op="sum")
    if isinstance(operation, Reduce):
        summed = Reduce("sum", operation.dst, operation.group_dst)
    sums, counts = reduction(summed, (winning, wins), scope, grad)
    if sums[0].ndim > winning[0].ndim:  # this rank is not the destination
        best = [no_result(leaf) for leaf in best]
    for i, index in enumerate(active):
        best[index] = _with_value(sums[i] / counts[i], best[index])
    return unflatten(x, best)


def weighted_mean(x: Any, op: Any, weight: Any, scope: Scope, grad: str) -> Any:
    """Made of a sum and plain torch, so that the weight gets its gradient too."""
    leaves = flatten(x)
    if not (transforms_active() or any(map(may_have_derivative, [*leaves, weight]))):
        return apply(AllReduce(op=op, weight=weight), x, scope).result
    if not all(isinstance(leaf, Tensor) and leaf.layout is torch.strided for leaf in leaves):
        raise ArgumentError(
            "x holds more than dense tensors, beside some with gradients. Call .to_dense() on "
            "sparse ones, and average numbers and arrays in a call of their own."
        )
    by_place: dict[str, list[Tensor]] = {} if leaves else {"cpu": []}
    for leaf in leaves:
        by_place.setdefault(leaf.device.type, []).append(leaf)
    # The terms are scaled by powers of two, or they could overflow where the mean does not.
    headroom = 0.5 ** (pin(scope.group).size - 1).bit_length()
    weights = {place: weight_for(weight, op, group) * headroom for place, group in by_place.items()}
    totals = reduction(AllReduce(op="sum"), weights, scope, grad, _DERIVATIVES)
    for place, total in totals.items():
        exponent = total.detach().clamp_min(torch.finfo(total.dtype).tiny).log2().floor()
        scale = (-1 - exponent).exp2()
        weights[place], totals[place] = weights[place] * scale, total * scale
    terms = []
    for leaf in leaves:
        own = weights[leaf.device.type].to(leaf.device)
        exact = not (leaf.is_floating_point() or leaf.is_complex())
        wide = leaf.to(own.dtype if exact else torch.promote_types(leaf.dtype, torch.float32))
        # A rank without samples has a mean of NaN and must not count.
        terms.append(wide.masked_fill((own == 0) & ~wide.isfinite(), 0) * own.to(wide.dtype))
    sums = reduction(AllReduce(op="sum"), unflatten(x, terms), scope, grad)
    means = []
    for index, term in enumerate(flatten(sums)):
        mean, leaf = term / totals[term.device.type].to(term.device, term.dtype), leaves[index]
        means.append(mean.to(leaf.dtype) if leaf.is_floating_point() or leaf.is_complex() else mean)
    return unflatten(x, means)


def global_mean(
    total: Tensor | float,
    count: Tensor | float,
    *,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> Tensor:
    """The sum of the ranks' totals over the sum of their counts. A rank's count may be 0.

    To accumulate gradients, call it for each micro-batch, with that micro-batch's total and the
    count of all this rank's micro-batches. The results add up to the mean of the whole step.

    Args:
        total: The sum of this rank's terms, such as a loss with `reduction="sum"`.
        count: Their number, such as `mask.sum()`: one for all of `total`, or one for each element.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Returns:
        The same on every rank. If no rank counts anything it is NaN with a gradient of 0, as in
        torch's `cross_entropy`.

    Examples:
        >>> losses = torch.tensor([[1.0, 2.0, 6.0], []][rank], requires_grad=True)
        >>> global_mean(losses.sum(), len(losses)).item()
        rank 0: 3.0
        rank 1: 3.0
    """
    mean: Tensor = call("global_mean", Scope(group, timeout, check, tag), _mean, total, count)
    return mean


def _mean(scope: Scope, total: Any, count: Any) -> Tensor:
    total, count = without_dtensors("total", total), without_dtensors("count", count)
    if isinstance(total, (int, float)):
        like = [count] if isinstance(count, Tensor) else []
        total = torch.full_like(weight_for(0, "mean", like), total)
    if not isinstance(total, Tensor):
        raise ArgumentError(
            f"total is a {type(total).__name__}. Pass a tensor, such as loss.sum()."
        )
    counts = _counts(count, total)
    is_inexact = total.is_floating_point() or total.is_complex()
    dtype = total.dtype if is_inexact else counts.dtype
    wide = torch.promote_types(dtype, torch.float32)  # a count soon overflows float16
    total, counts = apply(AllReduce(op="sum"), (total.to(wide), counts.to(wide)), scope).result
    nothing = counts == 0
    mean: Tensor = (total / counts.masked_fill(nothing, 1)).masked_fill(nothing, torch.nan)
    return mean.to(dtype)


def _counts(count: Any, total: Tensor) -> Tensor:
    """`count` beside `total`, in the widest dtype of its device."""
    if isinstance(count, Tensor) and count.numel() != 1:
        if count.shape != total.shape:
            raise ArgumentError(
                f"count has the shape {list(count.shape)}, and total {list(total.shape)}. "
                "Pass one count, such as mask.sum(), or one for each element of total."
            )
        return count.to(weight_for(0, "mean", [total]))
    try:
        return weight_for(count, "mean", [total])
    except ArgumentError:
        raise ArgumentError(
            f"count={count!r} is not a count. Pass a finite number, 0 or more, such as mask.sum()."
        ) from None
