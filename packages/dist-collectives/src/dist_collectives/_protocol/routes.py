"""Choose the transports of a group: one for CPU data and the handshake, one for device data."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from .. import _internals
from .._errors import DeviceError
from .._transport.base import FEW_RANKS, Completion, Solo, Transport
from .._transport.device import DeviceBackend
from .._transport.gloo import Gloo
from .._transport.link import GlooWires, connect_private_gloo, is_link_wanted
from .._transport.negotiation import OFFER_BYTES, Negotiation, hosts_of, separate_hosts
from .._transport.shared_memory import SharedMemory
from .._transport.spanning_tree import Hosts, Merge, SpanningTree, Wire, host_of
from .._transport.store import StoreMeetings
from .._values.memory import capturing_module, wrap
from . import placement
from .failures import CauseFinder
from .request import header_of

Meet = Callable[[bytes, float], list[bytes]]


def _vote(meet: Meet, timeout: float, yes: bool) -> bool:
    return all(vote[0] for vote in meet(bytes([yes]), timeout))


def _vote_by_reduction(host: Transport, timeout: float, yes: bool) -> bool:
    """Unlike a meeting on the backend, this needs no message from every rank to every other."""
    vote = wrap(bytes([yes]))
    host.all_reduce(vote, vote, "min", Completion(timeout))
    return bool(vote)


class Routes:
    """One given transport for everything, and perhaps a tree for the handshakes."""

    def __init__(self, transport: Transport, tree: SpanningTree | None = None) -> None:
        self.host = self.device = transport
        self.tree, self._negotiated = tree, True

    def adopt(self, device: torch.device) -> None:
        """Learn which accelerator this rank's tensors live on."""
        if isinstance(self.device, Solo):
            self.device = Solo(device)

    def open_host(self, timeout: float) -> None:
        """Make `host` ready. Every rank must call this at the same point."""

    def open_device(self, timeout: float) -> None:
        """Make sure that each rank's `device` is its own. Every rank must call this too."""

    def is_capturing(self) -> bool:
        """Whether transfers to other ranks would be recorded in a CUDA graph, or the like."""
        return False

    def meet(self, packet: bytes, timeout: float, merge: Merge | None = None) -> list[bytes]:
        """Every rank's handshake packet. A tree gives only one, if `merge` can make them one."""
        if not self._negotiated and (packets := self._meet_first(packet, timeout)):
            return packets
        if self.tree:
            return self.tree.meet(packet, timeout, merge)
        return self.host.meet(packet, timeout)

    def meets_unchecked(self) -> bool:
        """Whether small unchecked calls send packets. Among many ranks, a backend does better."""
        return self.host.size <= FEW_RANKS or bool(self.tree) or isinstance(self.host, SharedMemory)

    def _meet_first(self, packet: bytes, timeout: float) -> list[bytes] | None:
        """Choose the routes. It gives the packets if they could travel in that meeting."""
        return None

    def abort(self, reason: bytes) -> None:
        if self.tree:
            self.tree.abort(reason)
        self.host.abort()
        self.device.abort()


class GroupRoutes(Routes):
    """The backends of a process group, and what its first handshake finds: memory and a link."""

    def __init__(
        self,
        group: ProcessGroup,
        ranks: Sequence[int],
        causes: CauseFinder,
        default: Callable[[], Routes | None],
    ) -> None:
        """`default` gives the routes of the default group, if it has been used."""
        self._ranks, self._causes, self._default = ranks, causes, default
        self._negotiated, self.tree = False, None
        self._wires: GlooWires | None = None
        self._memory: SharedMemory | None = None  # whose sockets are wires of the tree
        backends, store = _internals.backend_names(group), _internals.own_store(group)
        self._capturers = list(filter(None, map(capturing_module, {"cuda", *backends})))
        # Gloo would stage device tensors through the host anyway, so it is never given any.
        native = [kind for kind, name in backends.items() if kind != "cpu" and name != "gloo"]
        self._native = DeviceBackend(group, causes.on_slow, native[0]) if native else None
        self._has_own_device = not (native and _internals.needs_own_device(backends[native[0]]))
        self._store: StoreMeetings | None = None  # stands in for `host` until that is chosen
        hosts = ["cpu"] if "cpu" in backends else [kind for kind in backends if kind not in native]
        self._gloo = _internals.plain_gloo(group, hosts[0]) if hosts else None
        if hosts:
            self._use(Gloo(group, causes.on_slow, hosts[0]))
        elif self._native:
            self._use(self._native)
            if store is None:  # built by hand, so nothing but the device could compare devices
                self._has_own_device = True
            else:
                self._store = StoreMeetings(store, group.rank(), len(ranks), causes.on_slow)
        self.timeout = _internals.timeout_reader(group, (hosts or native)[0])
        bound = getattr(group, "bound_device_id", None)
        self._is_bound = bound is not None
        if self._native and bound is not None:
            self._native.device = bound

    def _use(self, host: Transport) -> None:
        self.host, self.device = host, self._native or host

    def adopt(self, device: torch.device) -> None:
        native = self._native
        if native and native.device.type == device.type:
            fixed = self._is_bound or self._has_own_device or native.is_connected
            if native.device.index is None or not fixed:
                native.device = device

    def open_host(self, timeout: float) -> None:
        if self._store:
            self._negotiate(self._store.meet, b"", timeout)

    def open_device(self, timeout: float) -> None:
        native = self._native
        if self._has_own_device or native is None:
            return
        meet: Meet = self._store.meet if self._store else (self.tree or self.host).meet
        device, default = native.device, self._default()
        if device.index is None and default and default.device.device.type == device.type:
            device = default.device.device
        claims = meet(placement.claim(device), timeout)
        is_whole_job = not dist.is_initialized() or native.size == dist.get_world_size()
        try:
            devices = placement.choose_devices(device.type, claims, self._ranks, is_whole_job)
        except DeviceError:
            if not (self._is_bound or native.is_connected):  # the program may choose another
                native.device = torch.device(device.type)
            raise
        native.device, self._has_own_device = devices[native.rank], True

    def is_capturing(self) -> bool:
        for module in self._capturers:  # every call comes here, and `any` would be slower
            if module.is_initialized() and module.is_current_stream_capturing():
                return True
        return False

    def _meet_first(self, packet: bytes, timeout: float) -> list[bytes] | None:
        if self._store:
            self.open_host(timeout)  # the packet is too long to go through a store
            return None
        packets = self._negotiate(self.host.meet, packet, timeout)
        # A tree adds in another order, and a first call must not differ.
        return None if self.tree else packets

    def _negotiate(self, meet: Meet, packet: bytes, timeout: float) -> list[bytes]:
        """Choose the routes for good, in a meeting that also carries every rank's packet."""
        with Negotiation(self.host.rank, self._causes.on_slow) as negotiation:
            packets = meet(negotiation.offer + packet, timeout)
            self._causes.reset()
            offers = [each[:OFFER_BYTES] for each in packets]
            packets = [each[OFFER_BYTES:] for each in packets]
            hosts: Hosts = hosts_of(offers)
            if len(hosts) == 1:  # this much works between any two versions
                negotiation.share_memory(offers, hosts, functools.partial(_vote, meet, timeout))
                self._use(negotiation.memory or self.host)
            elif not packet or len({header_of(each).version for each in packets}) == 1:
                self._connect(negotiation, offers, hosts, timeout)
        if self._store and self.host is self._native:  # the device has to carry the handshakes
            self.open_device(timeout)
        self._negotiated, self._store = True, None
        return packets

    def _connect(
        self, negotiation: Negotiation, offers: list[bytes], hosts: Hosts, timeout: float
    ) -> None:
        """Link several hosts, if every rank can and wants to."""
        if self._store:
            self._gloo = connect_private_gloo(self._store, timeout)
            if self._gloo is None:
                return
            self._use(Gloo(self._gloo, self._causes.on_slow))
        if self.host is self._native or (len(offers) == 2 and self._gloo):
            return  # there is no store, or its one exchange is what a tree of two would make
        all_say = functools.partial(_vote_by_reduction, self.host, timeout)
        if not all_say(is_link_wanted() and self._gloo is not None):
            return
        if not negotiation.share_memory(offers, hosts, all_say):
            hosts = separate_hosts(len(offers))
        rank, memory = self.host.rank, negotiation.memory
        members = list(hosts[host_of(rank, hosts)])
        self._memory, self._wires = memory, GlooWires(self._gloo) if rank == members[0] else None

        def wire_to(peer: int) -> Wire:
            if memory and peer in members:
                return memory.wire(members.index(peer), peer)
            assert self._wires
            return self._wires.to(peer)

        self.tree = SpanningTree(rank, hosts, wire_to, self._causes.on_slow)

    def abort(self, reason: bytes) -> None:
        super().abort(reason)
        if self._memory:
            self._memory.abort()
        if self._wires:
            self._wires.join()
