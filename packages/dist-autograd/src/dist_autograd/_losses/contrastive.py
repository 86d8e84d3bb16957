"""The autograd node of the losses: gather the features, go through the tiles, and back again.

It is one node, from the raw features to the loss, so that a GPU gets few kernels to launch.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from dist_collectives import ArgumentError
from dist_collectives.operations import AllGather, AllReduce, Pinned, Scope, Term, run, together

from .._forward_state import no_autocast
from .._graph.backward import Backward
from .kernels import Ids, Kernel, Matrix, Tile, backpropagate, is_one_tile, reduce_in_place, tiles

_SHORTEST_ROW = 1e-12  # as in torch.nn.functional.normalize

Scalar = Tensor | float


class Loss(NamedTuple):
    """What tells one loss from another."""

    name: str
    kernel: Callable[[Matrix], Kernel]
    terms_per_row: int = 1
    mixes_sides: bool = False  # rows and columns are both `a` and `b`, not `a` against `b`
    has_temperature: bool = False  # the scale is given as its reciprocal
    has_negatives: bool = False  # there may be more columns than rows
    sides: tuple[str, str] = ("a", "b")  # what the caller knows them as


class Settings(NamedTuple):
    """A call's checked arguments, apart from those that can have a gradient."""

    loss: Loss
    normalize: bool
    products: torch.dtype
    sums: torch.dtype
    scope: Scope
    group: Pinned
    terms: Sequence[Term]
    ids: Ids | None  # of this rank's columns


class Contrastive(Function):
    """This rank's features are the rows of `a`, then of `b`, then of any `negatives`.

    Scalars that are tensors are 0-d, of the dtype of the sums, and on the CPU or beside `a`.
    """

    @staticmethod
    def forward(
        ctx: Any, settings: Settings, scale: Scalar, bias: Scalar, a: Tensor, *others: Tensor
    ) -> Tensor:
        loss, scope = settings.loss, settings.scope
        with no_autocast([a.device]):
            ctx.settings, ctx.lengths = settings, [len(x) for x in (a, *others)]
            features = a.new_empty((sum(ctx.lengths), a.shape[1]), dtype=settings.sums)
            for part, x in zip(torch.split(features, ctx.lengths), (a, *others), strict=True):
                part.copy_(x)
            norms = None
            if settings.normalize:
                norms = torch.linalg.vector_norm(features, dim=1, keepdim=True)
                features.div_(norms.clamp_min_(_SHORTEST_ROW))
            rows, own_columns = _sides(ctx, features)
            gathered = run(AllGather(), own_columns.to(settings.products), scope, settings.terms)
            columns = gathered.result
            all_rows, ids = len(columns), None
            if loss.has_negatives:  # a tensor without elements is enough to count the rows
                counted, ids = run(AllGather(), (rows[:, :0], settings.ids), scope).result
                all_rows = len(counted)
            if not all_rows:
                raise ArgumentError("No rank has any rows, so there is no loss. Skip this batch.")
            if isinstance(scale, Tensor) or isinstance(bias, Tensor):
                scale, bias = _mean_of_copies([scale, bias], scope)
            scale = 1 / scale if loss.has_temperature else scale

            start = sum(gathered.axes[0].sizes[: settings.group.rank])
            kernel = loss.kernel(Matrix(rows, start, len(columns), bias, ids))
            # The ranks meet again for the total, so running out of memory need not end the group.
            total, kept = together(loss.name, scope, _total, kernel, rows, columns, scale, scope)
            ctx.kernel, ctx.scale, ctx.term_count = kernel, scale, loss.terms_per_row * all_rows
            ctx.scatter = AllGather(axes=gathered.axes).transpose()
            ctx.calls = Backward(loss.name, gathered.number, settings.group, scope)
            ctx.save_for_backward(features, norms, columns, kept)
            return total / (loss.terms_per_row * all_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with no_autocast([grad.device]):
            return None, *together(ctx.calls.name, ctx.calls.scope, _gradients, ctx, grad)


def _total(
    kernel: Kernel, rows: Tensor, columns: Tensor, scale: Scalar, scope: Scope
) -> tuple[Tensor, Tensor | None]:
    """The sum of all ranks' terms, and the logits if they are only one tile."""
    kept = None
    for logits in map(kernel.prepare, tiles(rows, columns, scale)):
        kernel.add(logits)
        kept = logits.values if is_one_tile(rows, columns) else None
    return kernel.total(scope), kept


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """Of the scale, the bias and each part of the features."""
    if torch.is_grad_enabled():
        raise ArgumentError(
            "The tiled losses have no second derivative, so they refuse create_graph=True. "
            "Write the loss in plain torch over dist_autograd.all_gather, which has one."
        )
    features, norms, columns, kept = ctx.saved_tensors
    loss, scale, wanted = ctx.settings.loss, ctx.scale, ctx.needs_input_grad[1:]
    d_features, totals = _gradients_of_total(ctx, grad, features, columns, kept)
    factor = totals[0] / ctx.term_count
    d_features.mul_(factor * scale)
    if norms is not None:
        # A row that is too short was divided by a constant.
        radial = (d_features * features).sum(1, keepdim=True).mul_(norms > _SHORTEST_ROW)
        d_features.addcmul_(features, radial, value=-1).div_(norms)
    d_scale = d_bias = None
    if any(wanted[:2]):
        # Each rank's copy is one of those in the mean. Equal copies get the whole gradient each.
        d_scale, d_bias = totals[1:] * (factor / ctx.settings.group.size)
        if loss.has_temperature:
            d_scale = -d_scale * scale * scale
    gradients = [d_scale, d_bias, *torch.split(d_features, ctx.lengths)]
    return [gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)]


def _gradients_of_total(
    ctx: Any, grad: Tensor, features: Tensor, columns: Tensor, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The features', unscaled; and the ranks' sums of `grad`, the scale's and the bias's."""
    loss, scope = ctx.settings.loss, ctx.calls.begin()
    _, for_scale, for_bias, for_a, *for_others = ctx.needs_input_grad
    for_b = any(for_others)
    for_columns = for_b or (for_a and loss.mixes_sides)
    for_rows = for_a or for_scale or (for_b and loss.mixes_sides)

    rows = _sides(ctx, features)[0]
    d_features = (torch.empty_like if for_rows and for_columns else torch.zeros_like)(features)
    d_rows, d_own_columns = _sides(ctx, d_features)
    d_columns = torch.empty_like(columns, dtype=features.dtype) if for_columns else None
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
    return d_features, totals


def _tile_gradients(
    kernel: Kernel,
    rows: Tensor,
    columns: Tensor,
    scale: Scalar,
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


def _sides(ctx: Any, features: Tensor) -> tuple[Tensor, Tensor]:
    """Views of this rank's rows and of its part of the columns."""
    if ctx.settings.loss.mixes_sides:
        return features, features
    return features[: ctx.lengths[0]], features[ctx.lengths[0] :]


def _mean_of_copies(scalars: list[Scalar], scope: Scope) -> list[Scalar]:
    """Tensors averaged over the ranks, so that all compute one loss. Numbers are terms."""
    tensors = [k if isinstance(k, Tensor) else None for k in scalars]
    means = run(AllReduce("mean"), tensors, scope).result
    return [scalar if mean is None else mean for scalar, mean in zip(scalars, means, strict=True)]
