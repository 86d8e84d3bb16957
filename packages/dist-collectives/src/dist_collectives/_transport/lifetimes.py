"""A buffer lives until the device is done with it.

A backend's call only queues work, and the backend may hold none of its tensors. The allocator gives
a freed block at once to the next tensor of the stream that made it. So a buffer may be freed only
when that stream has waited for all work on it, or when that work is over. A blocking call waits on
that stream. A deferred one may be dropped or awaited on another, and this module covers those.
"""

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import Work

from .._values.memory import current_stream, is_capturing
from .._values.nesting import flatten
from .base import SLICE, Completion

# Beyond so many unfinished transfers, the stream waits for a dropped one, which frees its buffers.
_MOST_DROPPED = 32


class _Transfer(NamedTuple):
    buffers: object
    stream: Any  # None on the CPU
    completion: "weakref.ref[Completion]"
    pid: int


# By transport, oldest first. The CPU's are here too: if Gloo's thread held the last reference to
# one, it would need the GIL to free it, which aborts a process that is exiting.
_transfers: dict[int, OrderedDict[Work, _Transfer]] = {}
# A type of device, an event there, and what to keep until then.
_until_events: deque[tuple[str, Any, object]] = deque()
_lock = threading.Lock()


def hold(
    transport: object, work: Work, buffers: object, device: torch.device, done: Completion
) -> None:
    """Keep a deferred transfer's buffers until `release`, or until it is over."""
    if not is_capturing(device.type):  # a capture fails unless its work has been awaited
        transfer = _Transfer(buffers, current_stream(device), weakref.ref(done), os.getpid())
        with _lock:
            _transfers.setdefault(id(transport), OrderedDict())[work] = transfer


def release(transport: object, work: Work) -> None:
    with _lock:
        _transfers.get(id(transport), OrderedDict()).pop(work, None)


def release_finished() -> None:
    """It never blocks. During a capture, a device may not be asked about earlier work."""
    if not (_transfers or _until_events):
        return
    with _lock:
        for key, transfers in list(_transfers.items()):
            while transfers and _may_release_oldest(transfers):
                transfers.popitem(last=False)
            if not transfers:
                del _transfers[key]
        while _until_events:
            device_type, event, _ = _until_events[0]
            if is_capturing(device_type) or not event.query():
                break
            _until_events.popleft()


def _may_release_oldest(transfers: OrderedDict[Work, _Transfer]) -> bool:
    work, (_, stream, completion, _) = next(iter(transfers.items()))
    if stream is None:
        return work.is_completed()
    if is_capturing(stream.device.type):
        return False
    is_surplus = len(transfers) > _MOST_DROPPED and completion() is None
    if is_surplus and current_stream(stream.device) == stream:
        with contextlib.suppress(RuntimeError):  # nobody wants its outcome
            work.wait()
        return True
    return work.is_completed()


@atexit.register
def _finish_on_the_cpu() -> None:
    """The other ranks need this one's part of a transfer, even if it does not want the result."""
    for transfers in list(_transfers.values()):
        for work, (_, stream, _, pid) in list(transfers.items()):
            while stream is None and pid == os.getpid() and not work.is_completed():
                time.sleep(SLICE)


class Streams:
    """The streams on which a deferred call has last queued work, one for each of its devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = [device for device in devices if current_stream(device) is not None]
        self._has_moved = False
        self._mark()

    def _mark(self) -> None:
        streams = map(current_stream, self._devices)
        self._ends = [(stream, stream.record_event()) for stream in streams]
        self._was_capturing = self._is_capturing()

    def _is_capturing(self) -> bool:
        return any(is_capturing(device.type) for device in self._devices)

    def _join(self) -> list[tuple[Any, Any]]:
        """Make the current streams wait for ours. Gives each pair of ours and another."""
        pairs = []
        # No event leads into a capture or out of it.
        for own, event in self._ends if self._was_capturing == self._is_capturing() else ():
            if (current := current_stream(own.device)) != own:
                current.wait_event(event)
                pairs.append((own, current))
                self._has_moved = True
        return pairs

    @contextlib.contextmanager
    def continued(self, done: Completion, finish: object) -> Iterator[None]:
        """Queue the rest of the call on the current streams. The two lead to all its buffers."""
        pairs = self._join()
        kept = (done.steps(), finish) if pairs else ()
        try:
            yield
        finally:
            self._mark()
            for own, current in pairs:
                if self._was_capturing:
                    own.wait_stream(current)
                else:
                    _until_events.append((own.device.type, current.record_event(), kept))
            release_finished()

    def hand_over(self, result: object) -> None:
        """Make the call's result safe to use, and to free, on the current streams."""
        self._join()
        for leaf in flatten(result) if self._has_moved else ():
            if isinstance(leaf, Tensor) and (stream := current_stream(leaf.device)) is not None:
                leaf.record_stream(stream)
