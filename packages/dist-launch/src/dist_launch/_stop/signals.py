"""The signal handlers of `stop_on_signal`, in a rank and in the processes that it forks."""

import functools
import os
import signal
import sys
import threading
from collections.abc import Collection
from types import FrameType

# The signals that no block has stopped for yet. A handler may take no lock, so it only adds here.
received: set[int] = set()
_installed: list["Handlers"] = []


def _note(number: int, frame: FrameType | None) -> None:
    received.add(number)


class Handlers:
    """Notes these signals in `received`, until `restore`."""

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
            received.difference_update(self.previous.keys() - _handled())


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
    received.clear()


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
