"""Find out which tensors have derivatives, since every rank must run the same ones."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from .._internals import in_forward_mode, transforms_active


class Level(NamedTuple):
    """The positions of the tensors that plain autograd, or one torch.func transform, follows."""

    kind: Literal["requires_grad", "tangents"]
    tensors: list[int]


def is_recording(leaf: object) -> bool:
    return torch.is_grad_enabled() and isinstance(leaf, Tensor) and leaf.requires_grad


def has_tangent(leaf: object) -> bool:
    if not (isinstance(leaf, Tensor) and in_forward_mode()):
        return False
    return forward_ad.unpack_dual(leaf).tangent is not None  # type: ignore[no-untyped-call]


def may_have_derivative(leaf: object) -> bool:
    """A tensor shows only what the innermost transform does with it, so there any float may."""
    if transforms_active():
        return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
    return is_recording(leaf) or (not torch.compiler.is_compiling() and has_tangent(leaf))


def levels(tensors: Sequence[Tensor]) -> list[Level]:
    """Each level of differentiation that follows any of `tensors`."""
    found: list[Level] = []
    if transforms_active():
        _Probe.apply(found.append, *tensors)  # type: ignore[no-untyped-call]
    else:
        found.append(Level("requires_grad", [i for i, t in enumerate(tensors) if t.requires_grad]))
        if in_forward_mode():
            found.append(Level("tangents", [i for i, t in enumerate(tensors) if has_tangent(t)]))
    backward = torch.is_grad_enabled()
    return [level for level in found if level.tensors and (backward or level.kind == "tangents")]


class _Probe(Function):
    """Computes nothing. torch.func calls its rules once per level, and they report on it."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return torch.zeros(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.report, *tensors = inputs
        ctx.report(Level("requires_grad", [i for i, t in enumerate(tensors) if t.requires_grad]))
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        ctx.report(Level("tangents", [i for i, t in enumerate(tangents[1:]) if t is not None]))
        return torch.zeros(0)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, None]:
        return _Probe.apply(*inputs), None  # type: ignore[no-untyped-call]
