"""The operations with one source or destination, each beside its transpose.

A source's `recording` is a list of integers that travels with its value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from .._protocol.request import Options
from .._protocol.turn import Turn
from .._values.value import Value
from . import arguments
from .arithmetic import Op, op_name
from .base import Axis, Finish, Operation, Outcome, Shapes, Template, by_rank, placeholders
from .delivery import chunk_values, deliver, require_template
from .messages import EVERYONE
from .reduction import reduce_leaves
from .symmetric import linear_op, start_gather


@dataclass(frozen=True)
class Broadcast(Operation):
    """`dist_collectives.broadcast`. `divided` makes it the transpose of a mean."""

    name: ClassVar[str] = "broadcast"

    src: int | None = None
    group_src: int | None = None
    recording: Sequence[int] = ()
    divided: bool = field(default=False, kw_only=True)

    def transpose(self) -> Operation:
        return Reduce("mean" if self.divided else "sum", self.src, self.group_src)

    def _start(self, turn: Turn, x: Any) -> Finish:
        source = arguments.root(turn, "src", self.src, self.group_src)
        sends = turn.rank == source
        require_template(turn, "x", x, sends)
        value = Value(x)
        turn.expect(value, value.shapes, optional=not sends)
        outgoing = {EVERYONE: value} if sends else {}
        arrived = deliver(turn, outgoing, {source: value}, [value], "shared", self.recording)
        return _from_source(turn, arrived)

    def _start_linear(self, turn: Turn, tensors: list[Tensor], due: Sequence[Template]) -> Finish:
        if turn.rank != arguments.root(turn, "src", self.src, self.group_src):
            return self._start(turn, placeholders(due))
        return self._start(turn, [t / turn.size for t in tensors] if self.divided else tensors)


def _from_source(turn: Turn, arrived: Callable[[], tuple[list[Any], Sequence[int]]]) -> Finish:
    def finish() -> Outcome:
        (result,), recording = arrived()
        return Outcome(result, turn.number, (), recording)

    return finish


@dataclass(frozen=True)
class Reduce(Operation):
    """`dist_collectives.reduce`."""

    name: ClassVar[str] = "reduce"
    combines: ClassVar[bool] = True

    op: Op = "sum"
    dst: int | None = None
    group_dst: int | None = None

    def linear(self, axes: Sequence[Axis]) -> Operation:
        return Reduce(linear_op(self.op), self.dst, self.group_dst)

    def transpose(self) -> Operation:
        return Broadcast(self.dst, self.group_dst, divided=self.op == "mean")

    def _start(self, turn: Turn, x: Any) -> Finish:
        op = op_name(self.op)
        turn.declare({"op": op})
        receives = arguments.root(turn, "dst", self.dst, self.group_dst) == turn.rank
        value = Value(x)
        results = reduce_leaves(turn, value, op)
        return lambda: Outcome(value.rebuild(results) if receives else None, turn.number)


@dataclass(frozen=True)
class Scatter(Operation):
    """`dist_collectives.scatter`."""

    name: ClassVar[str] = "scatter"
    takes_chunks: ClassVar[bool] = True

    src: int | None = None
    group_src: int | None = None
    recording: Sequence[int] = ()

    def transpose(self) -> Operation:
        return _GatherChunks(self.src, self.group_src)

    def _start(self, turn: Turn, x: Any) -> Finish:
        source = arguments.root(turn, "src", self.src, self.group_src)
        sends = turn.rank == source
        require_template(turn, "chunks", x, sends)
        values = chunk_values(turn, x) if sends or x is not None else []
        turn.expect(Value(list(x) if x else None, "chunks"), None, optional=True)
        outgoing = dict(enumerate(values)) if sends else {}
        due = {source: values[turn.rank] if values else Value(None)}
        return _from_source(turn, deliver(turn, outgoing, due, values, recording=self.recording))

    def _start_linear(self, turn: Turn, tensors: list[Tensor], due: Sequence[Template]) -> Finish:
        if turn.rank != arguments.root(turn, "src", self.src, self.group_src):
            return self._start(turn, [placeholders(due)] * turn.size)
        return self._start(turn, self._chunks(tensors, turn.size))

    def _chunks(self, tensors: list[Tensor], size: int) -> list[list[Tensor]]:
        return by_rank(tensors, size)


@dataclass(frozen=True)
class _GatherChunks(Operation):
    """The transpose of `Scatter`: one rank gets every rank's tensors, as they are."""

    name: ClassVar[str] = "gather"
    gives_chunks: ClassVar[bool] = True

    dst: int | None = None
    group_dst: int | None = None

    def transpose(self) -> Operation:
        return Scatter(self.dst, self.group_dst)

    def _start(self, turn: Turn, x: Any) -> Finish:
        return self._start_linear(turn, x, ())

    def _start_linear(self, turn: Turn, tensors: list[Tensor], due: Sequence[Template]) -> Finish:
        target, value = arguments.root(turn, "dst", self.dst, self.group_dst), Value(tensors)
        turn.expect(value, None)
        chunks = by_rank(placeholders(due), turn.size) if turn.rank == target else []
        like = {rank: value if turn.check else Value(chunk) for rank, chunk in enumerate(chunks)}
        arrived = deliver(turn, {target: value}, like, [value])
        return lambda: Outcome(arrived()[0] or None, turn.number)


@dataclass(frozen=True)
class Gather(Operation):
    """`dist_collectives.gather`."""

    name: ClassVar[str] = "gather"
    combines: ClassVar[bool] = True

    dst: int | None = None
    group_dst: int | None = None
    dim: int = 0

    def transpose(self) -> Operation:
        return _ScatterParts(self.dst, self.group_dst, axes=self.axes)

    def _arguments(self, shapes: Shapes, rank: int, size: int) -> tuple[Options, Sequence[Axis]]:
        dim = arguments.integer("dim", self.dim)
        return {"dim": dim}, self.axes or arguments.gather_axes(
            shapes, dim, False, None, rank, size
        )

    def _start(self, turn: Turn, x: Any) -> Finish:
        value = Value(x)
        axes = self._declare(turn, value)
        target = arguments.root(turn, "dst", self.dst, self.group_dst)
        return start_gather(turn, value, axes, target)


@dataclass(frozen=True)
class _ScatterParts(Scatter):
    """The transpose of `Gather`: the source's chunks are the parts of its tensors along `axes`."""

    takes_chunks: ClassVar[bool] = False

    def transpose(self) -> Operation:
        return Gather(self.src, self.group_src, axes=self.axes)

    def _chunks(self, tensors: list[Tensor], size: int) -> list[list[Tensor]]:
        parts = [
            tensor.unbind(dim) if is_new else tensor.split_with_sizes(sizes, dim)
            for tensor, (dim, sizes, is_new) in zip(tensors, self.axes or (), strict=True)
        ]
        return [list(chunk) for chunk in zip(*parts, strict=True)]
