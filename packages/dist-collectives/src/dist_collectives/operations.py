"""The collectives as objects, for libraries that add to them, as dist-autograd does.

An `Operation` holds a collective's arguments. `run` makes the call, and its `Outcome` has what a
derivative needs: `operation.linear(outcome.axes)` maps tangents, its `transpose()` maps gradients,
and `run_linear` runs either. Under torch.compile, `trace` takes the place of all three.
"""

from ._ops.base import Axis, Operation, Outcome, Template
from ._ops.bulk import AllGather, AllReduce, ReduceScatter
from ._ops.compile import can_trace, trace
from ._ops.eager import run, run_linear
from ._ops.move import AllToAll, RingShift
from ._ops.rooted import Broadcast, Gather, Reduce, Scatter
from ._protocol.signature import Term
from ._protocol.together import together

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Axis",
    "Broadcast",
    "Gather",
    "Operation",
    "Outcome",
    "Reduce",
    "ReduceScatter",
    "RingShift",
    "Scatter",
    "Template",
    "Term",
    "can_trace",
    "run",
    "run_linear",
    "together",
    "trace",
]
