"""The mean over all ranks' rows, from each rank's total and count."""

from typing import Any

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.lowlevel import Group, Scope, Timeout, weight_for
from dist_collectives.operations import AllReduce

from ._graph import Tag, apply, call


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

    Returns:
        The same on every rank. If no rank counts anything it is NaN with a gradient of 0, as in
        torch's `cross_entropy`.

    Examples:
        >>> losses = torch.tensor([[1.0, 2.0, 6.0], []][rank], requires_grad=True)
        >>> global_mean(losses.sum(), len(losses)).item()
        3.0
    """
    mean: Tensor = call("global_mean", Scope(group, timeout, check, tag), _mean, total, count)
    return mean


def _mean(scope: Scope, total: Any, count: Any) -> Tensor:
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
