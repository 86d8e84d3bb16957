"""Put an operation into the autograd graph, as one node that runs it.

    backward   operation.linear().transpose()   on the gradients
    jvp        operation.linear()               on the tangents
    vmap       operation.batched()              with the mapped dim last

Each rule is such a node again, so they compose to any order. Every node has one more output, an
empty anchor, which the nodes of its derivatives take as an input. So a higher derivative runs them
all on every rank, even on a rank whose gradients or tangents happen to be constants.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from dist_collectives.operations import (
    Operation,
    Outcome,
    Scope,
    Term,
    can_trace,
    eager,
    together,
    trace,
)

from .._internals import in_forward_mode, transforms_active
from .._nestings import with_tensors, without_dtensors
from .backward import Backward
from .step import Forms, Step, UserStep

Tag = str | int | None
run_together = eager(together)


def call(name: str, scope: Scope, body: Callable[..., Any], *args: Any) -> Any:
    """`body(scope, *args)`. A checked call stays out of a compiled graph as a whole."""
    if not scope.check and torch.compiler.is_compiling():
        return body(scope, *args)
    return run_together(name, scope, body, scope, *args)


def linear(scope: Scope, operation: Operation, x: Any) -> Any:
    """The body of a call that is one operation and no more."""
    x = without_dtensors("chunks" if operation.takes_chunks else "x", x)
    return apply(operation, x, scope).result


def apply(operation: Operation, x: Any, scope: Scope, terms: Sequence[Term] = ()) -> Outcome:
    """Make a call whose result has the derivatives of `x`."""
    if can_trace(operation, x, scope):
        return trace(operation, x, scope)
    return _apply_eagerly(operation, x, scope, terms)


@eager
def _apply_eagerly(operation: Operation, x: Any, scope: Scope, terms: Sequence[Term]) -> Outcome:
    step, anchor = UserStep(operation, scope, x, terms), None
    if step.has_source and torch.is_grad_enabled() and not step.is_transformed:
        # Autograd makes no node without an input that requires gradients.
        anchor = torch.empty(0, requires_grad=True)
    if not (step.active_columns or step.is_transformed or anchor is not None):
        step.run(step.tensors)
        return step.outcome
    results = add_node(step, anchor, step.tensors)[:-1]
    return Outcome(with_tensors(step.outcome.result, results), *step.outcome[1:])


def add_node(step: Step, anchor: Tensor | None, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Run the step in a node. The last output is the node's anchor."""
    node = _Node if transforms_active() else _PlainNode
    outputs: tuple[Tensor, ...] = node.apply(step, anchor, *tensors)  # type: ignore[no-untyped-call]
    return outputs


class _Derivative:
    """A finished step's linear map, from its active inputs to its active outputs."""

    def __init__(self, step: Step, inputs: Forms, outputs: Forms) -> None:
        self.inputs, self.outputs = inputs, outputs
        name, number, self._derive = step.derivative()
        self.calls = Backward(name, number, step.group, step.scope)

    def backward(self, ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        is_recorded = torch.is_grad_enabled() or in_forward_mode() or transforms_active()
        anchor = ctx.saved_tensors[0] if is_recorded else None
        results = self._run(True, self.calls.begin(), anchor, grads)
        for index, like in enumerate(self.inputs):
            if like and (result := results[index]) is not None and result.shape != like.shape:
                results[index] = result[tuple(map(slice, like.shape))]  # without the padding
        return results

    def jvp(self, anchor: Tensor, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        scope = self.calls.scope._replace(tag=f"tangent of {self.calls.name}")
        return self._run(False, scope, anchor, tangents)

    def _run(
        self, is_backward: bool, scope: Scope, anchor: Tensor | None, given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        ins, outs = (self.outputs, self.inputs) if is_backward else (self.inputs, self.outputs)
        tensors = []
        for like, tensor in zip(ins, given, strict=False):  # the anchor may follow
            if like and tensor is None:
                tensors.append(torch.zeros(tuple(like.shape), dtype=like.dtype, device=like.device))
            elif like and tensor is not None:
                tensors.append(tensor.to_dense() if tensor.is_sparse else tensor)
        step = self._derive(is_backward, scope, tensors, list(filter(None, outs)))
        if anchor is None:
            results = iter(step.run(tensors))
        else:
            results = iter(add_node(step, anchor if step.is_anchored else None, tensors))
        return [next(results) if like else None for like in outs]


class _Node(Function):
    """Its inputs are the step, an anchor or None, and the tensors."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        results = inputs[0].run(inputs[2:])
        device = results[0].device if results else "cpu"
        return (*results, torch.empty(0, dtype=torch.float32, device=device))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        step, results, anchor = inputs[0], output[:-1], output[-1]
        given, made = step.active_forms(inputs[2:], True), step.active_forms(results, False)
        if not all(made):
            pairs = zip(results, made, strict=True)
            ctx.mark_non_differentiable(*[result for result, like in pairs if not like])
        ctx.set_materialize_grads(False)
        if any(made) or any(given):
            ctx.derivative = _Derivative(step, given, made)
            ctx.save_for_backward(anchor)
            if in_forward_mode():
                ctx.save_for_forward(anchor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        derivative: _Derivative = ctx.derivative
        calls = derivative.calls
        return None, None, *run_together(calls.name, calls.scope, derivative.backward, ctx, grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (anchor,) = ctx.saved_tensors
        return *ctx.derivative.jvp(anchor, tangents[2:]), torch.zeros_like(anchor)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Any, Any]:
        (step, anchor, *tensors), dims, length = inputs, in_dims[2:], info.batch_size
        columns = step.columns(len(tensors), is_input=True)
        mapped = step.batch(
            length, {c for c, d in zip(columns, dims, strict=True) if d is not None}
        )
        for index, (tensor, dim) in enumerate(zip(tensors, dims, strict=True)):
            if dim is not None:
                tensors[index] = tensor.movedim(dim, -1)
            elif columns[index] in mapped:
                tensors[index] = tensor.unsqueeze(-1).expand(*tensor.shape, length)
        *results, anchor = add_node(step, anchor, tensors)
        out_dims = [
            result.ndim - 1 if column in mapped else None
            for result, column in zip(results, step.columns(len(results), False), strict=True)
        ]
        return (*results, anchor.expand(length, 0)), (*out_dims, 0)


class _PlainNode(Function):
    """The same outside torch.func. With `setup_context`, each `apply` would inspect a signature."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _Node.forward(*inputs)
        _Node.setup_context(ctx, inputs, output)
        return output

    backward = staticmethod(_Node.backward)
    jvp = staticmethod(_Node.jvp)
