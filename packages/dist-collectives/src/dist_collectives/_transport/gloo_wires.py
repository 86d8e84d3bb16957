"""The tree's wires between hosts, made of Gloo's sends and receives.

Gloo cannot say whether a receive is complete, Ctrl-C cannot interrupt its wait, and a wait that
times out closes every connection. So a wire looks in its buffer for the frame's first byte, and
otherwise leaves the wait to a thread. Polling the buffer would starve Gloo's own thread.
"""

import contextlib
import queue
import struct
import threading
import weakref
from collections import deque
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from .base import GRACE, Disconnected
from .spanning_tree import FRAME_BYTES, SENT_AT_ONCE_BYTES, Wire

_TAG = 0x0D157C01
_LENGTH = struct.Struct("<?I")  # after a byte that shows the arrival
_FOR_EVER = timedelta(days=10_000)
_REST_OF_A_FRAME = timedelta(seconds=60)


class _Wait:
    """A receive in the hands of the thread, which releases `running` when it is over."""

    def __init__(self, work: Work) -> None:
        self.work, self.failed = work, False
        self.running = threading.Lock()
        self.running.acquire()


def _serve(waits: "queue.SimpleQueue[_Wait | None]") -> None:
    while wait := waits.get():
        try:
            wait.work.wait(_FOR_EVER)
        except RuntimeError:
            wait.failed = True
        running = wait.running
        del wait.work, wait  # a receive keeps Gloo's connections open
        running.release()


class GlooWires:
    """One rank's wires over a Gloo backend."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.waits: queue.SimpleQueue[_Wait | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self.waits,), daemon=True)
        self._thread.start()
        weakref.finalize(self, self.waits.put, None).atexit = False

    def to(self, peer: int) -> Wire:
        return _GlooWire(self, peer)

    def join(self) -> None:
        """Call this once Gloo is aborted. A thread that left Gloo during exit would crash it."""
        self.waits.put(None)
        self._thread.join(1)


class _GlooWire(Wire):
    def __init__(self, wires: GlooWires, peer: int) -> None:
        self._wires, self.peer = wires, peer
        # Freeing a Work cancels its send. A short frame is gone before the peer answers twice.
        self._sending: list[Work] = []
        self._sent: deque[Work] = deque(maxlen=3)
        self._wait: _Wait | None = None
        # Receives are always posted, so that a frame lands even if its sender then hangs up. The
        # reason for that may follow a frame that we have not read, and a third buffer is spare.
        self._posted: deque[tuple[bytearray, Tensor, Work]] = deque()
        buffers = [bytearray(_LENGTH.size + FRAME_BYTES) for _ in range(3)]
        self._spare = [(each, torch.frombuffer(each, dtype=torch.uint8)) for each in buffers]
        self._post()

    def _post(self) -> None:
        while self._spare:
            buffer, tensor = self._spare.pop()
            buffer[0] = 0
            try:
                work = self._wires.backend.recv([tensor], self.peer, _TAG)
            except RuntimeError:
                return
            self._posted.append((buffer, tensor, work))

    def send(self, frame: bytes, timeout: float) -> None:
        framed = bytearray(_LENGTH.pack(True, len(frame)) + frame)
        data = torch.frombuffer(framed, dtype=torch.uint8)
        try:
            work = self._wires.backend.send([data], self.peer, _TAG)
        except RuntimeError:
            return
        if len(frame) > SENT_AT_ONCE_BYTES or self._sending:
            self._sending.append(work)
        else:
            self._sent.append(work)

    def flush(self, timeout: float) -> None:
        while self._sending:
            with contextlib.suppress(RuntimeError):
                self._sending.pop().wait(timedelta(seconds=timeout + GRACE))

    def receive(self, timeout: float) -> bytes | None:
        self._post()  # here it overlaps with the wait
        if not self._posted:
            raise Disconnected(self.peer)
        buffer, tensor, work = self._posted[0]
        if self._wait is None:
            if buffer[0]:
                try:
                    work.wait(_REST_OF_A_FRAME)
                except RuntimeError as error:
                    raise Disconnected(self.peer) from error
            else:
                self._wait = _Wait(work)
                self._wires.waits.put(self._wait)
        if self._wait:
            if not self._wait.running.acquire(timeout=timeout):
                return None
            if self._wait.failed:
                raise Disconnected(self.peer)
            self._wait = None
        frame = bytes(buffer[_LENGTH.size : _LENGTH.size + _LENGTH.unpack_from(buffer)[1]])
        self._posted.popleft()
        self._spare.append((buffer, tensor))
        return frame
