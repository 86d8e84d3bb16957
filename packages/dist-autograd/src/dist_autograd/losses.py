"""Contrastive losses of the global batch, in memory that is linear in its size.

Each takes this rank's rows of two `(n, features)` tensors, where `a[i]` and `b[i]` are a pair and
`n` may differ between ranks or be 0. It returns the loss of all ranks' rows, the same on every
rank, and under DDP gives the parameter gradients of one process. It computes in float32 or better,
also under autocast. `normalize=False` takes the rows as they are instead of at unit length.
"""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.lowlevel import Group, Scope, Timeout, eager, fail_together, pin

from . import _adjoints
from ._graph import Site
from ._kernels import RowSoftmax, Sigmoid, TwoWaySoftmax
from ._tiles import tiled

__all__ = ["clip_loss", "nt_xent_loss", "siglip_loss"]


@eager
def clip_loss(
    a: Tensor,
    b: Tensor,
    scale: float | Tensor,
    *,
    normalize: bool = True,
    group: Group = None,
    timeout: Timeout = None,
) -> Tensor:
    """Symmetric InfoNCE: the mean cross-entropy of the rows and columns of `scale * a @ b.T`.

    Examples:
        >>> a = torch.eye(2)[rank : rank + 1]  # on 2 ranks
        >>> clip_loss(a, a, 1.0)
        tensor(0.3133)
    """
    batch = _Batch("clip_loss", a, b, normalize, group, timeout, scale=scale)
    columns, (scale,) = batch.gather(batch.b)
    kernel = TwoWaySoftmax(batch.a, batch.total, batch.start, batch.scope)
    return batch.sum(tiled(kernel, batch.a, columns, scale)) / (2 * batch.total)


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
) -> Tensor:
    """The sigmoid loss of `scale * a @ b.T + bias`, summed over pairs, divided by the batch size.

    Examples:
        >>> a = torch.eye(2)[rank : rank + 1]  # on 2 ranks
        >>> siglip_loss(a, a, 1.0, 0.0)
        tensor(1.0064)
    """
    batch = _Batch("siglip_loss", a, b, normalize, group, timeout, scale=scale, bias=bias)
    columns, (scale, bias) = batch.gather(batch.b)
    share = tiled(Sigmoid(batch.a, batch.start), batch.a, columns, scale, bias)
    return batch.sum(share) / batch.total


@eager
def nt_xent_loss(
    a: Tensor,
    b: Tensor,
    temperature: float | Tensor,
    *,
    normalize: bool = True,
    group: Group = None,
    timeout: Timeout = None,
) -> Tensor:
    """SimCLR's loss: each row of `a` and `b` must pick its partner from all other rows of both.

    Examples:
        >>> a = torch.eye(2)[rank : rank + 1]  # on 2 ranks
        >>> nt_xent_loss(a, a, 1.0)
        tensor(0.5514)
    """
    batch = _Batch("nt_xent_loss", a, b, normalize, group, timeout, temperature=temperature)
    columns, (temperature,) = batch.gather(torch.cat([batch.a, batch.b]))
    at_a, at_b, scale = 2 * batch.start, 2 * batch.start + len(a), temperature.reciprocal()
    share = tiled(RowSoftmax(batch.a, positive=at_b, itself=at_a), batch.a, columns, scale)
    share = share + tiled(RowSoftmax(batch.b, positive=at_a, itself=at_b), batch.b, columns, scale)
    return batch.sum(share) / (2 * batch.total)


class _Batch:
    """This rank's checked rows and their place in the global batch."""

    def __init__(
        self,
        name: str,
        a: Tensor,
        b: Tensor,
        normalize: bool,
        group: Group,
        timeout: Timeout,
        **knobs: Any,
    ) -> None:
        try:
            _check(a, b, knobs)
        except ArgumentError as error:
            fail_together(name, error, Scope(group, timeout))
        dtype = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
        self.a, self.b = a.to(dtype), b.to(dtype)
        if normalize:
            self.a, self.b = (torch.nn.functional.normalize(x, dim=1) for x in (self.a, self.b))
        # Plain numbers go in the tag, so that ranks which disagree on them are told.
        self._knobs = {k: v if isinstance(v, Tensor) else float(v) for k, v in knobs.items()}
        fixed = "".join(f", {k}={v}" for k, v in self._knobs.items() if isinstance(v, float))
        self.scope = Scope(group, timeout, tag=f"{name}, normalize={bool(normalize)}{fixed}")
        self.start = self.total = 0

    def gather(self, columns: Tensor) -> tuple[Tensor, list[Tensor]]:
        """All ranks' columns, and the knobs as 0-d tensors. Sets `start` and `total`."""
        learnable = {
            k: v.reshape(()).double() for k, v in self._knobs.items() if isinstance(v, Tensor)
        }
        mine = {"b": columns, "rows": len(self.a), **learnable}
        everyone = _adjoints.all_gather(mine, Site(self.scope))
        self.start = sum(everyone["rows"][: pin(self.scope.group).rank])
        self.total = sum(everyone["rows"])
        if not self.total:
            raise ArgumentError("No rank has any rows, so there is no loss. Skip this batch.")
        # Using the mean of the ranks' equal copies gives each copy the whole gradient.
        knobs = [
            everyone[k].mean().to(columns) if isinstance(v, Tensor) else columns.new_full((), v)
            for k, v in self._knobs.items()
        ]
        return everyone["b"], knobs

    def sum(self, share: Tensor) -> Tensor:
        total: Tensor = _adjoints.all_reduce(share, "sum", Site(self.scope))
        return total


def _check(a: Tensor, b: Tensor, knobs: dict[str, Any]) -> None:
    for name, x in (("a", a), ("b", b)):
        if not (isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()):
            found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ArgumentError(f"{name} is {found}. Pass floats of shape (rows, features).")
    if a.shape != b.shape or a.device != b.device:
        raise ArgumentError(
            f"a is {list(a.shape)} on {a.device}, but b is {list(b.shape)} on {b.device}. "
            "Pass one row of b for each row of a, on the same device."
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
