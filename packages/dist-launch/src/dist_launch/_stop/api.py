"""Stopping every rank at the same step when one of them gets a signal."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import threading
from collections.abc import Collection
from contextlib import AbstractContextManager
from datetime import timedelta
from types import FrameType
from typing import TYPE_CHECKING, Protocol

import dist_world

from .._errors import LaunchError, is_failure
from .._join.rendezvous import JOIN_TIMEOUT

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from .agreement import Agreement

_LONGEST = 365 * 86400.0  # more overflows the clocks of locks and sockets


class Stop(Protocol):
    """What the block of `stop_on_signal` gets."""

    def requested(self) -> bool:
        """Whether to stop now. Call it once a step on every rank.

        It turns true at the same call on every rank, and stays so. Until a rank is asked to stop,
        it only counts. After the block it says whether it had turned true.

        Examples:
            >>> with stop_on_signal() as stop:
            ...     before = stop.requested()
            ...     torch.distributed.barrier()
            ...     stop.request()
            ...     print(before, stop.requested())
            False True
        """

    def request(self) -> None:
        """Ask all ranks to stop, as a signal to this one would. Any thread may call it.

        Examples:
            >>> with stop_on_signal() as stop:
            ...     steps = 0
            ...     while not stop.requested():
            ...         steps += 1
            ...         if steps == 3:  # the budget is used up
            ...             stop.request()
            >>> steps
            3
        """


def stop_on_signal(
    *signals: int,
    group: ProcessGroup | DeviceMesh | None = None,
    timeout: float | timedelta | None = None,
) -> AbstractContextManager[Stop, None]:
    """A ``with`` block in which a signal to any rank asks all ranks to stop at the same step.

    Every rank of the group enters the block, in its main thread, and waits there for the others.
    Leaving it restores the previous handlers.

    Args:
        *signals: The signals to handle. The default is SIGTERM and SIGUSR1.
        group: The ranks that stop together. The default is all.
        timeout: How long to wait for the other ranks, on entering and when agreeing on the step.
            The default is 30 minutes.

    Examples:
        >>> import signal
        >>> with stop_on_signal() as stop:
        ...     if rank == 1:
        ...         signal.raise_signal(signal.SIGTERM)  # only this rank gets the signal
        ...     while not stop.requested():
        ...         torch.distributed.all_reduce(torch.ones(1))
        ...     print("saving")
        rank 0: saving
        rank 1: saving
    """
    for number in signals:
        if not isinstance(number, int) or isinstance(number, bool):
            raise TypeError(f"{number!r} is not a signal. Pass each as in signal.SIGTERM.")
        if number not in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            raise ValueError(f"{number!r} cannot be handled. Pass a signal such as signal.SIGTERM.")
    seconds = dist_world.timeout_seconds(timeout)
    if seconds == 0:
        raise ValueError("timeout=0 leaves no time to agree. Pass a longer one, or None.")
    numbers = frozenset(signals or (signal.SIGTERM, signal.SIGUSR1))
    return _Block(numbers, group, min(seconds or JOIN_TIMEOUT, _LONGEST))


class _Block:
    def __init__(
        self, signals: frozenset[int], group: ProcessGroup | DeviceMesh | None, seconds: float
    ) -> None:
        self._signals, self._group, self._seconds = signals, group, seconds
        self._pid: int | None = None  # of the process that entered the block
        self._handlers: _Handlers | None = None
        self._agreement: Agreement | None = None
        self._asked = self._stopped = False

    def requested(self) -> bool:
        self._check_entered()
        if self._handlers and not self._stopped:
            self._stopped = self._agreement.step() if self._agreement else self._is_wanted()
        return self._stopped

    def request(self) -> None:
        self._check_entered()
        if not self._handlers:
            raise LaunchError("The stop_on_signal block has ended. Call request() inside it.")
        self._asked = True

    def __enter__(self) -> Stop:
        if self._pid is not None:
            raise LaunchError("This block has been entered before. Call stop_on_signal() again.")
        if threading.current_thread() is not threading.main_thread():
            raise LaunchError("Only the main thread can handle signals. Enter the block there.")
        members = _members(self._group)
        self._pid = os.getpid()
        # First, so that every rank handles the signals once any rank is inside the block.
        self._handlers = _Handlers(self._signals)
        atexit.register(self._leave, failed=True)  # a thread inside torch can abort the exit
        try:
            if members:
                from .agreement import Agreement  # which imports torch

                index = dist_world.get_rank(self._group)
                self._agreement = Agreement(members, index, self._is_wanted, self._seconds)
        except BaseException:
            self._leave(failed=True)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(failed=is_failure(error))

    def _leave(self, *, failed: bool) -> None:
        if not self._handlers or self._pid != os.getpid():
            return  # left already, or this is a forked child
        atexit.unregister(self._leave)
        try:
            if self._agreement:
                self._agreement.leave(failed=failed)
        finally:
            self._handlers.restore(stopped=self._stopped)
            self._handlers = self._agreement = self._group = None

    def _is_wanted(self) -> bool:
        return self._asked or not self._signals.isdisjoint(_received)

    def _check_entered(self) -> None:
        if self._pid != os.getpid():
            raise LaunchError(
                "This process has not entered the block. Use `with stop_on_signal() as stop:`, "
                "and call stop's methods in the rank itself, not in a worker."
            )


def _members(group: ProcessGroup | DeviceMesh | None) -> list[int]:
    """The group's global ranks, or none if this rank has nobody to agree with."""
    size = dist_world.get_world_size(group)
    if size == 1:
        return []
    if not dist_world.is_initialized():
        raise LaunchError(
            f"The job has {size} ranks, but no process group through which they could agree on a "
            "step. Call dist_launch.init() before stop_on_signal()."
        )
    import torch.distributed as dist

    if isinstance(group, dist.device_mesh.DeviceMesh):
        members: list[int] = group.mesh.flatten().tolist()
    else:
        try:
            members = dist.get_process_group_ranks(group) if group else list(range(size))
        except KeyError:
            raise ValueError(
                "torch does not know the ranks of a group that was built by hand. Pass one from "
                "new_group(), or None."
            ) from None
    active = dist_world.active_ranks()
    if active is not None and not active.issuperset(members):
        raise LaunchError(
            f"Only ranks {sorted(active)} run this code, so the others would never enter "
            "stop_on_signal. Enter it on every rank, or inside dist_world.standalone()."
        )
    return members


# The signals that no block has stopped for yet. A handler may take no lock, so it only adds here.
_received: set[int] = set()
_installed: list[_Handlers] = []


def _note(number: int, frame: FrameType | None) -> None:
    _received.add(number)


class _Handlers:
    """Notes these signals in `_received`, until `restore`."""

    def __init__(self, numbers: Collection[int]) -> None:
        _watch_forks()
        self.previous = {number: signal.signal(number, _note) for number in numbers}
        _installed.append(self)

    def restore(self, *, stopped: bool) -> None:
        """A signal that led to no stop, or that an outer block has yet to see, stays noted."""
        _installed.remove(self)
        for number, handler in self.previous.items():
            # None is a handler that was not set from Python, and cannot be set again.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if stopped:
            _received.difference_update(self.previous.keys() - _handled())


def _handled() -> set[int]:
    return {number for handlers in _installed for number in handlers.previous}


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    numbers = _handled()
    if numbers and hasattr(signal, "sigwaitinfo") and _is_loader_worker(sys._getframe().f_back):
        # A scheduler signals the workers too, and the loader fails if one dies. No handler can
        # save them, since torch replaces that of SIGTERM in each worker. A mask stays.
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=_obey_only_the_rank, args=(numbers,), daemon=True).start()
    while _installed:
        _installed[-1].restore(stopped=False)
    _received.clear()


def _is_loader_worker(frame: FrameType | None) -> bool:
    """Whether a DataLoader made this fork, through multiprocessing."""
    while frame and frame.f_globals.get("__name__", "").startswith("multiprocessing."):
        frame = frame.f_back
    if frame is None or "torch" not in sys.modules:
        return False
    from .._torch_private import is_loader_iterator

    return is_loader_iterator(frame.f_locals.get("self"))


def _obey_only_the_rank(numbers: set[int]) -> None:
    while True:
        info = signal.sigwaitinfo(numbers)
        if info.si_signo == signal.SIGTERM and info.si_pid == os.getppid():
            os._exit(0)  # as torch's handler does when the loader ends its worker
