"""Telling an error that another rank's failure may have caused from a rank's own."""

import re
from collections.abc import Iterator
from contextlib import suppress

from dist_world import DistributedError

from .._errors import is_torch_timeout
from .messages import Echo

# Torch's errors have only their text to go by, and so have some of the other dist-* packages'.
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket closed|Failed to recv|remote process exited"
    r"|ncclRemoteError|eof \(this error originated|pipe closed",
    re.IGNORECASE,
)
_BETWEEN_RANKS = re.compile(r"gloo|[nxh]ccl|store|socket|rank|rpc|Operation timed", re.IGNORECASE)
_PASSED_ON = re.compile(r"Lost the connection|Rank \d+ raised this in|The process group's store")
_OUT_OF_STEP = re.compile(r"An earlier call failed|Rank \d+ (reached|left the enclosing) ")
_LIBRARIES = re.compile(r"(torch|dist_(world|rankzero|collectives|autograd|launch))(\.|$)")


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
        error = error.__cause__ or error.__context__


def _reached_the_program(error: BaseException) -> bool:
    """False for what a library raised and caught inside itself."""
    frames = error.__traceback__
    return frames is not None and not _LIBRARIES.match(frames.tb_frame.f_globals["__name__"])


def _judge_one(error: BaseException, rank: int) -> Echo:
    if not isinstance(error, RuntimeError):
        return Echo.NO
    if not isinstance(error, DistributedError):
        if _LOST_PEER.search(str(error)):
            return Echo.YES
        # Not a DataLoader's timeout, say, which has no other rank to blame.
        is_peers = _BETWEEN_RANKS.search(repr(error))
        return Echo.TIMEOUT if is_peers and is_torch_timeout(error) else Echo.NO
    if (lost := getattr(error, "lost_rank", None)) is not None:
        return Echo.AFTER_OWN_ERROR if lost == rank else Echo.YES
    if calls := getattr(error, "calls", None):
        at_fault = [member for member, call in calls.items() if call.error]
        return Echo.NO if rank in at_fault else Echo.YES if at_fault else Echo.MISMATCH
    if rank in getattr(error, "absent", ()) or _PASSED_ON.match(str(error)):
        return Echo.YES
    if isinstance(error, TimeoutError):
        return Echo.TIMEOUT
    return Echo.MISMATCH if _OUT_OF_STEP.match(str(error)) else Echo.NO
