"""The tree's wires between hosts, made of Gloo's sends and receives.

Gloo cannot say whether a receive is complete, Ctrl-C cannot interrupt its wait, and a wait that
times out closes every connection. So a wire watches its buffer for the frame's first byte, and
leaves any longer wait to a thread.
"""

import contextlib
import os
import queue
import struct
import threading
import time
import weakref
from collections import deque
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from .base import SPIN, Disconnected
from .spanning_tree import FRAME_BYTES, Wire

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
    """One rank's wires over a Gloo backend, in which `ranks[i]` has the number i."""

    def __init__(self, backend: Any, ranks: list[int]) -> None:
        self.backend, self._ranks = backend, ranks
        self.waits: queue.SimpleQueue[_Wait | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self.waits,), daemon=True)
        self._thread.start()
        weakref.finalize(self, self.waits.put, None).atexit = False

    def to(self, peer: int) -> Wire:
        return _GlooWire(self, peer, self._ranks.index(peer))

    def join(self) -> None:
        """Call this once Gloo is aborted. A thread that left Gloo during exit would crash it."""
        self.waits.put(None)
        self._thread.join(1)


class _GlooWire(Wire):
    def __init__(self, wires: GlooWires, peer: int, number: int) -> None:
        self._wires, self.peer, self._number = wires, peer, number
        self._sending: list[Work] = []
        self._wait: _Wait | None = None
        # Receives are always posted, so that a frame lands even if its sender then hangs up.
        # There are two, as the reason for that may follow a frame that we have not read.
        self._posted: deque[tuple[bytearray, Tensor, Work]] = deque()
        for _ in range(2):
            buffer = bytearray(_LENGTH.size + FRAME_BYTES)
            self._post(buffer, torch.frombuffer(buffer, dtype=torch.uint8))

    def _post(self, buffer: bytearray, tensor: Tensor) -> None:
        buffer[0] = 0
        with contextlib.suppress(RuntimeError):
            work = self._wires.backend.recv([tensor], self._number, _TAG)
            self._posted.append((buffer, tensor, work))

    def send(self, frame: bytes, timeout: float) -> None:
        data = bytearray(_LENGTH.pack(True, len(frame)) + frame)
        with contextlib.suppress(RuntimeError):
            tensor = torch.frombuffer(data, dtype=torch.uint8)
            self._sending.append(self._wires.backend.send([tensor], self._number, _TAG))

    def flush(self, timeout: float) -> None:
        while self._sending:
            with contextlib.suppress(RuntimeError):
                self._sending.pop().wait(timedelta(seconds=timeout + 10))

    def receive(self, timeout: float) -> bytes | None:
        if not self._posted:
            raise Disconnected(self.peer)
        buffer, tensor, work = self._posted[0]
        if self._wait is None:
            until = time.monotonic() + SPIN
            while not buffer[0] and time.monotonic() < until:
                os.sched_yield()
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
        self._post(buffer, tensor)
        return frame
