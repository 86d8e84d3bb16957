"""Calls that are not linear, or whose gradient is local, made of linear ones and plain torch."""

from typing import Any

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.lowlevel import Scope, flatten, pin, unflatten, weight_for
from dist_collectives.operations import AllGather, AllReduce, Reduce, Term

from ._derivatives import may_have_derivative
from ._graph import SAME_LEAVES, apply
from ._internals import transforms_active
from ._step import no_result, tensors_in, with_tensors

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
