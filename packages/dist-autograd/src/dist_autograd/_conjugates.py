"""The four maps between replicated and sharded tensors, each the backward of its partner.

    replicate   <->  all_reduce
    split       <->  all_gather

A replicated tensor stands for one tensor, so each copy gets that tensor's whole gradient.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import Function

from dist_collectives.lowlevel import Scope, pin
from dist_collectives.operations import AllGather, AllReduce, Axis, Term, run

from ._derivatives import may_have_derivative
from ._graph import SAME_LEAVES, Backward, run_together
from ._step import tensors_in, with_tensors

Name = Literal["replicate", "all_reduce", "split", "all_gather"]
_PARTNERS: dict[Name, Name] = {
    "replicate": "all_reduce",
    "all_reduce": "replicate",
    "split": "all_gather",
    "all_gather": "split",
}
_TERM = Term("model_parallel", None, "Use dist_autograd.model_parallel on every rank, or on none.")
# For each group, its latest call from here and how many maps without a call have followed that.
# Ranks that run the same code agree on this, which keeps two backwards from being confused.
_positions: "weakref.WeakKeyDictionary[object, tuple[int, int]]" = weakref.WeakKeyDictionary()


@dataclass
class Map:
    """One use of a map on the tensors of `x`. A gather's `axes` are known once it has run."""

    name: Name
    scope: Scope
    x: Any
    axes: Sequence[Axis] = ()
    gather: AllGather | None = None
    terms: Sequence[Term] = ()

    def apply(self) -> Any:
        tensors = tensors_in(self.x)
        self.group = pin(self.scope.group)
        self.active = [i for i, tensor in enumerate(tensors) if may_have_derivative(tensor)]
        self.position = 0, 0
        results = _Node.apply(self, *tensors)  # type: ignore[no-untyped-call]
        return with_tensors(self.x, results)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        key = self.group.group
        if self.name in ("replicate", "split"):
            if key is not None and self.active:
                number, since = _positions.get(key, (0, 0))
                self.position = _positions[key] = number, since + 1
            if self.name == "replicate":
                return [tensor.clone() for tensor in tensors]
            pairs = zip(tensors, self.axes, strict=True)
            return [_part(tensor, axis, self.group.rank) for tensor, axis in pairs]
        is_sum = self.name == "all_reduce"
        operation = AllReduce(op="sum") if is_sum else self.gather or AllGather(axes=self.axes)
        active = Term("requires_grad", tuple(self.active), SAME_LEAVES["requires_grad"], True)
        terms = _TERM, active, *self.terms
        outcome = run(operation, with_tensors(self.x, tensors), self.scope, terms)
        self.axes, self.position = outcome.axes, (outcome.number, 0)
        if key is not None:
            _positions[key] = self.position
        return tensors_in(outcome.result)


def _terms_of_forward(step: Map) -> list[Term]:
    """What a map without a call leaves for its backward to compare."""
    if step.name not in ("replicate", "split"):
        return []
    terms = [] if step.scope.tag is None else [Term("forward_tag", step.scope.tag)]
    return terms + [Term("sizes", tuple(axis.sizes)) for axis in step.axes]


def _part(tensor: Tensor, axis: Axis, rank: int) -> Tensor:
    part = tensor.narrow(axis.dim, sum(axis.sizes[:rank]), axis.sizes[rank])
    return part.clone(memory_format=torch.contiguous_format)


class _Node(Function):
    """Its inputs are the map and the tensors."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return tuple(inputs[0].run(inputs[1:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        step: Map = inputs[0]
        ctx.mark_non_differentiable(*[t for i, t in enumerate(output) if i not in step.active])
        if step.active:
            ctx.name, ctx.active, ctx.count = step.name, step.active, len(output)
            ctx.axes = [step.axes[i] for i in step.active] if step.axes else ()
            ctx.terms = _terms_of_forward(step)
            position = "{}.{}".format(*step.position)
            ctx.calls = Backward(f"model_parallel.{step.name}", position, step.group, step.scope)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_derivative(ctx, _PARTNERS[ctx.name], ctx.calls.begin(), grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        scope = ctx.calls.scope._replace(tag=f"tangent of {ctx.calls.name}")
        return _derivative(ctx, ctx.name, scope, tangents[1:])


def _derivative(
    ctx: Any, name: Name, scope: Scope, given: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    step = Map(
        name, scope, [given[index].to_dense() for index in ctx.active], ctx.axes, terms=ctx.terms
    )
    found = dict(zip(ctx.active, run_together(ctx.calls.name, scope, step.apply), strict=True))
    return tuple([found.get(index) for index in range(ctx.count)])
