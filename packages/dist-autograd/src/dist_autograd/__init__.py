"""Collectives with exact gradients, and contrastive losses in linear memory.

Backward is the exact adjoint of the sum of all ranks' losses, to any order. DDP divides by the
world size, so a loss of the global batch gets the parameter gradients that one process would.
Every rank must run the same collectives in backward; see `attach`. The collectives also work in
forward mode and under torch.func's transforms.

`x` is a tensor or a nesting of tensors. The examples run on two ranks, and `rank` is 0 or 1.
"""

from dist_collectives import (
    ArgumentError,
    CollectiveTimeout,
    GroupError,
    MismatchError,
    Span,
    batch_span,
)

from . import losses, model_parallel, nn, testing
from ._attach import attach
from ._cached.api import cached_backward
from ._collectives import all_gather, all_reduce, gather, reduce, reduce_scatter
from ._global_mean import global_mean
from ._moves import all_to_all, broadcast, ring_shift, scatter

__all__ = [
    "ArgumentError",
    "CollectiveTimeout",
    "GroupError",
    "MismatchError",
    "Span",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "attach",
    "batch_span",
    "broadcast",
    "cached_backward",
    "gather",
    "global_mean",
    "losses",
    "model_parallel",
    "nn",
    "reduce",
    "reduce_scatter",
    "ring_shift",
    "scatter",
    "testing",
]
