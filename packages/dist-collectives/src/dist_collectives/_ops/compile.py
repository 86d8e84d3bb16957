"""Unchecked calls under torch.compile: one opaque operator that runs the eager code.

    eager:     run(operation, x)   -> operation._start
    compiled:  trace(operation, x) -> the operator, whose arguments spell the operation
                                      forward:  run_linear(operation, ...)
                                      backward: the operator, for operation.transpose()

Dynamo can trace an autograd Function instead, but not one with a `jvp`. In torch 2.6 it also mixes
up what backward captures when shapes are dynamic, and gives wrong gradients without an error.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import dist_world

from .._errors import GroupError
from .._internals import group_named, keep_in_order, transforms_active
from .._protocol.group import ALONE, DEFAULT, Pinned, Scope, pin, seconds
from .._protocol.request import plain_tag
from .._values.leaves import LeafRefused, is_dtensor
from .._values.nesting import flatten, leaf_error, recording, unflatten
from . import arguments, running
from .arithmetic import op_name, result_dtype, weight_for
from .base import Axis, Operation, Outcome, Shapes, Template
from .collectives import AllGather, AllReduce, AllToAll, ReduceScatter
from .running import run_linear


def can_trace(operation: Operation, x: Any, scope: Scope) -> bool:
    """Whether this call is being compiled and can stay in the graph.

    Args:
        operation: The collective and its arguments.
        x: A tensor or a nesting.
        scope: The group, timeout, check and tag of the call.

    Examples:
        >>> can_trace(AllReduce(), torch.ones(2), Scope(check=False))  # not under torch.compile
        rank 0: False
        rank 1: False
    """
    if scope.check:
        return False
    # A backward is traced later, when torch no longer says that it is compiling.
    group = scope.group
    if not (group.compiled if isinstance(group, Pinned) else torch.compiler.is_compiling()):
        return False
    if not isinstance(operation, (AllGather, AllReduce, ReduceScatter, AllToAll)):
        return False
    leaves = flatten(x)
    only_tensors = len(leaves) > 0 and all(isinstance(leaf, Tensor) for leaf in leaves)
    return only_tensors and not any(map(is_dtensor, leaves)) and not transforms_active()


def trace(operation: Operation, x: Any, scope: Scope) -> Outcome:
    """Put a call for which `can_trace` holds into the graph. Linear ones keep their gradients.

    Args:
        operation: The collective and its arguments.
        x: A tensor or a nesting.
        scope: The group, timeout, check and tag of the call.

    Examples:
        >>> total = lambda x: trace(AllReduce(), x, Scope(check=False)).result
        >>> torch.compile(total, backend="eager")(torch.tensor([1 + rank]))
        rank 0: tensor([3])
        rank 1: tensor([3])
    """
    _, rank, size, group = pin(scope.group)
    plain_tag(scope.tag)
    leaves = flatten(x)
    shapes: Shapes = [leaf.shape for leaf in leaves]
    try:
        axes = operation._arguments(shapes, rank, size)[1]
    except LeafRefused as reason:
        raise leaf_error(x, "x", reason.leaf, str(reason)) from None
    form, weight = x, None
    if isinstance(operation, AllGather):
        shapes = [arguments.whole_shape(shapes[i], a, sum(a.sizes)) for i, a in enumerate(axes)]
    elif isinstance(operation, ReduceScatter):
        shapes = [arguments.part_shape(shapes[i], a, rank) for i, a in enumerate(axes)]
    elif isinstance(operation, AllToAll):
        own = arguments.one_per_rank(x, size)[rank]
        form = [own] * size if operation.like is None else list(operation.like)
        shapes = [leaf.shape for leaf in flatten(form)]
    elif isinstance(operation, AllReduce) and operation.weight is not None:
        weight = weight_for(operation.weight, op_name(operation.op), leaves).detach()
    timeout = seconds(scope.timeout)
    results = _call_operator(operation, axes, leaves, shapes, weight, group, size, timeout)
    return Outcome(unflatten(form, results), 0, axes, ())


def _call_operator(
    operation: Operation,
    axes: Sequence[Axis],
    tensors: Sequence[Tensor],
    due: Shapes,
    weight: Tensor | None,
    group: str,
    size: int,
    timeout: float | None,
) -> list[Tensor]:
    op = ""
    if isinstance(operation, (AllReduce, ReduceScatter)):
        op = op_name(operation.op)
    elif isinstance(operation, AllGather) and operation.divided:
        op = "mean"
    # Neither list is ever empty: torch would take that for a list of tensors.
    layout = [size] + [n for axis in axes for n in (axis.dim, int(axis.is_new), *axis.sizes)]
    shapes = [n for shape in due for n in (len(shape), *shape)]
    results: list[Tensor] = _operator(
        operation.name, op, list(tensors), weight, layout, shapes, group, timeout
    )[0]
    return results


def _operation(name: str, op: Any, weight: Any, layout: Sequence[int]) -> Operation:
    width = 2 + layout[0]
    rows = [layout[start : start + width] for start in range(1, len(layout), width)]
    axes = [Axis(row[0], row[2:], bool(row[1])) for row in rows]
    if name == AllGather.name:
        return AllGather(axes=axes, divided=op == "mean")
    if name == ReduceScatter.name:
        return ReduceScatter(op, axes=axes)
    return AllReduce(op, weight) if name == AllReduce.name else AllToAll()


def _templates(op: str, tensors: Sequence[Tensor], shapes: Sequence[int]) -> list[Template]:
    rest = iter(shapes)
    return [
        Template(
            [next(rest) for _ in range(next(rest))],
            result_dtype(op, tensor) if op else tensor.dtype,
            tensor.device,
        )
        for tensor in tensors
    ]


@torch.library.custom_op(
    "dist_collectives::unchecked",
    mutates_args=(),
    # torch 2.6 cannot infer this from modern annotations.
    schema="(str name, str op, Tensor[] tensors, Tensor? weight, SymInt[] layout,"
    " SymInt[] shapes, str group, float? timeout) -> (Tensor[], Tensor)",
)
def _operator(
    name: str,
    op: str,
    tensors: list[Tensor],
    weight: Tensor | None,
    layout: list[int],
    shapes: list[int],
    group: str,
    timeout: float | None,
) -> tuple[list[Tensor], Tensor]:
    """`layout` is the group's size and the axes. `shapes` is each result's ndim and lengths.

    The second output is empty. In torch 2.6, Inductor fails if an ordered one gives only a list.
    """
    resolved = None if group in (ALONE, DEFAULT) else group_named(group)
    with dist_world.standalone(group == ALONE), torch.no_grad():
        if (now := pin(resolved).size) != layout[0]:
            raise GroupError(
                f"This {name} was compiled for {layout[0]} ranks, but its group now has {now}. "
                "Call torch.compiler.reset() after making a new group."
            )
        operation, due = _operation(name, op, weight, layout), _templates(op, tensors, shapes)
        outcome = run_linear(operation, tensors, due, Scope(resolved, timeout, False))
        return list(outcome.result), tensors[0].new_empty(0, dtype=torch.bool)


@_operator.register_fake
def _(name: str, op: str, tensors: list[Tensor], *rest: Any) -> tuple[list[Tensor], Tensor]:
    keep_in_order(_operator)  # Inductor orders steps by their sizes, which may differ between ranks
    pairs = zip(tensors, _templates(op, tensors, rest[2]), strict=True)
    results = [tensor.new_empty(like.shape, dtype=like.dtype) for tensor, like in pairs]
    return results, tensors[0].new_empty(0, dtype=torch.bool)


def _setup_context(ctx: Any, inputs: Any, output: tuple[list[Tensor], Tensor]) -> None:
    name, op, tensors, weight, layout, _, group, timeout = inputs
    size = layout[0]
    ctx.operation, ctx.where = _operation(name, op, weight, layout), (group, size, timeout)
    ctx.shapes = [tensor.shape for tensor in tensors]
    # What arrives needs a gradient if it does on the sender, so all chunks are treated alike.
    width = len(tensors) // size if ctx.operation.takes_chunks else len(tensors)
    columns = {index % width for index, tensor in enumerate(tensors) if tensor.requires_grad}
    ctx.active = [index for index in range(len(tensors)) if index % width in columns]
    ctx.mark_non_differentiable(*[t for i, t in enumerate(output[0]) if i % width not in columns])


def _backward(ctx: Any, grads: list[Tensor], _: object) -> tuple[Any, ...]:
    axes = [ctx.operation.axes[index] for index in ctx.active] if ctx.operation.axes else []
    transpose = ctx.operation.linear(axes).transpose()
    active, due = ([items[index] for index in ctx.active] for items in (grads, ctx.shapes))
    results = dict(
        zip(ctx.active, _call_operator(transpose, axes, active, due, None, *ctx.where), strict=True)
    )
    return None, None, [results.get(index) for index in range(len(grads))], *[None] * 5


_operator.register_autograd(_backward, setup_context=_setup_context)


def dispatch(operation: Operation, x: Any, scope: Scope) -> Outcome:
    """In the compiled graph if it can be, and otherwise eagerly."""
    if not scope.check and can_trace(operation, x, scope):
        leaves = flatten(x)
        if not (isinstance(operation, AllGather) and recording(leaves)):  # which is refused
            return trace(operation, unflatten(x, [leaf.detach() for leaf in leaves]), scope)
    return running.run(operation, x, scope)


def result(operation: Operation, x: Any, scope: Scope, async_op: bool = False) -> Any:
    """What a public function returns."""
    if async_op:
        return running.start(operation, x, scope, async_op)
    return (running.run if scope.check else dispatch)(operation, x, scope).result
