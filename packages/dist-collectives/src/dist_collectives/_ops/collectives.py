"""Each collective as an operation, beside its transpose.

A source's `recording` is a list of integers that travels with its value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from .._errors import ArgumentError
from .._protocol.group import require_flag
from .._protocol.request import Options
from .._protocol.turn import Turn
from .._values.nesting import Value
from . import arguments
from .arithmetic import Op, op_name
from .base import Axis, Finish, Operation, Outcome, Shapes, Template, by_rank, placeholders
from .concatenation import concatenate
from .messages import EVERYONE, chunk_values, deliver, require_template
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
        return _start_gather(turn, value, self._declare(turn, value), EVERYONE)

    def _start_linear(self, turn: Turn, tensors: list[Tensor], due: Sequence[Template]) -> Finish:
        return self._start(turn, [t / turn.size for t in tensors] if self.divided else tensors)


def _start_gather(turn: Turn, value: Value, axes: Sequence[Axis], dst: int) -> Finish:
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
        return ReduceScatter(_linear_op(self.op), axes=axes)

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
        return AllReduce(_linear_op(self.op, self.weight))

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


def _linear_op(op: Op, weight: object = None) -> Op:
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
        return Reduce(_linear_op(self.op), self.dst, self.group_dst)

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
        return _start_gather(turn, value, axes, target)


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
