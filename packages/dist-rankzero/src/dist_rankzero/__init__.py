"""Run, log and go first on chosen ranks, without importing torch."""

import typing as _typing

from ._decorators import (
    local_rank_zero_only,
    not_on_rank,
    on_rank,
    rank_non_zero_only,
    rank_zero_only,
)
from ._muting import mute_other_ranks

if _typing.TYPE_CHECKING:
    from ._first import rank_zero_broadcast, rank_zero_first
    from ._messages import (
        RankFilter,
        get_logger,
        rank_zero_debug,
        rank_zero_deprecation,
        rank_zero_info,
        rank_zero_print,
        rank_zero_warn,
    )
else:

    def __getattr__(name):
        # logging, pickle and socket take longer to import than the rest of the package.
        if name in ("rank_zero_broadcast", "rank_zero_first"):
            from . import _first as module
        elif name in __all__:
            from . import _messages as module
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "RankFilter",
    "get_logger",
    "local_rank_zero_only",
    "mute_other_ranks",
    "not_on_rank",
    "on_rank",
    "rank_non_zero_only",
    "rank_zero_broadcast",
    "rank_zero_debug",
    "rank_zero_deprecation",
    "rank_zero_first",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_print",
    "rank_zero_warn",
]
