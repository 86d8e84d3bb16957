"""Check the arguments of a loss, find what the ranks must agree on, and start its node."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.operations import Scope, Term, pin, together

from .._graph.step import SAME_LEAVES, has_tangent, is_recording
from .._internals import transforms_active
from .._nestings import without_dtensors
from .contrastive import Contrastive, Loss, Scalar, Settings
from .kernels import Ids

_PRODUCT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_IDS_EVERYWHERE = "Pass ids on every rank or on none. A rank without rows passes an empty tensor."


class Batch(NamedTuple):
    """This rank's rows, as the caller gave them."""

    a: Tensor
    b: Tensor
    negatives: Tensor | None = None
    ids: Tensor | None = None
    negative_ids: Tensor | None = None


def evaluate(
    loss: Loss,
    batch: Batch,
    normalize: bool,
    dtype: torch.dtype | None,
    scope: Scope,
    **scalars: Any,
) -> Tensor:
    """`scalars` are the scale or the temperature, and then perhaps the bias."""
    return together(loss.name, scope, _evaluate, loss, batch, normalize, dtype, scope, scalars)


def _evaluate(
    loss: Loss,
    batch: Batch,
    normalize: bool,
    dtype: torch.dtype | None,
    scope: Scope,
    scalars: dict[str, Any],
) -> Tensor:
    batch = Batch(*map(without_dtensors, (*loss.sides, *Batch._fields[2:]), batch))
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


def _checked_features(loss: Loss, batch: Batch) -> list[Tensor]:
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


def _column_ids(batch: Batch) -> Ids | None:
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
