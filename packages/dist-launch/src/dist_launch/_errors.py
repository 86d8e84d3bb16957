"""The errors of a launch."""

from __future__ import annotations

from dist_world import DistributedError


class LaunchError(DistributedError):
    """A job could not be started or joined, or did not finish."""


class RankFailed(LaunchError):
    """Names the rank that raised an exception, and holds its traceback as text.

    It is the ``__cause__`` of the exception that `spawn` re-raises. It is raised itself when the
    exception cannot be rebuilt in the caller, or was raised on another node.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class RankDied(LaunchError):
    """A rank exited or was killed. A negative ``exitcode`` is the number of the signal."""

    def __init__(self, message: str, rank: int | None = None, exitcode: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.exitcode = exitcode


class LaunchTimeout(LaunchError, TimeoutError):
    """Time ran out. ``stacks`` maps each rank of this node that was still running to its stack."""

    def __init__(self, message: str, stacks: dict[int, str] | None = None) -> None:
        super().__init__(message)
        self.stacks = stacks or {}
