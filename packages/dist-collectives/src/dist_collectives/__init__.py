"""Checked collectives for any value and shape, over NCCL, Gloo and shared memory.

`x` is a tensor, a Python or NumPy number, a NumPy array, None, or any nesting of dict, list, tuple,
namedtuple and dataclass. Results keep the nesting, the kind of leaf and the device, and carry no
gradient. In the examples, `rank` is this process's rank.

Every function takes `group` (a ProcessGroup or a one-dimensional DeviceMesh), `timeout` (seconds
or a timedelta; by default the group's own) and `tag`, a label that must agree between ranks. Those
that take `x` or `chunks` also take `check`: False promises that all ranks pass the same shapes, and
skips the handshake. With `async_op=True`, a call returns a `Pending` once its transfers are issued.
"""

from . import lowlevel as lowlevel
from ._api.gather import all_gather, all_gather_list, all_gather_samples, gather
from ._api.groups import node_group, split_group
from ._api.meter import Meter
from ._api.move import all_to_all, broadcast, ring_shift, scatter
from ._api.objects import (
    all_gather_object,
    all_gather_samples_object,
    broadcast_object,
    gather_object,
)
from ._api.reduce import all_reduce, all_reduce_, reduce, reduce_scatter
from ._api.replicas import assert_in_sync, broadcast_
from ._api.sync import Span, barrier, batch_span, lockstep
from ._errors import ArgumentError, CallInfo, CollectiveTimeout, GroupError, MismatchError
from ._ops.eager import Pending

__all__ = [
    "ArgumentError",
    "CallInfo",
    "CollectiveTimeout",
    "GroupError",
    "Meter",
    "MismatchError",
    "Pending",
    "Span",
    "all_gather",
    "all_gather_list",
    "all_gather_object",
    "all_gather_samples",
    "all_gather_samples_object",
    "all_reduce",
    "all_reduce_",
    "all_to_all",
    "assert_in_sync",
    "barrier",
    "batch_span",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "gather",
    "gather_object",
    "lockstep",
    "node_group",
    "reduce",
    "reduce_scatter",
    "ring_shift",
    "scatter",
    "split_group",
]
