"""Collectives with exact gradients, and contrastive losses in linear memory.

Backward is the exact adjoint of the sum of all ranks' losses, to any order. DDP divides by the
world size, so a loss of the global batch gets the parameter gradients that one process would.
Every rank must run the same collectives in backward; see `attach`. The collectives also work in
forward mode and under torch.func's transforms.

`x` is a tensor or a nesting of tensors. `group`, `timeout`, `check` and `tag` are as in
`dist_collectives`. In the examples, `rank` is this process's rank.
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
from ._collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    ring_shift,
    scatter,
)
from ._global_mean import global_mean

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
