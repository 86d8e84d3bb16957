"""Telling an error that another rank's failure may have caused from a rank's own."""

from collections.abc import Iterator
from contextlib import suppress

from dist_world import DistributedError

from .._torch_errors import is_lost_peer, is_peer_timeout
from .messages import Echo

_LIBRARIES = (
    "torch",
    "dist_world",
    "dist_rankzero",
    "dist_collectives",
    "dist_autograd",
    "dist_launch",
)


def judge(error: BaseException, rank: int) -> Echo:
    """The earliest echo in the chain decides, since a program may wrap it or fail to clean up."""
    follows_own = False
    with suppress(Exception):  # its class may have any __str__
        for link in reversed(list(_chain(error))):
            if echo := _judge_one(link, rank):
                return Echo.AFTER_OWN_ERROR if follows_own else echo
            follows_own |= _reached_the_program(link)
    return Echo.NO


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


def _judge_one(error: BaseException, rank: int) -> Echo:
    if not isinstance(error, DistributedError):
        if is_lost_peer(error):
            return Echo.YES
        return Echo.TIMEOUT if is_peer_timeout(error) else Echo.NO
    if (lost := getattr(error, "lost_rank", None)) is not None:
        return Echo.AFTER_OWN_ERROR if lost == rank else Echo.YES
    if calls := getattr(error, "calls", None):
        at_fault = [member for member, call in calls.items() if call.error]
        return Echo.NO if rank in at_fault else Echo.YES if at_fault else Echo.MISMATCH
    # The other packages say in `_origin` what an error follows from: see docs/architecture.md.
    origin = getattr(error, "_origin", None)
    if rank in getattr(error, "absent", ()) or origin == "another rank":
        return Echo.YES
    if isinstance(error, TimeoutError):
        return Echo.TIMEOUT
    return Echo.MISMATCH if origin == "disagreement" else Echo.NO
