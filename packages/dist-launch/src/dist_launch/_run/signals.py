"""The signals of a launch, and how its caller passes them on."""

import os
import re
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .messages import Channel, Signal


def _existing(*names: str) -> tuple[int, ...]:
    """Windows lacks most, and must get as far as being told that it is not supported."""
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


STOP_SIGNALS = _existing("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
USER_SIGNALS = _existing("SIGUSR1", "SIGUSR2")
# Signals that programs have no use for, where there are any.
DUMP_STACK = (*_existing("SIGRTMAX", "SIGUSR2"), 0)[0]
ASK_HANDLING = (*_existing("SIGURG"), 0)[0]


def unclaimed() -> set[int]:
    """The signals to pass on that would kill this process, if this thread can catch them."""
    if threading.current_thread() is not threading.main_thread():
        return set()
    caught = 0
    with suppress(OSError):  # Python knows nothing of the handlers of faulthandler or of C code
        for mask in re.findall(rb"\nSigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes()):
            caught = int(mask, 16)
    return {
        number
        for number in (*STOP_SIGNALS, *USER_SIGNALS)
        if signal.getsignal(number) == signal.SIG_DFL and not caught >> (number - 1) & 1
    }


class Forwarder:
    """Sends these signals to the ranks. ``stopped_by`` is the first that told them to stop."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.numbers = set(numbers)
        self.stopped_by: int | None = None

    @contextmanager
    def to(self, supervisor: Channel) -> Iterator[None]:
        pid = os.getpid()

        def forward(number: int, _: object) -> None:
            if os.getpid() != pid:  # a fork that another thread has made
                signal.signal(number, previous[number])
                signal.raise_signal(number)
                return
            if number in STOP_SIGNALS:
                self.stopped_by = self.stopped_by or number
            supervisor.send(Signal(number))

        previous = {number: signal.signal(number, forward) for number in self.numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
