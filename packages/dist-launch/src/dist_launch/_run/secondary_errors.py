"""Telling an error that another rank's failure may have caused from a rank's own."""

from collections.abc import Iterator
from contextlib import suppress

from dist_world import DistributedError

from .._torch_errors import is_lost_peer, is_peer_timeout
from .messages import Secondary

_LIBRARIES = (
    "torch",
    "dist_world",
    "dist_rankzero",
    "dist_collectives",
    "dist_autograd",
    "dist_launch",
)


def judge(error: BaseException, rank: int) -> Secondary:
    """The chain's first secondary error decides, as a program may wrap it or fail to clean up."""
    follows_own = False
    with suppress(Exception):  # its class may have any __str__
        for link in reversed(list(_chain(error))):
            if secondary := _judge_one(link, rank):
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
    return frames.tb_frame.f_globals["__name__"].partition(".")[0] not in _LIBRARIES


def _judge_one(error: BaseException, rank: int) -> Secondary:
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
