"""The operations in which every rank hands values to others, unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from .._protocol.call import Call
from .._values.value import Value
from . import arguments
from .base import Axis, Finish, Operation, Outcome, Template, by_rank, placeholders
from .delivery import chunk_values, deliver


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

    def _start(self, call: Call, x: Any) -> Finish:
        values = chunk_values(call, x)
        given = [value for value in values if value.x is not None] or values
        own = values[call.rank]
        if len({(value.form, value.specs) for value in given}) == 1:
            call.expect(given[0], None, optional=True)
            own = given[0] if call.check else own
        else:
            call.expect(Value(list(x), "chunks"), None)
        due = [own] * call.size if self.like is None else [Value(chunk) for chunk in self.like]
        arrived = deliver(call, dict(enumerate(values)), dict(enumerate(due)), values, "all pairs")
        return lambda: Outcome(arrived()[0], call.number)

    def _start_linear(self, call: Call, tensors: list[Tensor], due: Sequence[Template]) -> Finish:
        like = None if call.check else by_rank(placeholders(due), call.size)
        return AllToAll(like)._start(call, by_rank(tensors, call.size))


@dataclass(frozen=True)
class RingShift(Operation):
    """`dist_collectives.ring_shift`."""

    name: ClassVar[str] = "ring_shift"

    shift: int = 1

    def transpose(self) -> Operation:
        return RingShift(-arguments.integer("shift", self.shift))

    def _start(self, call: Call, x: Any) -> Finish:
        shift = arguments.integer("shift", self.shift)
        call.options, call.compared = {"shift": shift}, {"shift": shift % call.size}
        value = Value(x)
        call.expect(value, None, optional=True)
        after, before = (call.rank + shift) % call.size, (call.rank - shift) % call.size
        arrived = deliver(call, {after: value}, {before: value}, [value])
        return lambda: Outcome(arrived()[0][0], call.number)
