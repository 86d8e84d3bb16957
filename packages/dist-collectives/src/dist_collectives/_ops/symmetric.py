"""The operations in which every rank has the same part, each beside its transpose."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from .._errors import ArgumentError
from .._protocol.group import require_flag
from .._protocol.request import Options
from .._protocol.turn import Turn
from .._values.value import Value
from . import arguments
from .arithmetic import Op, op_name
from .base import Axis, Finish, Operation, Outcome, Shapes, Template, by_rank, placeholders
from .concatenation import concatenate
from .delivery import chunk_values, deliver
from .messages import EVERYONE
from .reduction import reduce_leaves, reduce_scatter_leaves


@dataclass(frozen=True)
class AllGather(Operation):
    """`dist_collectives.all_gather`. `divided` makes it the transpose of a mean."""

    name: ClassVar[str] = "all_gather"
    combines: ClassVar[bool] = True

    dim: int = 0
    stack: bool = False
    pad: complex | None = None
    sizes: Sequence[int] | None = None
    divided: bool = field(default=False, kw_only=True)

    def linear(self, axes: Sequence[Axis]) -> Operation:
        return AllGather(pad=None if self.pad is None else 0, axes=axes, divided=self.divided)

    def transpose(self) -> Operation:
        """Its results keep any padding of the other dims."""
        return ReduceScatter("mean" if self.divided else "sum", axes=self.axes)

    def _arguments(self, shapes: Shapes, rank: int, size: int) -> tuple[Options, Sequence[Axis]]:
        require_flag("stack", self.stack)
        dim, stack, sizes = arguments.integer("dim", self.dim), bool(self.stack), None
        options: Options = {"dim": dim, "stack": True} if stack else {"dim": dim}
        if self.pad is not None:
            options["pad"] = arguments.padding(self.pad)
        if self.sizes is not None:
            if stack:
                raise ArgumentError("sizes= has no meaning with stack=True. Pass only one of them.")
            options["sizes"] = sizes = arguments.lengths(self.sizes, size)
        return options, self.axes or arguments.gather_axes(shapes, dim, stack, sizes, rank, size)

    def _start(self, turn: Turn, x: Any) -> Finish:
        value = Value(x)
        return start_gather(turn, value, self._declare(turn, value), EVERYONE)

    def _start_linear(self, turn: Turn, tensors: list[Tensor], due: Sequence[Template]) -> Finish:
        return self._start(turn, [t / turn.size for t in tensors] if self.divided else tensors)


def start_gather(turn: Turn, value: Value, axes: Sequence[Axis], dst: int) -> Finish:
    value.refuse_gradients()
    sizes: Any = turn.options.get("sizes")
    if value.x is None and sizes and sizes[turn.rank]:
        raise ArgumentError("x is None, but sizes gives this rank rows. Make its size 0.")
    joined = concatenate(turn, value, axes, dst)

    def finish() -> Outcome:
        like, found, leaves = joined()
        return Outcome(None if leaves is None else like.rebuild(leaves), turn.number, found)

    return finish


@dataclass(frozen=True)
class ReduceScatter(Operation):
    """`dist_collectives.reduce_scatter`."""

    name: ClassVar[str] = "reduce_scatter"
    combines: ClassVar[bool] = True

    op: Op = "sum"
    dim: int = 0
    sizes: Sequence[int] | None = None

    def linear(self, axes: Sequence[Axis]) -> Operation:
        return ReduceScatter(linear_op(self.op), axes=axes)

    def transpose(self) -> Operation:
        return AllGather(axes=self.axes, divided=self.op == "mean")

    def _arguments(self, shapes: Shapes, rank: int, size: int) -> tuple[Options, Sequence[Axis]]:
        op, dim, sizes = op_name(self.op), arguments.integer("dim", self.dim), None
        options: Options = {"op": op, "dim": dim}
        if self.sizes is not None:
            options["sizes"] = sizes = arguments.lengths(self.sizes, size)
        return options, self.axes or arguments.scatter_axes(shapes, dim, sizes, size)

    def _start(self, turn: Turn, x: Any) -> Finish:
        value = Value(x)
        axes, op = self._declare(turn, value), op_name(self.op)
        results = reduce_scatter_leaves(turn, value, op, axes)
        return lambda: Outcome(value.rebuild(results), turn.number, axes)


@dataclass(frozen=True)
class AllReduce(Operation):
    """`dist_collectives.all_reduce`."""

    name: ClassVar[str] = "all_reduce"
    combines: ClassVar[bool] = True

    op: Op = "sum"
    weight: float | Tensor | None = None

    def linear(self, axes: Sequence[Axis]) -> Operation:
        return AllReduce(linear_op(self.op, self.weight))

    def transpose(self) -> Operation:
        return self

    def _arguments(self, shapes: Shapes, rank: int, size: int) -> tuple[Options, Sequence[Axis]]:
        return {"op": op_name(self.op)}, ()

    def _start(self, turn: Turn, x: Any) -> Finish:
        op, weight = op_name(self.op), self.weight
        turn.declare({"op": op} if weight is None else {"op": op, "weight": ...})
        value = Value(x)
        results = reduce_leaves(turn, value, op, weight)
        return lambda: Outcome(value.rebuild(results), turn.number)


def linear_op(op: Op, weight: object = None) -> Op:
    name = op_name(op)
    if name not in ("sum", "mean") or weight is not None:
        raise ArgumentError(f'This {name} is not linear. Write it in terms of op="sum".')
    return "sum" if name == "sum" else "mean"


@dataclass(frozen=True)
class AllToAll(Operation):
    """`dist_collectives.all_to_all`.

    With `check=False`, `like` has the forms that will arrive, if not that of this rank's own chunk.
    """

    name: ClassVar[str] = "all_to_all"
    takes_chunks: ClassVar[bool] = True
    gives_chunks: ClassVar[bool] = True

    like: Sequence[Any] | None = None

    def linear(self, axes: Sequence[Axis]) -> Operation:
        return AllToAll()

    def transpose(self) -> Operation:
        return self

    def _start(self, turn: Turn, x: Any) -> Finish:
        values = chunk_values(turn, x)
        given = [value for value in values if value.x is not None] or values
        own = values[turn.rank]
        if len({(value.form, value.specs) for value in given}) == 1:
            turn.expect(given[0], None, optional=True)
            own = given[0] if turn.check else own
        else:
            turn.expect(Value(list(x), "chunks"), None)
        due = [own] * turn.size if self.like is None else [Value(chunk) for chunk in self.like]
        arrived = deliver(turn, dict(enumerate(values)), dict(enumerate(due)), values, "all pairs")
        return lambda: Outcome(arrived()[0], turn.number)

    def _start_linear(self, turn: Turn, tensors: list[Tensor], due: Sequence[Template]) -> Finish:
        like = None if turn.check else by_rank(placeholders(due), turn.size)
        return AllToAll(like)._start(turn, by_rank(tensors, turn.size))


@dataclass(frozen=True)
class RingShift(Operation):
    """`dist_collectives.ring_shift`."""

    name: ClassVar[str] = "ring_shift"

    shift: int = 1

    def transpose(self) -> Operation:
        return RingShift(-arguments.integer("shift", self.shift))

    def _start(self, turn: Turn, x: Any) -> Finish:
        shift = arguments.integer("shift", self.shift)
        turn.declare({"shift": shift})
        value = Value(x)
        turn.expect(value, None, compared={"shift": shift % turn.size}, optional=True)
        after, before = (turn.rank + shift) % turn.size, (turn.rank - shift) % turn.size
        arrived = deliver(turn, {after: value}, {before: value}, [value], "one each")
        return lambda: Outcome(arrived()[0][0], turn.number)
