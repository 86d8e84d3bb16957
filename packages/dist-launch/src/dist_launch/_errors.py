"""The errors of a launch, and what counts as a failure, a timeout or a lost peer."""

import dis
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dist_world import DistributedError


class LaunchError(DistributedError):
    """A job could not be started or joined, or did not finish."""


class RankFailed(LaunchError):
    """Names the rank that raised an exception, and holds its traceback as text.

    It is the ``__cause__`` of the exception that `spawn` re-raises. It is raised itself when the
    exception cannot be rebuilt in the caller, or was raised on another node.

    Attributes:
        rank: The global rank that raised.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class RankDied(LaunchError):
    """A rank exited or was killed.

    Attributes:
        rank: The global rank that died.
        exitcode: Its exit status, or minus the number of the signal that killed it.
    """

    def __init__(self, message: str, rank: int | None = None, exitcode: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.exitcode = exitcode


class LaunchTimeout(LaunchError, TimeoutError):
    """A launch, or a wait for other ranks, ran out of time.

    Attributes:
        stacks: The stack of each rank of this node that was still running, by rank. It is empty
            for a timeout that did not end a launch.
    """

    def __init__(self, message: str, stacks: dict[int, str] | None = None) -> None:
        super().__init__(message)
        self.stacks = stacks or {}


@contextmanager
def translate_timeouts() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_torch_timeout(error):
            raise _as_timeout(type(error), str(error)) from error
        raise


def _as_timeout(base: type[RuntimeError], message: str) -> LaunchTimeout:
    """A `LaunchTimeout` that is still a ``base``, such as torch's ``DistStoreError``."""
    members = {"__reduce__": lambda self: (_as_timeout, (base, message), vars(self))}
    error: LaunchTimeout = type(LaunchTimeout.__name__, (LaunchTimeout, base), members)(message)
    return error


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def uncaught() -> BaseException | None:
    """The exception that is ending this process, for exit handlers."""
    return getattr(sys, "last_value", None)


def being_handled() -> BaseException | None:
    error = sys.exc_info()[1]
    return uncaught() if error is None else error


# Most of torch's errors are plain RuntimeErrors, so the rest of this module reads their text. It
# counts only if the error came out of a backend or a store, since a download's may say the same.
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket closed|Failed to recv|remote process exited"
    r"|ncclRemoteError|(eof|Connection refused) \(this error originated|pipe closed",
    re.IGNORECASE,
)
_BACKEND = re.compile(r"gloo|[nxh]ccl|tensorpipe|^Operation timed out!", re.IGNORECASE)


def is_torch_timeout(error: BaseException) -> bool:
    """For an error that a call of torch.distributed has raised. Its C++ stack does not count."""
    found = re.search(r"\btimed? ?out\b", str(error).partition("\n")[0], re.IGNORECASE)
    return bool(found) and not isinstance(error, DistributedError)


def is_lost_peer(error: BaseException) -> bool:
    return _is_between_ranks(error) and bool(_LOST_PEER.search(str(error)))


def is_peer_timeout(error: BaseException) -> bool:
    return _is_between_ranks(error) and is_torch_timeout(error)


def _is_between_ranks(error: BaseException) -> bool:
    dist, last = sys.modules.get("torch.distributed"), error.__traceback__
    if dist is None or last is None or not isinstance(error, RuntimeError):
        return False
    if isinstance(error, getattr(dist, "DistError", ())):
        return True
    while last.tb_next:
        last = last.tb_next
    if str(last.tb_frame.f_globals.get("__name__")).startswith(f"{dist.__name__}."):
        return True
    # Else native code has raised it, as in `work.wait()` or in backward, or it is not torch's.
    is_raised_here = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return not is_raised_here and bool(_BACKEND.search(str(error)))
