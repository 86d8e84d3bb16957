"""Contrastive losses of the global batch, in memory that is linear in its size.

Each takes this rank's rows of two `(n, features)` tensors, whose rows `i` are a pair, and where
`n` may differ between ranks or be 0. It returns the loss of all ranks' rows, the same on every
rank, and under DDP gives the parameter gradients of one process.

Sums and the result are float32 or better, whatever `dtype` is and also under autocast.
"""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.operations import Group, Scope, Term, Timeout, eager, pin, together

from ._graph.step import SAME_LEAVES, has_tangent, is_recording
from ._internals import transforms_active
from ._losses.contrastive import Contrastive, Loss, Scalar, Settings
from ._losses.kernels import Ids, PartnerSoftmax, RowSoftmaxWithIds, Sigmoid, TwoWaySoftmax
from ._nestings import without_dtensors

__all__ = ["clip_loss", "info_nce_loss", "nt_xent_loss", "siglip_loss"]

_PRODUCT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_IDS_EVERYWHERE = "Pass ids on every rank or on none. A rank without rows passes an empty tensor."


class _Batch(NamedTuple):
    """This rank's rows, as the caller gave them."""

    a: Tensor
    b: Tensor
    negatives: Tensor | None = None
    ids: Tensor | None = None
    negative_ids: Tensor | None = None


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
    loss = Loss("clip_loss", TwoWaySoftmax, terms_per_row=2)
    scope = Scope(group, timeout, check, tag)
    return _evaluate(loss, _Batch(a, b), normalize, dtype, scope, scale=scale)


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
    loss = Loss("info_nce_loss", RowSoftmaxWithIds, has_negatives=True, sides=sides)
    batch = _Batch(queries, positives, negatives, ids, negative_ids)
    return _evaluate(loss, batch, normalize, dtype, Scope(group, timeout, check, tag), scale=scale)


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
    loss, scope = Loss("siglip_loss", Sigmoid), Scope(group, timeout, check, tag)
    return _evaluate(loss, _Batch(a, b), normalize, dtype, scope, scale=scale, bias=bias)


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
    loss = Loss("nt_xent_loss", PartnerSoftmax, mixes_sides=True, has_temperature=True)
    scope = Scope(group, timeout, check, tag)
    return _evaluate(loss, _Batch(a, b), normalize, dtype, scope, temperature=temperature)


def _evaluate(
    loss: Loss,
    batch: _Batch,
    normalize: bool,
    dtype: torch.dtype | None,
    scope: Scope,
    **scalars: Any,
) -> Tensor:
    """`scalars` are the scale or the temperature, and then perhaps the bias."""
    return together(loss.name, scope, _apply_node, loss, batch, normalize, dtype, scope, scalars)


def _apply_node(
    loss: Loss,
    batch: _Batch,
    normalize: bool,
    dtype: torch.dtype | None,
    scope: Scope,
    scalars: dict[str, Any],
) -> Tensor:
    batch = _Batch(*map(without_dtensors, (*loss.sides, *_Batch._fields[2:]), batch))
    scalars = {name: without_dtensors(name, scalar) for name, scalar in scalars.items()}
    features = _checked_features(loss, batch)
    if transforms_active() or any(map(has_tangent, [*features, *scalars.values()])):
        raise ArgumentError(
            "The tiled losses have no forward-mode derivative, and do not work in torch.func. "
            "Write the loss in plain torch over dist_autograd.all_gather, which does both."
        )
    if isinstance(normalize, str):
        raise ArgumentError(f"normalize={normalize!r} is text. Pass True or False.")
    _check_options(dtype, scalars)
    ids = _column_ids(batch)
    is_double = torch.float64 in (dtype, *[x.dtype for x in features])
    sums = torch.float64 if is_double else torch.float32
    scalars = {name: _as_scalar(scalar, batch.a.device, sums) for name, scalar in scalars.items()}

    # Whatever decides which calls follow is a term, so that ranks which disagree are told.
    terms = [Term(loss.name), Term("normalize", bool(normalize))]
    terms += [Term(name, "..." if isinstance(k, Tensor) else k) for name, k in scalars.items()]
    if ids is not None:
        terms.append(Term("ids", "...", _IDS_EVERYWHERE))
    if recording := _recording(loss, features, scalars):
        terms.append(Term("requires_grad", ", ".join(recording), SAME_LEAVES["requires_grad"]))

    settings = Settings(loss, normalize, dtype or sums, sums, scope, pin(scope.group), terms, ids)
    scale, bias = [*scalars.values(), 0.0][:2]
    result: Tensor = Contrastive.apply(settings, scale, bias, *features)  # type: ignore[no-untyped-call]
    return result


def _recording(loss: Loss, features: list[Tensor], scalars: dict[str, Any]) -> list[str]:
    """The arguments whose gradients decide how backward communicates."""
    (a, b), names = loss.sides, [name for name, scalar in scalars.items() if is_recording(scalar)]
    if loss.mixes_sides and any(map(is_recording, features)):
        return [f"{a}, {b}", *names]
    if any(map(is_recording, features[1:])):
        return [f"{b} or negatives" if loss.has_negatives else b, *names]
    return names or [a] * is_recording(features[0])


def _as_scalar(scalar: Any, device: torch.device, dtype: torch.dtype) -> Scalar:
    if not isinstance(scalar, Tensor):
        return float(scalar)
    # One on the CPU stays there: a kernel takes it by value, where a copy would wait for the GPU.
    return scalar.reshape(()).to(scalar.device if scalar.is_cpu else device).to(dtype)


def _describe(x: object) -> str:
    return f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__


def _checked_features(loss: Loss, batch: _Batch) -> list[Tensor]:
    (first, second), (a, b, negatives, _, _) = loss.sides, batch
    named = {first: a, second: b} | ({} if negatives is None else {"negatives": negatives})
    for name, x in named.items():
        if not (isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()):
            raise ArgumentError(f"{name} is {_describe(x)}. Pass floats of shape (rows, features).")
        if x.layout is not torch.strided:
            raise ArgumentError(f"{name} is a sparse tensor. Call .to_dense() first.")
        if x.shape[1] != a.shape[1] or x.device != a.device or (x is b and len(b) != len(a)):
            fix = f"one row of {second} for each row of {first}" if x is b else "as many features"
            raise ArgumentError(
                f"{first} is {list(a.shape)} on {a.device}, but {name} is {list(x.shape)} on "
                f"{x.device}. Pass {fix}, on the same device."
            )
    return list(named.values())


def _column_ids(batch: _Batch) -> Ids | None:
    """The ids of this rank's positives and then of its negatives."""
    if batch.ids is None:
        if batch.negative_ids is not None:
            raise ArgumentError("negative_ids has nothing to be compared with. Pass ids too.")
        return None
    n, m = len(batch.b), 0 if batch.negatives is None else len(batch.negatives)
    values = batch.b.new_zeros(n + m, dtype=torch.int64)
    is_given = torch.ones_like(values, dtype=torch.bool)
    _copy_ids(values[:n], batch.ids, "ids", "positive")
    if batch.negative_ids is None:
        is_given[n:].fill_(False)
    else:
        _copy_ids(values[n:], batch.negative_ids, "negative_ids", "negative")
    return Ids(values, is_given)


def _copy_ids(target: Tensor, ids: Tensor, name: str, owner: str) -> None:
    valid = isinstance(ids, Tensor) and ids.shape == target.shape and ids.layout is torch.strided
    if valid and len(ids):  # torch.tensor([]) is a float tensor
        valid = not (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool)
    if not valid:
        raise ArgumentError(
            f"{name} is {_describe(ids)}. "
            f"Pass an integer tensor of shape [{len(target)}], with one id for each {owner}."
        )
    target.copy_(ids, non_blocking=ids.is_cpu)  # a loader's ids need not wait for the GPU


def _check_options(dtype: object, scalars: dict[str, Any]) -> None:
    if dtype is not None and dtype not in _PRODUCT_DTYPES:
        raise ArgumentError(
            f"dtype={dtype!r} cannot hold the products. "
            "Pass torch.bfloat16, torch.float16, torch.float32, torch.float64 or None."
        )
    for name, scalar in scalars.items():
        if isinstance(scalar, Tensor):
            valid = scalar.numel() == 1 and not scalar.is_complex()
        else:
            valid = isinstance(scalar, numbers.Real) and math.isfinite(scalar)
            valid = valid and (name != "temperature" or scalar > 0)
        if not valid:
            kind = "positive" if name == "temperature" else "finite"
            raise ArgumentError(f"{name}={scalar!r} is invalid. Pass one {kind} number or tensor.")
