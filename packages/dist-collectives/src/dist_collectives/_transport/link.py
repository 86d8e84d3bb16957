"""The link between hosts: the tree's wires over Gloo, and a private Gloo for a group that has none.

Gloo cannot say whether a receive is complete, Ctrl-C cannot interrupt its wait, and a wait that
times out closes every connection. So a wire looks in its buffer for the frame's first byte, and
otherwise leaves the wait to a thread. Polling the buffer would starve Gloo's own thread.
"""

import contextlib
import ipaddress
import logging
import os
import queue
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from dist_world.lowlevel import BackgroundCall

from .._internals import PrefixStore, Store, new_gloo, store_host
from . import negotiation
from .base import GRACE, Disconnected
from .spanning_tree import FRAME_BYTES, SENT_AT_ONCE_BYTES, Wire
from .store import StoreMeetings

_SECONDS, _SECONDS_PER_RANK = 4.0, 0.03
# Whether a rank wants it, its host, a random token, and the store's address as the rank sees it.
_PROPOSAL = struct.Struct("<?8s8s46s")
_VERDICT = struct.Struct("<d200s")  # the seconds until a rank failed, and why


def is_link_wanted() -> bool:
    """A link needs threads, and Python 3.12 starts none in an exit handler."""
    if not negotiation.is_on("DIST_COLLECTIVES_LINK"):
        return False
    call = BackgroundCall(threading.get_ident)
    return call.wait(threading.TIMEOUT_MAX) and call.result() != threading.get_ident()


def connect_private_gloo(meetings: StoreMeetings, timeout: float) -> Any:
    """A backend that torch does not list; or None on every rank, unless all want and join it."""
    wanted = is_link_wanted()
    address = _store_address(meetings.store) if wanted else ""
    proposal = _PROPOSAL.pack(wanted, negotiation.host_identity(), os.urandom(8), address.encode())
    proposals = map(_PROPOSAL.unpack, meetings.meet(proposal, timeout))
    votes, hosts, tokens, addresses = zip(*proposals, strict=True)
    if not all(votes) or len(set(hosts)) == 1:  # one host opens no port
        return None
    gloo, failure, started = None, "", time.monotonic()
    try:
        known = [each.rstrip(b"\0").decode() for each in addresses]
        gloo = _connect(meetings.store, tokens[0].hex(), known, meetings.rank, len(votes))
    except Exception as error:
        failure = " ".join(str(error).split()) or repr(error)
    verdict = _VERDICT.pack(time.monotonic() - started, failure[-200:].encode())
    verdicts = enumerate(map(_VERDICT.unpack, meetings.meet(verdict, timeout)))
    if not (failures := [(report, rank) for rank, report in verdicts if any(report[1])]):
        return gloo
    (_, reason), first = min(failures)  # the others then waited for it in vain
    if meetings.rank == 0:
        logging.getLogger("dist_collectives").warning(
            "No link between the hosts, so checked calls will wait for the device. Rank %d of "
            "the group reports: %s. Set GLOO_SOCKET_IFNAME to an interface that the hosts "
            "share and open its ports, or set DIST_COLLECTIVES_LINK=0.",
            first,
            reason.rstrip(b"\0.").decode(errors="replace"),
        )
    return None


def _reachable_address(host: str) -> str:
    """The host's address, or "" if it has none that would mean it on another host."""
    with contextlib.suppress(OSError, ValueError):
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
        return "" if ipaddress.ip_address(address).is_loopback else address
    return ""


def _store_address(store: Store | None) -> str:
    host = store_host(store) or os.environ.get("MASTER_ADDR")
    return _reachable_address(host) if host else ""


def _own_address(store_addresses: Sequence[str]) -> str | None:
    """The address by which this host reaches the store; None leaves the choice to Gloo.

    Gloo would go by the host's name, which often means loopback or another network.
    """
    target = next(filter(None, store_addresses), None)
    if target and not os.environ.get("GLOO_SOCKET_IFNAME"):
        family = socket.AF_INET6 if ":" in target else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((target, 9))  # asks the routing table, and sends nothing
            return str(probe.getsockname()[0])
    return None


def _connect(store: Store, token: str, store_addresses: Sequence[str], rank: int, size: int) -> Any:
    """The backend, once it has carried a call. It raises within seconds if it cannot."""
    seconds = _SECONDS + _SECONDS_PER_RANK * size
    made: Future[Any] = Future()

    def make() -> None:
        try:
            own = PrefixStore(f"dist_collectives/{token}", store)
            address = _own_address(store_addresses)
            made.set_result(new_gloo(own, rank, size, address, timedelta(seconds=seconds)))
        except Exception as error:
            made.set_exception(error)

    # Behind a firewall, Gloo tries a few times, each for its whole timeout. The thread is no
    # daemon, since one that left Gloo during exit would crash the process.
    threading.Thread(target=make).start()
    if not wait([made], seconds + 1).done:
        raise TimeoutError(f"the other hosts did not connect within {seconds:.0f} s")
    return made.result()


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
