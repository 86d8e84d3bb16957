"""Contrastive losses of the global batch, in memory that is linear in its size.

Each takes this rank's rows of two `(n, features)` tensors, where `a[i]` and `b[i]` are a pair and
`n` may differ between ranks or be 0. It returns the loss of all ranks' rows, the same on every
rank, and under DDP gives the parameter gradients of one process. All take these keywords:

- `normalize`: False takes the rows as they are, instead of at unit length.
- `dtype`: that of the gathered features and the matrix products, such as `torch.bfloat16`. By
  default it is float32 or better, also under autocast. Sums and the result always are.
- `check`: False promises the same `n` on every rank and skips the handshakes, so that a CUDA graph
  can capture the loss.
"""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.lowlevel import Group, Scope, Timeout, eager, pin
from dist_collectives.operations import Term, together

from ._contrastive import Contrastive, Knob, Loss, Settings
from ._derivatives import has_tangent, is_recording
from ._graph import SAME_LEAVES
from ._internals import transforms_active
from ._kernels import Kernel, RowSoftmax, Sigmoid, TwoWaySoftmax
from ._tiles import Diagonal

__all__ = ["clip_loss", "nt_xent_loss", "siglip_loss"]

_PRODUCT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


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

    Examples:
        >>> a = torch.eye(2)[rank : rank + 1]  # on 2 ranks
        >>> clip_loss(a, a, 1.0)
        tensor(0.3133)
    """
    loss = Loss("clip_loss", _clip_kernel, terms_per_column=2)
    scope = Scope(group, timeout, check, tag)
    return together(loss.name, scope, _evaluate, loss, a, b, normalize, dtype, scope, scale=scale)


def _clip_kernel(rows: Tensor, start: int, columns: int, bias: Knob) -> Kernel:
    return TwoWaySoftmax(rows, columns, Diagonal(0, start, len(rows)))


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

    Examples:
        >>> a = torch.eye(2)[rank : rank + 1]  # on 2 ranks
        >>> siglip_loss(a, a, 1.0, 0.0)
        tensor(1.0064)
    """
    loss, scope = Loss("siglip_loss", _siglip_kernel), Scope(group, timeout, check, tag)
    return together(
        loss.name, scope, _evaluate, loss, a, b, normalize, dtype, scope, scale=scale, bias=bias
    )


def _siglip_kernel(rows: Tensor, start: int, columns: int, bias: Knob) -> Kernel:
    return Sigmoid(rows, Diagonal(0, start, len(rows)), bias)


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

    Examples:
        >>> a = torch.eye(2)[rank : rank + 1]  # on 2 ranks
        >>> nt_xent_loss(a, a, 1.0)
        tensor(0.5514)
    """
    loss = Loss("nt_xent_loss", _nt_xent_kernel, mixes_sides=True, has_temperature=True)
    scope = Scope(group, timeout, check, tag)
    return together(
        loss.name, scope, _evaluate, loss, a, b, normalize, dtype, scope, temperature=temperature
    )


def _nt_xent_kernel(rows: Tensor, start: int, columns: int, bias: Knob) -> Kernel:
    n = len(rows) // 2  # the rows of a, then those of b
    partners = [Diagonal(0, start + n, n), Diagonal(n, start, n)]
    return RowSoftmax(rows, partners, excluded=[Diagonal(0, start, 2 * n)])


def _evaluate(
    loss: Loss,
    a: Tensor,
    b: Tensor,
    normalize: bool,
    dtype: torch.dtype | None,
    scope: Scope,
    **knobs: Any,
) -> Tensor:
    """`knobs` are the scale or the temperature, and then perhaps the bias."""
    _check(a, b, dtype, knobs)
    sums = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    sums = torch.promote_types(sums, dtype or sums)
    knobs = {name: _as_knob(knob, a.device, sums) for name, knob in knobs.items()}

    # Whatever decides which calls follow is a term, so that ranks which disagree are told.
    recording = [name for name, knob in knobs.items() if is_recording(knob)]
    if is_recording(b) or (loss.mixes_sides and is_recording(a)):
        recording.insert(0, "a, b" if loss.mixes_sides else "b")
    recording = recording or ["a"] * is_recording(a)
    terms = [Term(loss.name), Term("normalize", bool(normalize))]
    terms += [Term(name, "..." if isinstance(k, Tensor) else k) for name, k in knobs.items()]
    if recording:
        terms.append(Term("requires_grad", ", ".join(recording), SAME_LEAVES["requires_grad"]))

    settings = Settings(loss, normalize, dtype or sums, sums, scope, pin(scope.group), terms)
    scale, bias = [*knobs.values(), 0.0][:2]
    result: Tensor = Contrastive.apply(settings, a, b, scale, bias)  # type: ignore[no-untyped-call]
    return result


def _as_knob(knob: Any, device: torch.device, dtype: torch.dtype) -> Knob:
    if not isinstance(knob, Tensor):
        return float(knob)
    # One on the CPU stays there: a kernel takes it by value, where a copy would wait for the GPU.
    return knob.reshape(()).to(knob.device if knob.is_cpu else device).to(dtype)


def _check(a: Tensor, b: Tensor, dtype: object, knobs: dict[str, Any]) -> None:
    for name, x in (("a", a), ("b", b)):
        if not (isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()):
            found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ArgumentError(f"{name} is {found}. Pass floats of shape (rows, features).")
        if x.layout is not torch.strided:
            raise ArgumentError(f"{name} is a sparse tensor. Call .to_dense() first.")
    if transforms_active() or any(map(has_tangent, [a, b, *knobs.values()])):
        raise ArgumentError(
            "The tiled losses have no forward-mode derivative, and do not work in torch.func. "
            "Write the loss in plain torch over dist_autograd.all_gather, which does both."
        )
    if a.shape != b.shape or a.device != b.device:
        raise ArgumentError(
            f"a is {list(a.shape)} on {a.device}, but b is {list(b.shape)} on {b.device}. "
            "Pass one row of b for each row of a, on the same device."
        )
    if dtype is not None and dtype not in _PRODUCT_DTYPES:
        raise ArgumentError(
            f"dtype={dtype!r} cannot hold the products. "
            "Pass torch.bfloat16, torch.float16, torch.float32, torch.float64 or None."
        )
    for name, knob in knobs.items():
        if isinstance(knob, Tensor):
            valid = knob.numel() == 1 and not knob.is_complex()
        else:
            valid = isinstance(knob, numbers.Real) and math.isfinite(knob)
            valid = valid and (name != "temperature" or knob > 0)
        if not valid:
            kind = "positive" if name == "temperature" else "finite"
            raise ArgumentError(f"{name}={knob!r} is invalid. Pass one {kind} number or tensor.")
