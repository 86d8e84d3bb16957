"""Contrastive losses of the global batch, in memory that is linear in its size.

Each takes this rank's rows of two `(n, features)` tensors, whose rows `i` are a pair, and where
`n` may differ between ranks or be 0. It returns the loss of all ranks' rows, the same on every
rank, and under DDP gives the parameter gradients of one process.

Sums and the result are float32 or better, whatever `dtype` is and also under autocast.
"""

import torch
from torch import Tensor

from dist_collectives.operations import Group, Scope, Timeout, eager

from ._losses.arguments import Batch, evaluate
from ._losses.contrastive import Loss, Matrix
from ._losses.kernels import Diagonal, Kernel, RowSoftmax, RowSoftmaxWithIds, Sigmoid, TwoWaySoftmax

__all__ = ["clip_loss", "info_nce_loss", "nt_xent_loss", "siglip_loss"]


@eager
def clip_loss(
    a: Tensor,
    b: Tensor,
    scale: float | Tensor,
    *,
    normalize: bool = True,
    group: Group = None,
    timeout: Timeout = None,
    dtype: torch.dtype | None = None,
    check: bool = True,
    tag: str | int | None = None,
) -> Tensor:
    """Symmetric InfoNCE: the mean cross-entropy of the rows and columns of `scale * a @ b.T`.

    Args:
        a: This rank's rows, of shape `(rows, features)`. There may be none.
        b: Their partners, of the same shape.
        scale: The factor of the similarities: a float, or a tensor that may be learnt.
        normalize: Whether to scale each row to length 1 first.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        dtype: Of the gathered rows and their products; by default float32 or better.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> a = torch.eye(2)[rank : rank + 1]
        >>> clip_loss(a, a, 1.0)
        rank 0: tensor(0.3133)
        rank 1: tensor(0.3133)
    """
    loss = Loss("clip_loss", _clip_kernel, terms_per_row=2)
    scope = Scope(group, timeout, check, tag)
    return evaluate(loss, Batch(a, b), normalize, dtype, scope, scale=scale)


def _clip_kernel(matrix: Matrix) -> Kernel:
    return TwoWaySoftmax(matrix.rows, matrix.columns, _pairs(matrix))


def _pairs(matrix: Matrix) -> Diagonal:
    return Diagonal(0, matrix.start, len(matrix.rows))


@eager
def info_nce_loss(
    queries: Tensor,
    positives: Tensor,
    scale: float | Tensor,
    *,
    negatives: Tensor | None = None,
    ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    normalize: bool = True,
    group: Group = None,
    timeout: Timeout = None,
    dtype: torch.dtype | None = None,
    check: bool = True,
    tag: str | int | None = None,
) -> Tensor:
    """Retrieval's loss: each query must pick its positive from all ranks' positives and negatives.

    Args:
        queries: This rank's, of shape `(n, features)`.
        positives: One for each query.
        scale: What the similarities are multiplied by: the reciprocal of a temperature.
        negatives: More candidates for every query of every rank, of shape `(m, features)`. `m` may
            differ between ranks, and None counts as 0.
        ids: An integer for each positive, on every rank or on none. The other candidates that have
            the id of a query's positive are left out of that query's softmax.
        negative_ids: An integer for each negative. Without them, no query leaves those out.
        normalize: Whether to scale each row to length 1 first.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        dtype: Of the gathered rows and their products; by default float32 or better.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.tensor([[1.0, 0.0]])  # on 2 ranks, so each positive has a twin
        >>> info_nce_loss(x, x, 1.0, negatives=-x)
        rank 0: tensor(0.8201)
        rank 1: tensor(0.8201)
        >>> info_nce_loss(x, x, 1.0, negatives=-x, ids=torch.tensor([7]))
        rank 0: tensor(0.2395)
        rank 1: tensor(0.2395)
    """
    sides = "queries", "positives"
    loss = Loss("info_nce_loss", _info_nce_kernel, has_negatives=True, sides=sides)
    batch = Batch(queries, positives, negatives, ids, negative_ids)
    return evaluate(loss, batch, normalize, dtype, Scope(group, timeout, check, tag), scale=scale)


def _info_nce_kernel(matrix: Matrix) -> Kernel:
    if matrix.ids is None:
        return RowSoftmax(matrix.rows, [_pairs(matrix)])
    return RowSoftmaxWithIds(matrix.rows, _pairs(matrix), matrix.ids)


@eager
def siglip_loss(
    a: Tensor,
    b: Tensor,
    scale: float | Tensor,
    bias: float | Tensor,
    *,
    normalize: bool = True,
    group: Group = None,
    timeout: Timeout = None,
    dtype: torch.dtype | None = None,
    check: bool = True,
    tag: str | int | None = None,
) -> Tensor:
    """The sigmoid loss of `scale * a @ b.T + bias`, summed over pairs, divided by the batch size.

    Args:
        a: This rank's rows, of shape `(rows, features)`. There may be none.
        b: Their partners, of the same shape.
        scale: The factor of the similarities: a float, or a tensor that may be learnt.
        bias: Added to every logit: a float, or a tensor that may be learnt.
        normalize: Whether to scale each row to length 1 first.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        dtype: Of the gathered rows and their products; by default float32 or better.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> a = torch.eye(2)[rank : rank + 1]
        >>> siglip_loss(a, a, 1.0, 0.0)
        rank 0: tensor(1.0064)
        rank 1: tensor(1.0064)
    """
    loss, scope = Loss("siglip_loss", _siglip_kernel), Scope(group, timeout, check, tag)
    return evaluate(loss, Batch(a, b), normalize, dtype, scope, scale=scale, bias=bias)


def _siglip_kernel(matrix: Matrix) -> Kernel:
    return Sigmoid(matrix.rows, _pairs(matrix), matrix.bias)


@eager
def nt_xent_loss(
    a: Tensor,
    b: Tensor,
    temperature: float | Tensor,
    *,
    normalize: bool = True,
    group: Group = None,
    timeout: Timeout = None,
    dtype: torch.dtype | None = None,
    check: bool = True,
    tag: str | int | None = None,
) -> Tensor:
    """SimCLR's loss: each row of `a` and `b` must pick its partner from all other rows of both.

    Args:
        a: This rank's rows, of shape `(rows, features)`. There may be none.
        b: Their partners, of the same shape.
        temperature: The divisor of the similarities: a float, or a tensor that may be learnt.
        normalize: Whether to scale each row to length 1 first.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        dtype: Of the gathered rows and their products; by default float32 or better.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> a = torch.eye(2)[rank : rank + 1]
        >>> nt_xent_loss(a, a, 1.0)
        rank 0: tensor(0.5514)
        rank 1: tensor(0.5514)
    """
    loss = Loss("nt_xent_loss", _nt_xent_kernel, mixes_sides=True, has_temperature=True)
    scope = Scope(group, timeout, check, tag)
    return evaluate(loss, Batch(a, b), normalize, dtype, scope, temperature=temperature)


def _nt_xent_kernel(matrix: Matrix) -> Kernel:
    start, n = matrix.start, len(matrix.rows) // 2  # the rows of a, then those of b
    partners = [Diagonal(0, start + n, n), Diagonal(n, start, n)]
    return RowSoftmax(matrix.rows, partners, excluded=[Diagonal(0, start, 2 * n)])
