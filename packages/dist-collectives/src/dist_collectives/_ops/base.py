"""What every operation has. Eager, compiled, async and differentiable calls all go through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._protocol.request import Options
from .._protocol.turn import Turn
from .._values.leaves import LeafRefused
from .._values.nesting import Value

Shapes = Sequence[Sequence[int]]


class Axis(NamedTuple):
    """Where one leaf is joined or cut: along `dim`, rank r has length `sizes[r]`.

    With `is_new`, the ranks' parts lack that dim, as in `torch.stack`.
    """

    dim: int
    sizes: Sequence[int]
    is_new: bool = False


class Template(NamedTuple):
    """A tensor without its data."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device


class Outcome(NamedTuple):
    """A result, and what its derivative needs to know.

    Attributes:
        result: What the function of the same name in `dist_collectives` returns.
        number: The call's place among the group's calls, which is the same on all ranks.
        axes: One for each leaf, if the operation joins or cuts leaves.
        recording: The source's `recording`, if the operation has a source.
    """

    result: Any
    number: int = 0
    axes: Sequence[Axis] = ()
    recording: Sequence[int] = ()


# The local end of a call, which runs when its transfers are complete and its turn is over.
Finish = Callable[[], Outcome]


@dataclass(frozen=True)
class Operation(ABC):
    """A collective with its arguments, apart from the value. They are checked when it runs.

    Given `axes` replace those that it would work out. It then treats any dims after those that the
    axes were found for as a batch, which is all that `vmap` needs.

    In code that may be compiled, give the arguments by name: torch 2.6 cannot trace them otherwise.
    """

    name: ClassVar[str]
    takes_chunks: ClassVar[bool] = False  # its input is a list with one value per rank
    gives_chunks: ClassVar[bool] = False
    combines: ClassVar[bool] = False  # so the ranks' numbers may be of different kinds

    axes: Sequence[Axis] | None = field(default=None, kw_only=True)

    @abstractmethod
    def transpose(self) -> "Operation":
        """The adjoint of a `linear` operation, which is its backward."""

    def linear(self, axes: Sequence[Axis]) -> "Operation":
        """The derivative for the leaves that had these axes in an `Outcome`."""
        return replace(self, axes=axes) if axes else self

    def batched(self, shapes: Shapes, rank: int, size: int) -> "Operation":
        """The operation for leaves that have these shapes, and then any further dims."""
        try:
            axes = self._arguments(shapes, rank, size)[1]
        except LeafRefused as reason:
            raise ArgumentError(f"Leaf {reason.leaf} of x {reason}") from None
        return replace(self, axes=axes) if axes else self

    def _arguments(self, shapes: Shapes, rank: int, size: int) -> tuple[Options, Sequence[Axis]]:
        """Check the arguments. It gives those that ranks compare, and each leaf's axis."""
        return {}, ()

    def _declare(self, turn: Turn, value: Value) -> Sequence[Axis]:
        try:
            options, axes = self._arguments(value.shapes, turn.rank, turn.size)
        except LeafRefused as reason:
            raise value.error(reason.leaf, str(reason)) from None
        turn.declare(options)
        return axes

    @abstractmethod
    def _start(self, turn: Turn, x: Any) -> Finish:
        """Shake hands, and issue every transfer."""

    def _start_linear(self, turn: Turn, tensors: list[Tensor], due: Sequence[Template]) -> Finish:
        """`_start` for a flat list of tensors, if the results' forms are known."""
        return self._start(turn, tensors)


def by_rank(items: Sequence[Any], size: int) -> list[list[Any]]:
    """A flat list as one chunk per rank."""
    width = len(items) // size
    return [list(items[rank * width : (rank + 1) * width]) for rank in range(size)]


def placeholders(templates: Sequence[Template]) -> list[Tensor]:
    """Tensors of these forms, with one element of memory each."""
    return [
        torch.empty((), dtype=dtype, device=device).expand(tuple(shape))
        for shape, dtype, device in templates
    ]
