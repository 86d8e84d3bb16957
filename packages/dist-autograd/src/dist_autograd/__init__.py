"""Collectives with exact gradients, and contrastive losses in linear memory.

Backward is the exact adjoint of the sum of all ranks' losses, to any order. DDP divides by the
world size, so a loss of the global batch gets the parameter gradients that one process would.
Every rank must run the same collectives in backward; see `attach`. The collectives also work in
forward mode and under torch.func's transforms.

`x` is a tensor or a nesting of tensors. The examples run on two ranks, and `rank` is 0 or 1.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from dist_collectives import (
    ArgumentError,
    CollectiveTimeout,
    GroupError,
    MismatchError,
    Span,
    batch_span,
)

from ._collectives.composites import global_mean
from ._collectives.functions import (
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
from ._graph.backward import attach

# Pickles of 0.2 look for public functions in these modules.
for _old in ("_attach", "_cached.api", "_global_mean", "_moves"):
    _sys.modules[f"{__name__}.{_old}"] = _sys.modules[__name__]

if _typing.TYPE_CHECKING:
    from . import losses, model_parallel, nn, testing
    from ._cached.passes import cached_backward
    from ._clipping import clip_grad_norm_
else:

    def __getattr__(name):
        # These load on first use, so a program that needs only the collectives reads no more.
        homes = {"cached_backward": "._cached.passes", "clip_grad_norm_": "._clipping"}
        if name in homes:
            home = _importlib.import_module(homes[name], __name__)
            return globals().setdefault(name, getattr(home, name))
        if name in __all__:
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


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
    "clip_grad_norm_",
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
