"""Run, log and go first on chosen ranks, without importing torch."""

from ._decorators import (
    local_rank_zero_only,
    not_on_rank,
    on_rank,
    rank_non_zero_only,
    rank_zero_only,
)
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

__all__ = [
    "RankFilter",
    "get_logger",
    "local_rank_zero_only",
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
