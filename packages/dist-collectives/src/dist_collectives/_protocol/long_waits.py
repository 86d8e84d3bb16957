"""Say whom a call has long been waiting for, unless dist-launch's hang report will."""

import contextlib
import logging
import math
import os
import threading
from collections.abc import Sequence

from .group import name_ranks
from .sites import call_site

_DEFAULT_SECONDS = 60.0
_LONGEST_GAP_SECONDS = 10.0  # between two slices of one wait


def _limit() -> float:
    with contextlib.suppress(ValueError):
        return float(os.environ.get("DIST_LAUNCH_WATCH", "")) or math.inf
    return _DEFAULT_SECONDS


class LongWaits:
    """The waits of one rank on one group. Each calling line is due once."""

    def __init__(self) -> None:
        self._call, self._since, self._last = 0, 0.0, 0.0
        self._sites: set[str] = set()

    def is_due(self, call: int, now: float) -> bool:
        """Call it after each slice of a wait."""
        if call != self._call or now - self._last > _LONGEST_GAP_SECONDS:
            self._call, self._since = call, now
        self._last = now
        if now - self._since < _limit() or (site := call_site()) in self._sites:
            return False
        self._sites.add(site)
        return not any(hasattr(thread, "reports_long_waits") for thread in threading.enumerate())

    def log(self, rank: int, absent: Sequence[int], now: float) -> None:
        logging.getLogger("dist_collectives").warning(
            "Rank %d has waited %.0f s for %s at %s, and goes on waiting. "
            "Call dist_launch.watch() on every rank to see where they are.",
            rank,
            now - self._since,
            name_ranks(absent) if absent else "the other ranks",
            call_site(),
        )
