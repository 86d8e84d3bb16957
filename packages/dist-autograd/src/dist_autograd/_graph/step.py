"""One call as autograd sees it: flat lists of tensors in and out, and which have derivatives.

The tensors at one position of the nesting form a column, which has one tensor per chunk if the
operation takes or gives chunks. A column has a derivative as a whole or not at all, and is then
active. Every rank must run the same derivatives, so the ranks compare their active columns.
"""

import dataclasses
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from dist_collectives import ArgumentError
from dist_collectives.operations import (
    Axis,
    Broadcast,
    Gather,
    Operation,
    Outcome,
    Reduce,
    Scatter,
    Scope,
    Template,
    Term,
    flatten,
    pin,
    run,
    run_linear,
    unflatten,
)

from .._internals import in_forward_mode, transforms_active
from .._nestings import tensors_in, with_tensors

SAME_LEAVES = {
    "requires_grad": "Make the same leaves require gradients on every rank, even on one without "
    "rows.",
    "tangents": "Give the same leaves a tangent on every rank, even on one that only receives.",
}
_SAME_VMAP = (
    "Map over the same leaves and the same length on every rank. "
    "A Jacobian has no meaning where the ranks' shapes differ."
)
_ALL_COLUMNS = range(sys.maxsize)

Forms = list[Template | None]  # of each input or output of a step, if it is active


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


def no_result(x: Any, axes: Sequence[Axis] = ()) -> Any:
    """What a rank gets in place of None: a tensor without rows for each tensor of `x`."""
    empty: list[Tensor | None] = []
    for index, leaf in enumerate(flatten(x)):
        dim, _, is_new = axes[index] if axes else (0, (), True)
        if isinstance(leaf, Tensor):
            empty.append(leaf.new_empty((*leaf.shape[:dim], 0, *leaf.shape[dim + (not is_new) :])))
        else:
            empty.append(None)
    return unflatten(x, empty)


class Step:
    """A derivative's call. Every column is active, so that all ranks treat them alike."""

    outcome: Outcome
    active_columns: Collection[int] = _ALL_COLUMNS
    is_anchored = True  # its node depends on the node that it is a derivative of

    def __init__(self, operation: Operation, scope: Scope, forms: Sequence[Template] = ()) -> None:
        self.operation, self.scope, self._out_forms = operation, scope, forms
        self.group = pin(scope.group)
        self.terms: list[Term] = []

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.outcome = run_linear(self.operation, tensors, self._out_forms, self.scope, self.terms)
        results: list[Tensor] = self.outcome.result
        return results

    def columns(self, count: int, is_input: bool) -> Sequence[int]:
        """The column of each of so many inputs or outputs."""
        if not (self.operation.takes_chunks if is_input else self.operation.gives_chunks):
            return range(count)
        width = max(count // self.group.size, 1)
        return [index % width for index in range(count)]

    def active_forms(self, tensors: Sequence[Tensor], is_input: bool) -> Forms:
        forms: Forms = []
        for tensor, column in zip(tensors, self.columns(len(tensors), is_input), strict=True):
            is_active = column in self.active_columns
            forms.append(Template(tensor.shape, tensor.dtype, tensor.device) if is_active else None)
        return forms

    def active_axes(self) -> Sequence[Axis]:
        return self.outcome.axes

    def derivative(self) -> "tuple[str, int | str, Derive]":
        """The call's name and number, and what makes its derivatives. That holds no tensor."""
        linear = self.operation.linear(self.active_axes())

        def derive(is_backward: bool, scope: Scope, _: object, forms: Sequence[Template]) -> Step:
            return Step(linear.transpose() if is_backward else linear, scope, forms)

        return self.operation.name, self.outcome.number, derive

    def batch(self, length: int, columns: Collection[int]) -> Collection[int]:
        """Prepare for one more dim at the end of these columns. It gives those that get it."""
        self._require_same_vmap(length)
        self._out_forms = [t._replace(shape=(*t.shape, length)) for t in self._out_forms]
        return _ALL_COLUMNS

    def _require_same_vmap(self, length: int) -> None:
        # check=False promises the shapes that the caller sees, and this length is not among them.
        self.scope = self.scope._replace(check=True)
        self.terms.append(Term("vmap", length, _SAME_VMAP))


# The step of a backward or a jvp, from its scope, its inputs and the forms of its results.
Derive = Callable[[bool, Scope, Sequence[Tensor], Sequence[Template]], Step]


class UserStep(Step):
    """The caller's own call. `x` may hold more than tensors, and only some have a derivative."""

    def __init__(self, operation: Operation, scope: Scope, x: Any, terms: Sequence[Term]) -> None:
        super().__init__(operation, scope)
        self.terms += terms
        self._x, self._leaves = x, flatten(x)
        self._positions = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
        self.tensors: list[Tensor] = [self._leaves[i] for i in self._positions]
        self.has_source = isinstance(operation, (Broadcast, Scatter))
        self.is_transformed = transformed = transforms_active()
        self.active_columns: set[int] = set()
        columns = self.columns(len(self.tensors), is_input=True)
        for kind, indices in _levels(self.tensors, transformed):
            if indices and (kind == "tangents" or torch.is_grad_enabled()):
                followed = {columns[index] for index in indices}
                self.active_columns |= followed
                # Plain backward follows the source. Anything else needs an input on every rank.
                if transformed or not (self.has_source and kind == "requires_grad"):
                    self._require_same_columns(kind, followed, SAME_LEAVES[kind])
        if operation.takes_chunks and (self.active_columns or transformed):
            _require_one_form(x)
        if self.has_source:
            source: Any = operation
            self.operation = dataclasses.replace(source, recording=sorted(self.active_columns))
            if not torch.is_grad_enabled():
                self.terms.append(Term("no_grad", None, "Use the same grad mode on every rank."))

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        unwrapped = any(map(operator.is_not, tensors, self.tensors))
        x = with_tensors(self._x, tensors) if unwrapped else self._x
        self.outcome = outcome = run(self.operation, x, self.scope, self.terms)
        if self.has_source:
            self.active_columns = set(outcome.recording)
        elif outcome.result is None and isinstance(self.operation, (Gather, Reduce)):
            self.outcome = outcome._replace(result=no_result(x, outcome.axes))
        return tensors_in(self.outcome.result)

    def active_axes(self) -> Sequence[Axis]:
        axes = self.outcome.axes
        return [axes[self._positions[c]] for c in sorted(self.active_columns)] if axes else ()

    def _require_same_columns(self, name: str, columns: Collection[int], fix: str) -> None:
        if len(columns) == len(self.tensors):
            self.terms.append(Term(name, None, fix))
        else:
            leaves = tuple([self._positions[column] for column in sorted(columns)])
            self.terms.append(Term(name, leaves, fix, names_leaves=True))

    def batch(self, length: int, columns: Collection[int]) -> Collection[int]:
        self._require_same_vmap(length)
        self._require_same_columns("mapped", columns, _SAME_VMAP)
        shapes = [getattr(leaf, "shape", ()) for leaf in self._leaves]
        self.operation = self.operation.batched(shapes, self.group.rank, self.group.size)
        return columns


def _require_one_form(chunks: Any) -> None:
    if isinstance(chunks, (list, tuple)):
        forms = {tuple([getattr(leaf, "dtype", None) for leaf in flatten(c)]) for c in chunks}
        if len(forms) > 1:
            raise ArgumentError(
                "chunks differ in nesting or dtype. Give them all one form, "
                "with tensors of length 0 where there is nothing to send."
            )


def _levels(tensors: Sequence[Tensor], is_transformed: bool) -> list[tuple[str, list[int]]]:
    """For plain autograd or each torch.func transform: its mode, and which tensors it follows."""
    found: list[tuple[str, list[int]]] = []
    if is_transformed:
        _Probe.apply(found.append, *tensors)  # type: ignore[no-untyped-call]
    else:
        found.append(("requires_grad", [i for i, t in enumerate(tensors) if t.requires_grad]))
        if in_forward_mode():
            found.append(("tangents", [i for i, t in enumerate(tensors) if has_tangent(t)]))
    return found


class _Probe(Function):
    """Computes nothing. torch.func calls its rules once per level, and they report on it."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return torch.zeros(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.report, *tensors = inputs
        ctx.report(("requires_grad", [i for i, t in enumerate(tensors) if t.requires_grad]))
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        ctx.report(("tangents", [i for i, t in enumerate(tangents[1:]) if t is not None]))
        return torch.zeros(0)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, None]:
        return _Probe.apply(*inputs), None  # type: ignore[no-untyped-call]
