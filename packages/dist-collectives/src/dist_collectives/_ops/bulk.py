"""The gather and the reductions that give every rank a result, each beside its transpose."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from .._errors import ArgumentError
from .._protocol.call import Call
from .._protocol.group import require_flag
from .._protocol.signature import Options
from .._values.value import Value
from . import arguments, metrics
from .base import Axis, Finish, Operation, Outcome, Shapes, Template
from .concatenation import Concatenation
from .dtypes import Op, op_name
from .messages import EVERYONE
from .reduction import reduce_leaves
from .scattered_reduction import reduce_scatter_leaves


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

    def _plan(self, shapes: Shapes, rank: int, size: int) -> tuple[Options, Sequence[Axis]]:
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

    def _start(self, call: Call, x: Any) -> Finish:
        value = Value(x)
        return start_gather(call, value, self._plan_call(call, value), EVERYONE)

    def _start_linear(self, call: Call, tensors: list[Tensor], due: Sequence[Template]) -> Finish:
        return self._start(call, [t / call.size for t in tensors] if self.divided else tensors)


def start_gather(call: Call, value: Value, axes: Sequence[Axis], dst: int) -> Finish:
    value.refuse_gradients()
    sizes: Any = call.options.get("sizes")
    if value.x is None and sizes and sizes[call.rank]:
        raise ArgumentError("x is None, but sizes gives this rank rows. Make its size 0.")
    gather = Concatenation(call, value, axes, dst)
    gather.start()

    def finish() -> Outcome:
        joined = gather.finish()
        result = None if joined is None else gather.value.rebuild(joined)
        return Outcome(result, call.number, gather.axes)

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

    def _plan(self, shapes: Shapes, rank: int, size: int) -> tuple[Options, Sequence[Axis]]:
        op, dim, sizes = op_name(self.op), arguments.integer("dim", self.dim), None
        options: Options = {"op": op, "dim": dim}
        if self.sizes is not None:
            options["sizes"] = sizes = arguments.lengths(self.sizes, size)
        return options, self.axes or arguments.scatter_axes(shapes, dim, sizes, size)

    def _start(self, call: Call, x: Any) -> Finish:
        value = Value(x)
        axes, op = self._plan_call(call, value), op_name(self.op)
        call.compared = {"op": op}  # the axes stand for the rest
        results = reduce_scatter_leaves(call, value, op, axes)
        return lambda: Outcome(value.rebuild(results), call.number, axes)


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

    def _plan(self, shapes: Shapes, rank: int, size: int) -> tuple[Options, Sequence[Axis]]:
        op = op_name(self.op)
        return {"op": op} if self.weight is None else {"op": op, "weight": ...}, ()

    def _start(self, call: Call, x: Any) -> Finish:
        if call.check and self.weight is None and not call.deferred:
            total = metrics.repeat(call, x, self.op)
            if total is not None:
                return lambda: Outcome(total, call.number)
        call.options = self._plan((), call.rank, call.size)[0]
        value = Value(x)
        results = reduce_leaves(call, value, str(call.options["op"]), self.weight)
        return lambda: Outcome(value.rebuild(results), call.number)


def linear_op(op: Op, weight: object = None) -> Op:
    name = op_name(op)
    if name not in ("sum", "mean") or weight is not None:
        raise ArgumentError(f'This {name} is not linear. Write it in terms of op="sum".')
    return "sum" if name == "sum" else "mean"
