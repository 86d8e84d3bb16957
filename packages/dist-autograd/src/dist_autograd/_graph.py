"""Put a finished collective into the autograd graph, as one node."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from dist_collectives import ArgumentError
from dist_collectives.lowlevel import (
    Pinned,
    Scope,
    fail_together,
    flatten,
    leaf_paths,
    pin,
    unflatten,
)

from ._compiled import Memo, link
from ._order import AwaitingBackward


class Site(NamedTuple):
    """Where a collective runs. In a backward that is itself recorded, `anchor` is set.

    The anchor ties the new node to the one whose backward this is. So a second derivative runs both
    on every rank, even on a rank whose incoming gradients happen to be constants.
    """

    scope: Scope
    anchor: Tensor | None = None


Adjoint = Callable[[list[Tensor], Site, Memo], Sequence[Tensor | None]]

# How many checked calls each group has recorded. Ranks count alike, as they agree on what records.
_recorded: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def is_recording(leaf: object) -> bool:
    return torch.is_grad_enabled() and isinstance(leaf, Tensor) and leaf.requires_grad


def _has_tangent(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and forward_ad.unpack_dual(leaf).tangent is not None  # type: ignore[no-untyped-call]


def refuse_tangents(name: str, leaves: Sequence[object], scope: Scope) -> None:
    if not torch.compiler.is_compiling() and any(map(_has_tangent, leaves)):
        error = ArgumentError(f"{name} has no forward-mode derivative. Use backward mode.")
        fail_together(name, error, scope)


class Backward:
    """What the node of one call holds in order to communicate in backward."""

    def __init__(self, name: str, group: Pinned, scope: Scope) -> None:
        tag = None
        if scope.check and group.group is not None:
            # Unique to this call, so that the backwards of two calls cannot be confused.
            number = _recorded[group.group] = _recorded.get(group.group, 0) + 1
            tag = f"backward of {name} {number}"
        self._scope = Scope(group, scope.timeout, scope.check, tag)
        self._awaiting = AwaitingBackward() if group.size > 1 else None

    def begin(self) -> Scope:
        """The scope of the backward's collectives."""
        if self._awaiting:
            self._awaiting = self._awaiting.after_backward()
        return self._scope


def _tensor_positions(leaves: Sequence[object]) -> list[int]:
    return [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]


class Step:
    """One differentiable call. `active` numbers the leaves of `x` that carry gradients."""

    def __init__(
        self, name: str, x: Any, site: Site, active: list[int] | None = None, mode: str = "sum"
    ) -> None:
        self.name, self.site = name, site
        self.leaves = flatten(x)
        refuse_tangents(name, self.leaves, site.scope)
        if site.anchor is not None:
            active = list(range(len(self.leaves)))
        elif active is None:
            active = [index for index, leaf in enumerate(self.leaves) if is_recording(leaf)]
        self.active = active
        self.group: Pinned = pin(site.scope.group)
        self.scope = site.scope
        if active and site.scope.check:
            # What records is part of the tag, so that ranks which disagree find out in forward.
            tag = "requires_grad"
            if len(active) < len(self.leaves):
                paths = leaf_paths(x)
                tag += ": " + ", ".join(paths[index] for index in active)
            self.add_tag(tag if mode == "sum" else f"{tag}, grad={mode}")

    def add_tag(self, tag: str) -> None:
        group, timeout, check, before = self.scope
        self.scope = Scope(group, timeout, check, f"{before}; {tag}" if before else tag)

    def pick(self, per_leaf: Sequence[Any]) -> list[Any]:
        return [per_leaf[index] for index in self.active]

    def record(
        self, result: Any, adjoint: Adjoint, memo: Memo, inputs: Sequence[Tensor] | None = None
    ) -> Any:
        """`result`, whose active leaves now pass their gradients to `adjoint`."""
        if not self.active:
            return result
        inputs = self.pick(self.leaves) if inputs is None else inputs
        leaves = flatten(result)
        positions = self.active
        if self.leaves and len(leaves) != len(self.leaves):  # gathered numbers became lists
            before, after = (_tensor_positions(x) for x in (self.leaves, leaves))
            positions = [after[before.index(index)] for index in positions]
        outputs = [leaves[position] for position in positions]
        if self.group.compiled:
            outputs = link(inputs, outputs, adjoint.__name__, memo, self.group, self.scope)
        else:
            backward = (adjoint, Backward(self.name, self.group, self.scope), memo)
            outputs = _Collective.apply(backward, outputs, self.site.anchor, *inputs)  # type: ignore[no-untyped-call]
        for index, position in enumerate(positions):
            leaves[position] = outputs[index]
        return unflatten(result, leaves)


class _Collective(Function):
    """The outputs come in a list, so autograd takes them as new tensors that may be edited."""

    @staticmethod
    def forward(
        ctx: Any,
        backward: tuple[Adjoint, Backward, Memo],
        outputs: list[Tensor],
        *inputs: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.adjoint, ctx.calls, ctx.memo = backward
        anchor = outputs[0].new_empty(0)
        ctx.save_for_backward(anchor)
        return (*outputs, anchor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        anchor = ctx.saved_tensors[0] if torch.is_grad_enabled() else None
        dense = [grad.to_dense() if grad.is_sparse else grad for grad in grads[:-1]]
        return None, None, None, *ctx.adjoint(dense, Site(ctx.calls.begin(), anchor), ctx.memo)
