"""Each collective with its adjoint, which is another of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dist_collectives import ArgumentError, lowlevel
from dist_collectives.lowlevel import Split, flatten, unflatten

from ._compiled import Memo
from ._graph import Site, Step, is_recording


def all_gather(
    x: Any,
    site: Site,
    dim: int = 0,
    stack: bool = False,
    sizes: Sequence[int] | None = None,
    grad: str = "sum",
    splits: Sequence[Split] | None = None,
) -> Any:
    step = Step("all_gather", x, site, mode=grad)
    result, splits = lowlevel.all_gather(
        x, step.scope, dim=dim, stack=stack, sizes=sizes, splits=splits
    )
    stacked = [stack or leaf.ndim == 0 for leaf in step.pick(step.leaves)]
    memo = Memo(grad=grad, splits=step.pick(splits), stacked=stacked)
    return step.record(result, _all_gather_backward, memo)


def _all_gather_backward(grads: list[Tensor], site: Site, memo: Memo) -> list[Tensor]:
    if memo.grad == "local":
        rank = lowlevel.pin(site.scope.group).rank
        parts = [
            g.narrow(dim, sum(sizes[:rank]), sizes[rank])
            for g, (dim, sizes) in zip(grads, memo.splits, strict=True)
        ]
    else:
        parts = reduce_scatter(grads, "sum", site, splits=memo.splits)
    return [
        part.squeeze(split.dim) if stacked else part
        for part, split, stacked in zip(parts, memo.splits, memo.stacked, strict=True)
    ]


def reduce_scatter(
    x: Any,
    op: Any,
    site: Site,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    splits: Sequence[Split] | None = None,
) -> Any:
    step = Step("reduce_scatter", x, site)
    result, splits = lowlevel.reduce_scatter(x, op, step.scope, dim=dim, sizes=sizes, splits=splits)
    return step.record(result, _reduce_scatter_backward, Memo(op, splits=step.pick(splits)))


def _reduce_scatter_backward(grads: list[Tensor], site: Site, memo: Memo) -> Any:
    return all_gather(_divided_if_mean(grads, site, memo), site, splits=memo.splits)


def _divided_if_mean(grads: list[Tensor], site: Site, memo: Memo) -> list[Tensor]:
    return [g / lowlevel.pin(site.scope.group).size for g in grads] if memo.op == "mean" else grads


def all_reduce(x: Any, op: Any, site: Site, grad: str = "sum") -> Any:
    step = Step("all_reduce", x, site, mode=grad)
    result = lowlevel.all_reduce(x, op, step.scope)
    shares = _shares(step, result) if op in ("min", "max") and step.active else []
    return step.record(result, _all_reduce_backward, Memo(op, grad, tensors=shares))


def _all_reduce_backward(grads: list[Tensor], site: Site, memo: Memo) -> list[Tensor]:
    if memo.grad == "local":
        grads = _divided_if_mean(grads, site, memo)
    else:
        grads = all_reduce(grads, "mean" if memo.op == "mean" else "sum", site)
    return [g * memo.tensors[i] for i, g in enumerate(grads)] if memo.tensors else grads


def _shares(step: Step, extremes: Any) -> list[Tensor]:
    """This rank's part in each extreme: ranks that tie share it equally, and a NaN wins."""
    mine, best = step.pick(step.leaves), step.pick(flatten(extremes))
    wins = [(leaf == best[i]) | leaf.isnan() for i, leaf in enumerate(mine)]
    winners = lowlevel.all_reduce(wins, "sum", step.scope)
    return [won.to(mine[i].dtype) / winners[i] for i, won in enumerate(wins)]


def weighted_mean(x: Any, weights: dict[str, Tensor], site: Site, grad: str) -> Any:
    """Made of a sum and plain torch, so that the weight gets its gradient too.

    `weights` has a copy of the weight for each device type of the leaves.
    """
    leaves = flatten(x)
    terms = []
    for leaf in leaves:
        own = weights[leaf.device.type].to(leaf.device)
        exact = not (leaf.is_floating_point() or leaf.is_complex())
        wide = leaf.to(own.dtype if exact else torch.promote_types(leaf.dtype, torch.float32))
        # A rank without samples has a mean of NaN and must not count.
        terms.append(wide.masked_fill((own == 0) & ~wide.isfinite(), 0) * own.to(wide.dtype))
    sums, totals = all_reduce((unflatten(x, terms), weights), "sum", site, grad)
    means = []
    for index, term in enumerate(flatten(sums)):
        mean, leaf = term / totals[term.device.type].to(term.device, term.dtype), leaves[index]
        means.append(mean.to(leaf.dtype) if leaf.is_floating_point() or leaf.is_complex() else mean)
    return unflatten(x, means)


def all_to_all(chunks: Any, site: Site, like: Sequence[Any] | None = None) -> list[Any]:
    # What arrives needs a gradient if it does on the sender, so a leaf that is active in any chunk
    # is active in all of them.
    leaves, size = flatten(chunks), lowlevel.pin(site.scope.group).size
    width = max(len(leaves) // size, 1)
    recording = {index % width for index, leaf in enumerate(leaves) if is_recording(leaf)}
    step = Step(
        "all_to_all", chunks, site, [i for i in range(len(leaves)) if i % width in recording]
    )
    if step.active and isinstance(chunks, (list, tuple)) and len(chunks) == size:
        forms = [[getattr(leaf, "dtype", None) for leaf in flatten(chunk)] for chunk in chunks]
        if any(form != forms[0] for form in forms):
            error = ArgumentError(
                "chunks differ in nesting or dtype. Give them all one form, "
                "with tensors of length 0 where there is nothing to send."
            )
            lowlevel.fail_together("all_to_all", error, site.scope)
    result = lowlevel.all_to_all(chunks, step.scope, like=like)
    # Without a handshake, backward must know the shapes that were sent. These hold no data.
    unchecked = [] if site.scope.check else step.pick(leaves)
    sent = [leaf.new_empty(()).expand(leaf.shape) for leaf in unchecked]
    received: list[Any] = step.record(result, _all_to_all_backward, Memo(tensors=sent))
    return received


def _all_to_all_backward(grads: list[Tensor], site: Site, memo: Memo) -> list[Tensor]:
    size = lowlevel.pin(site.scope.group).size
    due = None if site.scope.check else _by_rank(list(memo.tensors), size)
    return flatten(all_to_all(_by_rank(grads, size), site, due))


def _by_rank(tensors: list[Tensor], size: int) -> list[list[Tensor]]:
    width = len(tensors) // size
    return [tensors[rank * width : (rank + 1) * width] for rank in range(size)]


def ring_shift(x: Any, shift: int, site: Site) -> Any:
    step = Step("ring_shift", x, site)
    result = lowlevel.ring_shift(x, shift, step.scope)
    return step.record(result, lambda grads, site, _: ring_shift(grads, -shift, site), Memo())


def broadcast(x: Any, src: int | None, group_src: int | None, site: Site) -> Any:
    step = Step("broadcast", x, site, active=[])
    if not torch.is_grad_enabled():
        step.add_tag("no_grad")
    # The source decides what records, so the other ranks need not know.
    result, step.active, is_source = lowlevel.broadcast(x, step.scope, src, group_src)
    inputs = step.pick(step.leaves) if step.leaves else []
    connected = any(map(is_recording, inputs))

    def adjoint(grads: list[Tensor], site: Site, _: Memo) -> Sequence[Tensor | None]:
        totals = all_reduce(grads, "sum", site)
        if is_source or not connected:
            return totals if is_source else [None]
        # Zeros that stay in the graph, so that this rank joins a second derivative.
        return [total.masked_fill(total.new_ones((), dtype=torch.bool), 0) for total in totals]

    stand_in = [torch.empty(0, requires_grad=True)]  # autograd makes no node without an input
    return step.record(result, adjoint, Memo(), inputs if connected else stand_in)
