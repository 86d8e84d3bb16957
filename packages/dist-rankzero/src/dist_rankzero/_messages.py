"""Printing, logging and warning once per job instead of once per rank."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable
from typing import Any

import dist_world

from ._decorators import checked, is_among


class RankFilter(logging.Filter):
    """Passes every record of ``ranks``, and the other ranks' from ``all_ranks_level`` up.

    It adds ``%(rank)s`` to each record, which is ``"?"`` where the launcher gives no rank. On a
    handler it covers every logger that the handler serves.
    """

    def __init__(
        self, ranks: Iterable[int] = (0,), all_ranks_level: int | str = logging.WARNING
    ) -> None:
        super().__init__()
        self._ranks = checked(ranks, "RankFilter(ranks=(0, 2))")
        level = all_ranks_level
        if isinstance(level, str):  # dictConfig passes a filter's arguments on as they are
            level = logging.getLevelName(level.upper())
        if not isinstance(level, int):
            raise ValueError(
                f"all_ranks_level={all_ranks_level!r} is not a logging level. "
                "Pass one such as logging.WARNING or 'WARNING'."
            )
        self._all_ranks_level = level

    def filter(self, record: logging.LogRecord) -> bool:
        """Add the rank to the record, and say whether to show it."""
        # A broken environment must not hide messages, least of all the one that reports it.
        try:
            rank: int | str = dist_world.get_rank()
        except dist_world.WorldError:
            rank = "?"
        vars(record).setdefault("rank", rank)  # a record from a queue keeps its sender's
        try:
            return record.levelno >= self._all_ranks_level or is_among(self._ranks)
        except dist_world.WorldError:
            return True


class _LoggerFilter(RankFilter):
    """Also puts the rank into the message while logging is unconfigured, and so has no format."""

    def filter(self, record: logging.LogRecord) -> bool:
        if not super().filter(record):
            return False
        rank = vars(record)["rank"]
        if rank != 0 and not logging.getLogger(record.name).hasHandlers():
            record.msg = f"[rank {rank}] {record.msg}"
        return True


def get_logger(name: str | None = None) -> logging.Logger:
    """``logging.getLogger(name)`` with a `RankFilter`, unless it has one already."""
    logger = logging.getLogger(name)
    if not any(isinstance(existing, RankFilter) for existing in logger.filters):
        logger.addFilter(_LoggerFilter())
    return logger


def rank_zero_logger() -> logging.Logger:
    """The logger for messages that are already known to come from rank 0."""
    logger = logging.getLogger("dist_rankzero")
    logger.addFilter(_from_rank_zero)
    return logger


def _from_rank_zero(record: logging.LogRecord) -> bool:
    vars(record).setdefault("rank", 0)
    return True


def rank_zero_print(*values: object, **kwargs: Any) -> None:
    """``print``, on rank 0 only."""
    if dist_world.is_rank_zero():
        print(*values, **kwargs)


def rank_zero_debug(msg: object, *args: object, stacklevel: int = 1, **kwargs: Any) -> None:
    """``Logger.debug`` of the logger ``dist_rankzero``, on rank 0 only."""
    if dist_world.is_rank_zero():
        rank_zero_logger().debug(msg, *args, stacklevel=stacklevel + 1, **kwargs)


def rank_zero_info(msg: object, *args: object, stacklevel: int = 1, **kwargs: Any) -> None:
    """``Logger.info`` of the logger ``dist_rankzero``, on rank 0 only."""
    if dist_world.is_rank_zero():
        rank_zero_logger().info(msg, *args, stacklevel=stacklevel + 1, **kwargs)


def rank_zero_warn(
    message: str | Warning, category: type[Warning] = UserWarning, stacklevel: int = 1
) -> None:
    """``warnings.warn``, on rank 0 only. As there, ``stacklevel=1`` is the line of this call."""
    if dist_world.is_rank_zero():
        warnings.warn(message, category, stacklevel=stacklevel + 1)


def rank_zero_deprecation(
    message: str | Warning, category: type[Warning] = DeprecationWarning, stacklevel: int = 1
) -> None:
    """`rank_zero_warn` with ``DeprecationWarning`` as the category."""
    rank_zero_warn(message, category, stacklevel + 1)
