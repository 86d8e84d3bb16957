"""Choose how a call without gradients runs."""

from typing import Any

from .._protocol.group import Scope
from .._values.tree import flatten, unflatten
from .._values.value import recording
from . import eager
from .base import Operation, Outcome
from .bulk import AllGather
from .compile import can_trace, trace


def dispatch(operation: Operation, x: Any, scope: Scope) -> Outcome:
    """In the compiled graph if it can be, and otherwise eagerly."""
    if not scope.check and can_trace(operation, x, scope):
        leaves = flatten(x)
        if not (isinstance(operation, AllGather) and recording(leaves)):  # which is refused
            return trace(operation, unflatten(x, [leaf.detach() for leaf in leaves]), scope)
    return eager.run(operation, x, scope)


def result(operation: Operation, x: Any, scope: Scope, async_op: bool = False) -> Any:
    """What a public function returns."""
    if async_op:
        return eager.start(operation, x, scope, async_op)
    return (eager.run if scope.check else dispatch)(operation, x, scope).result
