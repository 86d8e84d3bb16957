"""One differentiable call, as autograd sees it: a flat list of tensors in, and one out.

The tensors at one position of the nesting form a column, which has one tensor per chunk if the
operation takes or gives chunks. A column has a derivative as a whole or not at all.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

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

from .._nestings import tensors_in, with_tensors

_SAME_VMAP = (
    "Map over the same leaves and the same length on every rank. "
    "A Jacobian has no meaning where the ranks' shapes differ."
)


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
    """A derivative's call. Every column has a derivative, so that all ranks treat them alike."""

    outcome: Outcome
    is_anchored = True  # its node depends on the node that it is a derivative of

    def __init__(self, operation: Operation, scope: Scope, due: Sequence[Template] = ()) -> None:
        self.operation, self.scope, self._due = operation, scope, due
        self.group = pin(scope.group)
        self.terms: list[Term] = []

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.outcome = run_linear(self.operation, tensors, self._due, self.scope, self.terms)
        results: list[Tensor] = self.outcome.result
        return results

    def columns(self, count: int, is_input: bool) -> Sequence[int]:
        """The column of each of so many inputs or outputs."""
        if not (self.operation.takes_chunks if is_input else self.operation.gives_chunks):
            return range(count)
        width = max(count // self.group.size, 1)
        return [index % width for index in range(count)]

    def active(self, count: int, is_input: bool) -> Sequence[int]:
        """Which of so many inputs or outputs have a derivative."""
        return range(count)

    def active_axes(self) -> Sequence[Axis]:
        return self.outcome.axes

    def derivative(self) -> "tuple[str, int | str, Derive]":
        """The call's name and number, and what makes its derivatives. That holds no tensor."""
        linear = self.operation.linear(self.active_axes())

        def derive(is_backward: bool, scope: Scope, _: object, due: Sequence[Template]) -> Step:
            return Step(linear.transpose() if is_backward else linear, scope, due)

        return self.operation.name, self.outcome.number, derive

    def batch(self, length: int, columns: Collection[int]) -> Collection[int] | None:
        """Prepare for one more dim at the end of these columns. It gives them, or None for all."""
        self._require_same_vmap(length)
        self._due = [t._replace(shape=(*t.shape, length)) for t in self._due]
        return None

    def _require_same_vmap(self, length: int) -> None:
        # check=False promises the shapes that the caller sees, and this length is not among them.
        self.scope = self.scope._replace(check=True)
        self.terms.append(Term("vmap", length, _SAME_VMAP))


# The step of a backward or a jvp, from its scope, its inputs and the forms of its results.
Derive = Callable[[bool, Scope, Sequence[Tensor], Sequence[Template]], Step]


class UserStep(Step):
    """The caller's own call. `x` may hold more than tensors, and only some have a derivative."""

    def __init__(self, operation: Operation, scope: Scope, x: Any) -> None:
        super().__init__(operation, scope)
        self._x, self._leaves = x, flatten(x)
        self.positions = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
        self.tensors: list[Tensor] = [self._leaves[i] for i in self.positions]
        self.active_columns: Collection[int] = ()
        self.has_source = isinstance(operation, (Broadcast, Scatter))

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        unwrapped = any(map(operator.is_not, tensors, self.tensors))
        x = with_tensors(self._x, tensors) if unwrapped else self._x
        self.outcome = outcome = run(self.operation, x, self.scope, self.terms)
        if self.has_source:
            self.active_columns = set(outcome.recording)
        elif outcome.result is None and isinstance(self.operation, (Gather, Reduce)):
            self.outcome = outcome._replace(result=no_result(x, outcome.axes))
        return tensors_in(self.outcome.result)

    def active(self, count: int, is_input: bool) -> Sequence[int]:
        columns = enumerate(self.columns(count, is_input))
        return [index for index, column in columns if column in self.active_columns]

    def active_axes(self) -> Sequence[Axis]:
        axes = self.outcome.axes
        return [axes[self.positions[c]] for c in sorted(self.active_columns)] if axes else ()

    def name_columns(self, name: str, columns: Collection[int], fix: str) -> None:
        """Require these columns to be the same on every rank."""
        if len(columns) == len(self.tensors):
            self.terms.append(Term(name, None, fix))
        else:
            leaves = tuple([self.positions[column] for column in sorted(columns)])
            self.terms.append(Term(name, leaves, fix, names_leaves=True))

    def batch(self, length: int, columns: Collection[int]) -> Collection[int] | None:
        self._require_same_vmap(length)
        self.name_columns("mapped", columns, _SAME_VMAP)
        shapes = [getattr(leaf, "shape", ()) for leaf in self._leaves]
        self.operation = self.operation.batched(shapes, self.group.rank, self.group.size)
        return columns
