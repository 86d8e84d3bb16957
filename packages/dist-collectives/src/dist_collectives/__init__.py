"""Checked collectives for any value and shape, over NCCL, Gloo and shared memory.

`x` is a tensor, a number, a NumPy array, text, None, or a nesting of those in dicts, lists, tuples
or dataclasses. Results keep the nesting, the kind of leaf and the device, and carry no gradient.
`group` is a ProcessGroup or a DeviceMesh, and `timeout` is seconds or a timedelta.

The examples run on two ranks, and `rank` is 0 or 1.
"""

from . import _moved as _moved
from . import lowlevel as lowlevel
from ._api.gather import all_gather, all_gather_list, gather
from ._api.groups import node_group, split_group
from ._api.meter import Meter
from ._api.move import all_to_all, broadcast, ring_shift, scatter
from ._api.objects import all_gather_object, broadcast_object, gather_object
from ._api.reduce import all_reduce, all_reduce_, reduce, reduce_scatter
from ._api.replicas import assert_in_sync, broadcast_
from ._api.samples import all_gather_samples, all_gather_samples_object
from ._api.sync import Span, barrier, batch_span, in_turns, lockstep
from ._errors import ArgumentError, CallInfo, CollectiveTimeout, GroupError, MismatchError
from ._ops.running import Pending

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
    "in_turns",
    "lockstep",
    "node_group",
    "reduce",
    "reduce_scatter",
    "ring_shift",
    "scatter",
    "split_group",
]
