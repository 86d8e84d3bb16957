"""The autograd node of the losses: gather the features, go through the tiles, and back again.

It is one node, from the raw features to the loss, so that a GPU gets few kernels to launch.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from dist_collectives import ArgumentError
from dist_collectives.lowlevel import Pinned, Scope
from dist_collectives.operations import AllGather, AllReduce, Term, run, together

from ._graph import Backward
from ._kernels import Kernel, reduce_in_place
from ._tiles import Tile, backpropagate, is_one_tile, tiles

_SHORTEST_ROW = 1e-12  # as in torch.nn.functional.normalize

Knob = Tensor | float


class Loss(NamedTuple):
    """What tells one loss from another."""

    name: str
    # From this rank's rows, its first column, the number of columns, and the bias.
    kernel: Callable[[Tensor, int, int, Knob], Kernel]
    terms_per_column: int = 1
    mixes_sides: bool = False  # rows and columns are both `a` and `b`, not `a` against `b`
    has_temperature: bool = False  # the scale is given as its reciprocal


class Settings(NamedTuple):
    """A call's checked arguments, apart from those that can have a gradient."""

    loss: Loss
    normalize: bool
    products: torch.dtype
    sums: torch.dtype
    scope: Scope
    group: Pinned
    terms: Sequence[Term]


class Contrastive(Function):
    """Knobs that are tensors are 0-d, of the dtype of the sums, and on the CPU or beside `a`."""

    @staticmethod
    def forward(
        ctx: Any, settings: Settings, a: Tensor, b: Tensor, scale: Knob, bias: Knob
    ) -> Tensor:
        loss, scope = settings.loss, settings.scope
        with _no_autocast(a):
            pair = a.new_empty((2, *a.shape), dtype=settings.sums)
            pair[0].copy_(a)
            pair[1].copy_(b)
            norms = None
            if settings.normalize:
                norms = torch.linalg.vector_norm(pair, dim=2, keepdim=True)
                pair.div_(norms.clamp_min_(_SHORTEST_ROW))
            rows, own_columns = _sides(pair, loss)
            gathered = run(AllGather(), own_columns.to(settings.products), scope, settings.terms)
            columns = gathered.result
            if not len(columns):
                raise ArgumentError("No rank has any rows, so there is no loss. Skip this batch.")
            if isinstance(scale, Tensor) or isinstance(bias, Tensor):
                scale, bias = _mean_of_copies([scale, bias], scope)
            scale = 1 / scale if loss.has_temperature else scale

            start = sum(gathered.axes[0].sizes[: settings.group.rank])
            kernel = loss.kernel(rows, start, len(columns), bias)
            # The ranks meet again for the total, so running out of memory need not end the group.
            total, kept = together(loss.name, scope, _total, kernel, rows, columns, scale, scope)
            ctx.settings, ctx.kernel, ctx.scale = settings, kernel, scale
            ctx.scatter = AllGather(axes=gathered.axes).transpose()
            ctx.calls = Backward(loss.name, gathered.number, settings.group, scope)
            ctx.save_for_backward(pair, norms, columns, kept)
            return total / (loss.terms_per_column * len(columns))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with _no_autocast(grad):
            return None, *together(ctx.calls.name, ctx.calls.scope, _gradients, ctx, grad)


def _total(
    kernel: Kernel, rows: Tensor, columns: Tensor, scale: Knob, scope: Scope
) -> tuple[Tensor, Tensor | None]:
    """The sum of all ranks' terms, and the logits if they are only one tile."""
    kept = None
    for logits in map(kernel.prepare, tiles(rows, columns, scale)):
        kernel.add(logits)
        kept = logits.values if is_one_tile(rows, columns) else None
    return kernel.total(scope), kept


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """Of `a`, `b`, the scale and the bias."""
    if torch.is_grad_enabled():
        raise ArgumentError(
            "The tiled losses have no second derivative, so they refuse create_graph=True. "
            "Write the loss in plain torch over dist_autograd.all_gather, which has one."
        )
    pair, norms, columns, kept = ctx.saved_tensors
    loss, scale, wanted = ctx.settings.loss, ctx.scale, ctx.needs_input_grad[1:]
    d_pair, totals = _gradients_of_total(ctx, grad, pair, columns, kept)
    factor = totals[0] / (loss.terms_per_column * len(columns))
    d_pair.mul_(factor * scale)
    if norms is not None:
        # A row that is too short was divided by a constant.
        radial = (d_pair * pair).sum(2, keepdim=True).mul_(norms > _SHORTEST_ROW)
        d_pair.addcmul_(pair, radial, value=-1).div_(norms)
    d_scale = d_bias = None
    if any(wanted[2:]):
        # Each rank's copy is one of those in the mean. Equal copies get the whole gradient each.
        d_scale, d_bias = totals[1:] * (factor / ctx.settings.group.size)
        if loss.has_temperature:
            d_scale = -d_scale * scale * scale
    gradients = [*d_pair, d_scale, d_bias]
    return [gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)]


def _gradients_of_total(
    ctx: Any, grad: Tensor, pair: Tensor, columns: Tensor, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The pair's, without the scale; and the ranks' sums of `grad`, the scale's and the bias's."""
    loss, scope = ctx.settings.loss, ctx.calls.begin()
    _, for_a, for_b, for_scale, for_bias = ctx.needs_input_grad
    for_columns = for_b or (for_a and loss.mixes_sides)
    for_rows = for_a or for_scale or (for_b and loss.mixes_sides)

    rows = _sides(pair, loss)[0]
    d_pair = torch.empty_like(pair) if for_rows and for_columns else torch.zeros_like(pair)
    d_rows, d_own_columns = _sides(d_pair, loss)
    d_columns = torch.empty_like(columns, dtype=pair.dtype) if for_columns else None
    d_bias = rows.new_zeros(len(rows)) if for_bias else None
    d_tiles = _tile_gradients(ctx.kernel, rows, columns, ctx.scale, kept, d_bias)
    backpropagate(d_tiles, rows, columns, d_rows if for_rows else None, d_columns)

    # Every rank returned the loss, so its gradient is the sum of theirs. `grad` fills any gaps.
    shares = [grad, (d_rows * rows).sum() if for_scale else grad]
    shares += [grad if d_bias is None else d_bias.sum()]
    totals = reduce_in_place(torch.stack(shares), "sum", scope)
    if d_columns is not None:
        received = run(ctx.scatter, d_columns, scope).result
        (d_own_columns.add_ if loss.mixes_sides else d_own_columns.copy_)(received)
    return d_pair, totals


def _tile_gradients(
    kernel: Kernel,
    rows: Tensor,
    columns: Tensor,
    scale: Knob,
    kept: Tensor | None,
    d_bias: Tensor | None,
) -> Iterator[Tile]:
    """The gradient of each tile. Its row sums are added to `d_bias`."""
    everything = slice(0, None)
    again = map(kernel.prepare, tiles(rows, columns, scale))
    for logits in again if kept is None else [Tile(everything, everything, kept)]:
        gradient = kernel.gradient(logits, columns.dtype)
        if d_bias is not None:
            d_bias[gradient.rows].add_(gradient.values.sum(1, dtype=d_bias.dtype))
        yield gradient


def _sides(pair: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
    """Views of this rank's rows and of its part of the columns."""
    return (pair.flatten(0, 1),) * 2 if loss.mixes_sides else (pair[0], pair[1])


def _mean_of_copies(knobs: list[Knob], scope: Scope) -> list[Knob]:
    """Tensors averaged over the ranks, so that all compute one loss. Numbers are terms."""
    means = run(AllReduce("mean"), [k if isinstance(k, Tensor) else None for k in knobs], scope)[0]
    return [knob if mean is None else mean for knob, mean in zip(knobs, means, strict=True)]


def _no_autocast(tensor: Tensor) -> Any:
    kind = tensor.device.type
    if torch.amp.is_autocast_available(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()
