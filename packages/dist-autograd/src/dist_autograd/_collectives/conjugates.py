"""The four maps between replicated and sharded tensors, each the backward of its partner.

    replicate   <->  all_reduce
    split       <->  all_gather

A replicated tensor stands for one tensor, so each copy gets that tensor's whole gradient.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.operations import AllGather, AllReduce, Axis, Operation, Scope, Term, run

from .._graph.node import add_node
from .._graph.step import SAME_LEAVES, Derive, Step, may_have_derivative
from .._nestings import tensors_in, with_tensors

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


class Map(Step):
    """One use of a map on the tensors of `x`. A gather's `axes` are known once it has run."""

    is_anchored = False  # the ranks share one loss, so their gradients are constants alike

    def __init__(
        self,
        name: Name,
        scope: Scope,
        x: Any,
        axes: Sequence[Axis] = (),
        gather: AllGather | None = None,
        terms: Sequence[Term] = (),
    ) -> None:
        operation: Operation = AllReduce(op="sum")
        super().__init__(
            gather or AllGather(axes=axes) if name == "all_gather" else operation, scope
        )
        self._name, self._x, self._axes, self._position = name, x, axes, (0, 0)
        self._is_local = name in ("replicate", "split")
        self.active_columns = [
            i for i, tensor in enumerate(tensors_in(x)) if may_have_derivative(tensor)
        ]
        active = Term(
            "requires_grad", tuple(self.active_columns), SAME_LEAVES["requires_grad"], True
        )
        self.terms += _TERM, active, *terms

    def apply(self) -> Any:
        return with_tensors(self._x, add_node(self, None, tensors_in(self._x))[:-1])

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        key = self.group.group
        if self._is_local:
            if key is not None and self.active_columns:
                number, since = _positions.get(key, (0, 0))
                self._position = _positions[key] = number, since + 1
            if self._name == "replicate":
                return [tensor.clone() for tensor in tensors]
            pairs = zip(tensors, self._axes, strict=True)
            return [_part(tensor, axis, self.group.rank) for tensor, axis in pairs]
        outcome = run(self.operation, with_tensors(self._x, tensors), self.scope, self.terms)
        self._axes, self._position = outcome.axes, (outcome.number, 0)
        if key is not None:
            _positions[key] = self._position
        return tensors_in(outcome.result)

    def derivative(self) -> tuple[str, int | str, Derive]:
        name, axes = self._name, [self._axes[i] for i in self.active_columns] if self._axes else ()
        terms = []
        if self._is_local:  # so its backward has to compare what it was given
            terms = [] if self.scope.tag is None else [Term("forward_tag", self.scope.tag)]
            terms += [Term("sizes", tuple(axis.sizes)) for axis in self._axes]

        def derive(is_backward: bool, scope: Scope, tensors: Sequence[Tensor], _: object) -> Step:
            return Map(_PARTNERS[name] if is_backward else name, scope, tensors, axes, terms=terms)

        return f"model_parallel.{name}", "{}.{}".format(*self._position), derive

    def batch(self, length: int, columns: Collection[int]) -> NoReturn:
        raise ArgumentError(
            f"model_parallel.{self._name} does not work under vmap. Give x a batch dim instead."
        )


def _part(tensor: Tensor, axis: Axis, rank: int) -> Tensor:
    part = tensor.narrow(axis.dim, sum(axis.sizes[:rank]), axis.sizes[rank])
    return part.clone(memory_format=torch.contiguous_format)
