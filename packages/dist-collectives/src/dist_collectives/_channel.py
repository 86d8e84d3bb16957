"""What this process knows about one group: its routes, its call count and whether it has ended."""

import os
import threading
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.utils.data
from torch.distributed import ProcessGroup

import dist_world

from . import _internals, _placement, _recompute
from ._devices import is_capturing
from ._errors import CollectiveTimeout, DeviceError, GroupError
from ._group import Group, Pinned, name_ranks, require_world_of_one, resolve_group
from ._roll_call import RollCall
from ._transport.base import Disconnected, Solo, Stalled, Transport
from ._transport.device import DeviceBackend
from ._transport.gloo import Gloo
from ._transport.negotiation import OFFER_BYTES, Negotiation
from ._transport.store import StoreMeetings

Meet = Callable[[bytes, float], list[bytes]]

_ENDED = "The group has ended: restart the job, or destroy the group and make a new one."
_FORKED = (
    "A collective was called in a forked process, such as a DataLoader worker, which is not a "
    "rank of the group. Call it in the rank's main process, or use "
    "`with dist_world.standalone():` to act alone."
)


class Channel:
    """A world of one. `host` carries CPU data and the handshake, `device` all other data."""

    def __init__(self, global_rank: int = 0) -> None:
        self.rank, self.size, self.ranks = 0, 1, [global_rank]
        self.name = "a world of one"
        self.timeout = 0.0
        self.calls = 0
        self.host: Transport = Solo()
        self.device: Transport = self.host
        self.node_group: ProcessGroup | None = None

    def adopt(self, device: torch.device) -> None:
        """Learn which accelerator this rank's tensors live on."""
        self.device = Solo(device)

    def open_host(self, timeout: float) -> None:
        """Make `host` ready. Every rank must call this at the same point."""

    def open_device(self, timeout: float) -> None:
        """Make sure that each rank's `device` is its own. Every rank must call this too."""

    def is_capturing(self) -> bool:
        """Whether transfers to other ranks would be recorded in a CUDA graph, or the like."""
        return False

    def require_usable(self) -> None:
        """Raise if this process cannot make a call now."""

    def begin(self) -> None:
        """Take this rank's turn for one call."""

    def finish(self, error: BaseException | None, call: str, timeout: float) -> None:
        """End the turn; `error` is one that left the ranks out of step."""

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        """Every rank's handshake packet."""
        return [packet]


class GroupChannel(Channel):
    """A group of several ranks."""

    def __init__(self, group: ProcessGroup, store: _internals.Store) -> None:
        super().__init__()
        self.rank, self.size = group.rank(), group.size()
        self.ranks = dist.get_process_group_ranks(group)
        is_default = group is dist.group.WORLD
        self.name = "the default group" if is_default else f"the group of {name_ranks(self.ranks)}"
        self._roll_call = RollCall(weakref.ref(group), self.rank, self.size)
        self._lock = threading.Lock()
        self._caller: int | None = None
        self._negotiated = False
        self._ended: str | None = None
        self._pid = os.getpid()

        me = weakref.proxy(self)  # a cycle would delay freeing the shared memory

        def on_slow() -> None:
            me._roll_call.mark(me.calls)

        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._device_types = {"cuda", *backends} - {"cpu"}
        # Gloo would stage device tensors through the host anyway, so it is never given any.
        native = [kind for kind, name in backends.items() if kind != "cpu" and name != "gloo"]
        self._native = DeviceBackend(group, on_slow, native[0]) if native else None
        # NCCL and its relatives need a device for each rank. MPI and the like do not.
        self._settled = not (native and backends[native[0]].endswith("ccl"))
        self._store: StoreMeetings | None = None  # stands in for `host` until that is chosen
        hosts = ["cpu"] if "cpu" in backends else [kind for kind in backends if kind not in native]
        if hosts:
            self._route(Gloo(group, on_slow, hosts[0]))
        elif self._native:
            self._route(self._native)
            self._store = StoreMeetings(store, self.rank, self.size, on_slow)
        self.timeout = _internals.own_timeout(group, (hosts or native)[0])
        self._is_bound = group.bound_device_id is not None
        if self._native and group.bound_device_id is not None:
            self._native.device = group.bound_device_id

    def _route(self, host: Transport) -> None:
        self.host, self.device = host, self._native or host

    def adopt(self, device: torch.device) -> None:
        native = self._native
        if native and native.device.type == device.type:
            fixed = self._is_bound or self._settled or native.is_connected
            if native.device.index is None or not fixed:
                native.device = device

    def open_host(self, timeout: float) -> None:
        if self._store:
            self._negotiate(self._store.meet, b"", timeout)

    def open_device(self, timeout: float) -> None:
        native = self._native
        if self._settled or native is None:
            return
        meet = self._store.meet if self._store else self.host.meet
        device = native.device if native.device.index is not None else _usual_device(native.device)
        claims = meet(_placement.claim(device), timeout)
        is_whole_job = self.size == dist.get_world_size()
        try:
            devices = _placement.settle(device.type, claims, self.ranks, is_whole_job)
        except DeviceError:
            if not (self._is_bound or native.is_connected):  # the program may choose another
                native.device = torch.device(device.type)
            raise
        native.device, self._settled = devices[self.rank], True

    def is_capturing(self) -> bool:
        return any(map(is_capturing, self._device_types))

    def require_usable(self) -> None:
        if self._pid != os.getpid():
            raise GroupError(_FORKED)
        if self._ended:
            raise GroupError(f"An earlier call failed: {self._ended}")
        if self._caller == threading.get_ident():
            raise GroupError(
                f"A call on {self.name} was made from inside another, such as by a signal "
                "handler. Set a flag there and make the call from the main loop."
            )

    def begin(self) -> None:
        self._lock.acquire()
        if self._ended:  # by the thread that we waited for
            self._lock.release()
            self.require_usable()
        self._caller = threading.get_ident()
        self.calls += 1

    def finish(self, error: BaseException | None, call: str, timeout: float) -> None:
        try:
            if error is not None:
                self._end(error, f"call {self.calls} of {self.name}, {call}", timeout)
        finally:
            self._caller = None
            self._lock.release()

    def _end(self, error: BaseException, call: str, timeout: float) -> None:
        from_transport = isinstance(error, (Stalled, Disconnected))
        self._ended = f"Rank {self.ranks[self.rank]} left {call}, with {error!r}. {_ENDED}"
        try:
            if isinstance(error, Stalled):
                self._ended = self._roll_call.verdict() or self._blame_absent(error, call, timeout)
            elif isinstance(error, Disconnected):
                # The peer may have hung up because of a third rank, and left word of that.
                self._ended = self._roll_call.verdict() or self._blame_dead(error, call)
            self._roll_call.announce(self._ended)
        finally:
            self.host.abort()
            self.device.abort()
        if from_transport:
            kind = CollectiveTimeout if self._ended.startswith("Timed out") else GroupError
            raise kind(self._ended) from error.__cause__

    def _blame_absent(self, error: Stalled, call: str, timeout: float) -> str:
        absent = error.absent or self._roll_call.absent(self.calls)
        who = name_ranks(self.ranks[rank] for rank in absent) if absent else "the other ranks"
        if self.size == 2:
            who = name_ranks([self.ranks[1 - self.rank]])
        return (
            f"Timed out after {timeout:g} s waiting for {who} in {call}. {_ENDED} "
            "Make every rank reach this call, or pass a longer timeout= if they are only slow."
        )

    def _blame_dead(self, error: Disconnected, call: str) -> str:
        peer = 1 - self.rank if self.size == 2 else error.peer
        who = "another rank" if peer is None else f"rank {self.ranks[peer]}"
        return (
            f"Lost the connection to {who} in {call}: it has exited, crashed or been killed. "
            f"{_ENDED} Look for the cause in that rank's output."
        )

    def meet(self, packet: bytes, timeout: float) -> list[bytes]:
        if not self._negotiated:
            if not self._store:
                return self._negotiate(self.host.meet, packet, timeout)
            self.open_host(timeout)  # the packet is too long to ride through a store
        return self.host.meet(packet, timeout)

    def _negotiate(self, meet: Meet, packet: bytes, timeout: float) -> list[bytes]:
        """Choose `host` for good, in a meeting that also carries every rank's packet."""

        def all_say(yes: bool) -> bool:
            return all(vote[0] for vote in meet(bytes([yes]), timeout))

        with Negotiation(self.rank, self.size) as negotiation:
            packets = meet(negotiation.offer + packet, timeout)
            shared = negotiation.settle([packet[:OFFER_BYTES] for packet in packets], all_say)
        if self._store and not shared:  # the device has to carry the handshakes
            self.open_device(timeout)
        self._negotiated, self._store = True, None
        self._route(shared or self.host)
        self._roll_call.reset()
        return [packet[OFFER_BYTES:] for packet in packets]


# Keyed by the group's store, so that an entry goes when its group is destroyed, even if the
# program still holds the group.
_channels: "weakref.WeakKeyDictionary[_internals.Store, Channel]" = weakref.WeakKeyDictionary()


def _usual_device(unknown: torch.device) -> torch.device:
    """The device that this rank is known to use in the default group, if it is of this type."""
    store = _internals.registered_store(dist.group.WORLD) if dist.group.WORLD else None
    known = _channels[store].device.device if store is not None and store in _channels else unknown
    return known if known.type == unknown.type else unknown


def channel_for(group: "Group | Pinned") -> Channel:
    """The channel of a `group=` argument; raises if this process cannot take part."""
    usual = group is None and not dist_world.is_standalone()
    resolved = dist.group.WORLD if usual else resolve_group(group)
    if not isinstance(group, Pinned):
        _recompute.require_same_world(alone=not usual and dist_world.is_standalone())
    if resolved is None:
        if not isinstance(group, Pinned):
            require_world_of_one()
        return Channel()
    store = _internals.registered_store(resolved)
    if store is None:
        raise GroupError("This group has been destroyed. Pass a live group, or make a new one.")
    channel = _channels.get(store)
    if channel is None:
        if resolved.size() == 1:
            return Channel(dist.get_rank())
        if torch.utils.data.get_worker_info() is not None:
            raise GroupError(_FORKED)
        channel = _channels.setdefault(store, GroupChannel(resolved, store))
    return channel
