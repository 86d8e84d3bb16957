"""Notice reductions and gathers that pair up from different lines of the program.

Such calls may agree in all else, and then combine values that have nothing to do with each other.
"""

import functools
import itertools
import json
import logging
import os
import sys
from collections.abc import Sequence
from types import FrameType

from .._errors import name_ranks
from .._values.spelling import digest

NO_SITE = bytes(3)
FIX = (
    "Make every rank reach the same line. If these calls belong together, give them an equal "
    "tag=, or set DIST_COLLECTIVES_SITES=off."
)

_LIBRARIES = ("dist_collectives", "dist_autograd", "dist_rankzero", "torch", "contextlib")
# _caller, site_digest, Turn._open, Turn.run, the function that made the call, and its wrapper
_FEWEST_FRAMES = 6
_reported: set[tuple[str, str]] = set()


@functools.lru_cache(maxsize=1024)
def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def is_library(frame: FrameType) -> bool:
    return _is_library(frame.f_globals.get("__name__"))


def _caller(depth: int = 2) -> tuple[str, int] | None:
    """The first `depth` frames must be ours. Skipping them saves making their objects."""
    try:
        frame: FrameType | None = sys._getframe(depth)
    except ValueError:
        return None
    while frame and _is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


def _text(caller: tuple[str, int] | None) -> str:
    """Without the folder, which may differ between hosts."""
    return f"{os.path.basename(caller[0])}:{caller[1]}" if caller else "(autograd thread)"


@functools.lru_cache(maxsize=1024)
def _digest(caller: tuple[str, int] | None) -> bytes:
    return digest(_text(caller))[: len(NO_SITE)]


def call_site() -> str:
    """The user's line that led here."""
    return _text(_caller())


def site_digest(function: str) -> bytes:
    """Of the user's line, if the function combines values. Others often differ on the source."""
    if "reduce" in function or "gather" in function:
        return _digest(_caller(_FEWEST_FRAMES))
    return NO_SITE


def own_note() -> bytes:
    """What a rank tells the others once the digests have differed."""
    mode = os.environ.get("DIST_COLLECTIVES_SITES", "").strip().lower()
    return json.dumps([call_site(), mode]).encode()


def judge(notes: Sequence[bytes], ranks: Sequence[int], title: str, logs: bool) -> bool:
    """Whether the call may go on. The strictest rank's setting holds for all."""
    parsed = {note: json.loads(note) for note in set(notes)}
    modes = {mode for _, mode in parsed.values()}
    if "error" in modes:
        return False
    if logs and not modes <= {"off", "0"}:
        callers: dict[str, list[int]] = {}
        for rank, note in zip(ranks, notes, strict=True):
            callers.setdefault(parsed[note][0], []).append(rank)
        if pairs := set(itertools.combinations(sorted(callers), 2)) - _reported:
            _reported.update(pairs)
            lines = "; ".join(f"{name_ranks(who)} at {site}" for site, who in callers.items())
            logging.getLogger("dist_collectives").warning(
                "The ranks came from different lines to %s: %s. %s", title, lines, FIX
            )
    return True
