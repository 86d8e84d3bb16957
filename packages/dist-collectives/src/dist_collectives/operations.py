"""The collectives as objects, for libraries that add to them, as dist-autograd does.

An `Operation` holds a collective's arguments. `run` makes the call, and its `Outcome` has what a
derivative needs: `operation.linear(outcome.axes)` maps tangents, its `transpose()` maps gradients,
and `run_linear` runs either. Under torch.compile, `trace` takes the place of all three.
"""

from ._internals import eager
from ._ops.arithmetic import Op, op_name, weight_for
from ._ops.base import Axis, Operation, Outcome, Template
from ._ops.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Gather,
    Reduce,
    ReduceScatter,
    RingShift,
    Scatter,
)
from ._ops.compile import can_trace, trace
from ._ops.running import run, run_linear, together
from ._protocol.group import Group, Pinned, Scope, Timeout, pin
from ._protocol.request import Term
from ._values.nesting import flatten, leaf_paths, unflatten

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Axis",
    "Broadcast",
    "Gather",
    "Group",
    "Op",
    "Operation",
    "Outcome",
    "Pinned",
    "Reduce",
    "ReduceScatter",
    "RingShift",
    "Scatter",
    "Scope",
    "Template",
    "Term",
    "Timeout",
    "can_trace",
    "eager",
    "flatten",
    "leaf_paths",
    "op_name",
    "pin",
    "run",
    "run_linear",
    "together",
    "trace",
    "unflatten",
    "weight_for",
]
