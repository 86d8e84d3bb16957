"""Describing a rank's exception, and telling whether another rank's failure may have caused it."""

import signal
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import TracebackType

from dist_world import DistributedError

from .._errors import being_handled, is_failure, is_lost_peer, is_peer_timeout
from .._watch.position import LIBRARIES
from .messages import Failure, Secondary


class PickledError(BaseException):
    """Carries a task's exception, with pickles of it for the caller."""

    def __init__(self, error: BaseException, pickles: tuple[bytes, ...]) -> None:
        self.error = error
        self.pickles = pickles


class SecondaryError(BaseException):
    """Is reported only if no other rank has a real failure."""


def describe(error: BaseException, pickles: tuple[bytes, ...], rank: int) -> Failure:
    text, secondary = _format(error), _how_secondary(error, rank)
    if isinstance(error, SystemExit):
        code = error.code or 0
        message = f"Rank {rank} called sys.exit({code!r}) instead of returning.\n\n{text}"
        return Failure(
            "died", message.rstrip(), rank, code if isinstance(code, int) else 1, secondary
        )
    return Failure(
        "raised",
        f"Rank {rank} raised:\n\n{text}".rstrip(),
        rank,
        -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1,
        secondary=secondary,
        pickles=pickles,
    )


def own_error_being_handled(rank: int) -> str:
    """Its traceback, or nothing if there is none or it only follows from another rank's."""
    error = being_handled()
    if isinstance(error, PickledError):
        error = error.error
    if error is None or not is_failure(error):
        return ""
    return _format(error) if _how_secondary(error, rank) <= Secondary.AFTER_OWN_ERROR else ""


def _format(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, own_frames_dropped(error)))


def own_frames_dropped(error: BaseException) -> TracebackType | None:
    """The traceback from where the user's code begins."""
    frames = error.__traceback__
    while frames and is_own_module(frames.tb_frame.f_globals.get("__name__")):
        frames = frames.tb_next
    return frames


def is_own_module(name: object) -> bool:
    return str(name).startswith(__name__.partition(".")[0] + ".")


def _how_secondary(error: BaseException, rank: int) -> Secondary:
    """The chain's first secondary error decides, as a program may wrap it or fail to clean up."""
    if isinstance(error, SecondaryError):
        return Secondary.YES
    follows_own = False
    with suppress(Exception):  # its class may have any __str__
        for link in reversed(list(_chain(error))):
            if secondary := _how_secondary_alone(link, rank):
                return Secondary.AFTER_OWN_ERROR if follows_own else secondary
            follows_own |= _reached_the_program(link)
    return Secondary.NO


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__ if error.__cause__ is None else error.__cause__


def _reached_the_program(error: BaseException) -> bool:
    """False for what a library raised and caught inside itself."""
    frames = error.__traceback__
    if frames is None:
        return False
    return frames.tb_frame.f_globals["__name__"].partition(".")[0] not in LIBRARIES


def _how_secondary_alone(error: BaseException, rank: int) -> Secondary:
    if not isinstance(error, DistributedError):
        if is_lost_peer(error):
            return Secondary.YES
        return Secondary.TIMEOUT if is_peer_timeout(error) else Secondary.NO
    if (lost := getattr(error, "lost_rank", None)) is not None:
        return Secondary.AFTER_OWN_ERROR if lost == rank else Secondary.YES
    if calls := getattr(error, "calls", None):
        at_fault = [member for member, call in calls.items() if call.error]
        return (
            Secondary.NO if rank in at_fault else Secondary.YES if at_fault else Secondary.MISMATCH
        )
    # The other packages say in `_origin` what an error follows from: see docs/architecture.md.
    origin = getattr(error, "_origin", None)
    if rank in getattr(error, "absent", ()) or origin == "another rank":
        return Secondary.YES
    if isinstance(error, TimeoutError):
        return Secondary.TIMEOUT
    return Secondary.MISMATCH if origin == "disagreement" else Secondary.NO
