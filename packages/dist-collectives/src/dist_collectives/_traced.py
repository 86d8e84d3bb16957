"""Unchecked collectives under torch.compile: one opaque operator that runs the eager code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

import dist_world

from . import _arguments, _internals, _ops, _routing
from ._arguments import Split, resized
from ._call import Call, Scope
from ._concatenation import Concatenation
from ._errors import GroupError
from ._group import ALONE, DEFAULT, Pinned, pin
from ._reduction import reduce_leaves, reduce_scatter_leaves
from ._tree import flatten, unflatten
from ._value import Value
from ._weights import weight_for


@torch.library.custom_op(
    "dist_collectives::unchecked",
    mutates_args=(),
    # torch 2.6 cannot infer this from modern annotations.
    schema="(str name, Tensor[] tensors, Tensor[] like, Tensor? weight, str op, SymInt[] layout,"
    " str group, SymInt size, float? timeout) -> Tensor[]",
)
def _unchecked(
    name: str,
    tensors: list[Tensor],
    like: list[Tensor],
    weight: Tensor | None,
    op: str,
    layout: list[int],
    group: str,
    size: int,
    timeout: float | None,
) -> list[Tensor]:
    """`like` has the results' shapes and dtypes; `layout` each tensor's dim and then its sizes."""
    splits = [
        Split(layout[i], layout[i + 1 : i + 1 + size]) for i in range(0, len(layout), size + 1)
    ]
    resolved = None if group in (ALONE, DEFAULT) else _internals.group_named(group)
    with (
        dist_world.standalone(group == ALONE),
        Call(name, resolved, timeout, check=False) as call,
    ):
        if call.size != size:
            raise GroupError(
                f"This {name} was compiled for {size} ranks, but its group now has {call.size}. "
                "Call torch.compiler.reset() after making a new group."
            )
        if name == "all_reduce":
            return reduce_leaves(call, Value(tensors), op, weight)
        if name == "reduce_scatter":
            return reduce_scatter_leaves(call, Value(tensors), op, splits)
        if name == "all_gather":
            return Concatenation(call, tensors, splits=splits).run() or []
        step = len(tensors) // size
        sent, due = ([t[r * step : (r + 1) * step] for r in range(size)] for t in (tensors, like))
        return flatten(_routing.all_to_all(call, sent, due))


@_unchecked.register_fake
def _(name: str, tensors: list[Tensor], like: list[Tensor], *rest: object) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in like]


def applies(x: Any, scope: Scope) -> bool:
    """Whether this call is being compiled and can stay in the graph."""
    if scope.check:
        return False
    # A backward is traced later, when torch no longer says that it is compiling.
    if not (scope.group.compiled if isinstance(scope.group, Pinned) else is_compiling()):
        return False
    leaves = flatten(x)
    return len(leaves) > 0 and all(isinstance(leaf, Tensor) for leaf in leaves)


def _result_dtype(op: str, leaf: Tensor) -> torch.dtype:
    return _ops.rule_for(op, leaf.dtype, narrow=_ops.needs_narrow_mean(op, leaf)).result


class Tracer:
    """The collectives of one group, in Python that Dynamo can follow."""

    def __init__(self, scope: Scope) -> None:
        _, self.rank, self.size, self.group = pin(scope.group)
        self.timeout = dist_world.timeout_seconds(scope.timeout)

    def _run(
        self,
        name: str,
        tensors: Sequence[Tensor],
        like: list[Tensor],
        op: str = "",
        splits: Sequence[Split] = (),
        weight: Tensor | None = None,
    ) -> list[Tensor]:
        layout = [number for split in splits for number in (split.dim, *split.sizes)]
        inputs = [tensor.detach() for tensor in tensors]
        results: list[Tensor] = _unchecked(
            name, inputs, like, weight, op, layout, self.group, self.size, self.timeout
        )
        return results

    def all_gather(
        self, x: Any, dim: int, stack: bool, sizes: Any, splits: Sequence[Split] | None
    ) -> tuple[Any, Sequence[Split]]:
        leaves = flatten(x)
        if splits is None:
            sizes = None if sizes is None else _arguments.lengths(sizes, self.size)
            splits = [
                _arguments.gather_split(leaf.shape, dim, stack, sizes, self.rank, self.size)
                for leaf in leaves
            ]
        rows, like = [], []
        for index, (axis, lengths) in enumerate(splits):
            leaf = leaves[index]
            rows.append(leaf.unsqueeze(axis) if stack or leaf.ndim == 0 else leaf)
            like.append(leaf.new_empty(resized(rows[-1].shape, axis, sum(lengths))))
        return unflatten(x, self._run("all_gather", rows, like, splits=splits)), splits

    def all_reduce(self, x: Any, op: Any, weight: Any) -> Any:
        leaves, op = flatten(x), _ops.op_name(op)
        if weight is not None:
            weight = weight_for(weight, op, leaves).detach()
        like = [t.new_empty(t.shape, dtype=_result_dtype(op, t)) for t in leaves]
        return unflatten(x, self._run("all_reduce", leaves, like, op, weight=weight))

    def reduce_scatter(
        self, x: Any, op: Any, dim: int, sizes: Any, splits: Sequence[Split] | None
    ) -> tuple[Any, Sequence[Split]]:
        leaves, op = flatten(x), _ops.op_name(op)
        if splits is None:
            sizes = None if sizes is None else _arguments.lengths(sizes, self.size)
            splits = [_arguments.scatter_split(t.shape, dim, sizes, self.size) for t in leaves]
        like = []
        for index, (axis, lengths) in enumerate(splits):
            leaf = leaves[index]
            shape = resized(leaf.shape, axis, lengths[self.rank])
            like.append(leaf.new_empty(shape, dtype=_result_dtype(op, leaf)))
        return unflatten(x, self._run("reduce_scatter", leaves, like, op, splits)), splits

    def all_to_all(self, chunks: Any, due: Sequence[Any] | None) -> list[Any]:
        chunks = _arguments.one_per_rank(chunks, self.size)
        due = [chunks[self.rank]] * self.size if due is None else list(due)
        like = [leaf.new_empty(leaf.shape) for leaf in flatten(due)]
        received: list[Any] = unflatten(due, self._run("all_to_all", flatten(chunks), like))
        return received
