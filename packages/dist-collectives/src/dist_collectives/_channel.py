"""What this process knows about one group: its routes, its call count and whether it has ended."""

import os
import threading
import weakref

import torch
import torch.distributed as dist
import torch.utils.data
from torch.distributed import ProcessGroup

import dist_world

from . import _internals
from ._errors import CollectiveTimeout, GroupError
from ._group import Group, Pinned, name_ranks, require_world_of_one, resolve_group
from ._roll_call import RollCall
from ._transport.backend import Gloo, Nccl
from ._transport.base import Disconnected, Solo, Stalled, Transport
from ._transport.negotiation import OFFER_BYTES, Negotiation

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

    def __init__(self, group: ProcessGroup) -> None:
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
        accelerator = next(
            (kind for kind, name in backends.items() if kind != "cpu" and name != "gloo"), None
        )
        # Gloo would stage device tensors through the host anyway, so it is never given any.
        self._nccl = Nccl(group, on_slow, accelerator) if accelerator else None
        self._route(self._nccl if self._nccl and "cpu" not in backends else Gloo(group, on_slow))
        self.timeout = _internals.own_timeout(group, self.host.device.type)

    def _route(self, host: Transport) -> None:
        self.host, self.device = host, self._nccl or host

    def adopt(self, device: torch.device) -> None:
        nccl = self._nccl
        if nccl and nccl.device.index is None and nccl.device.type == device.type:
            nccl.device = device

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
        if self._negotiated:
            return self.host.meet(packet, timeout)

        def all_say(yes: bool) -> bool:
            return all(vote[0] for vote in self.host.meet(bytes([yes]), timeout))

        with Negotiation(self.rank, self.size) as negotiation:
            packets = self.host.meet(negotiation.offer + packet, timeout)
            shared = negotiation.settle([packet[:OFFER_BYTES] for packet in packets], all_say)
        self._negotiated = True
        self._route(shared or self.host)
        self._roll_call.reset()
        return [packet[OFFER_BYTES:] for packet in packets]


# Keyed by the group's store, so that an entry goes when its group is destroyed, even if the
# program still holds the group.
_channels: "weakref.WeakKeyDictionary[_internals.Store, Channel]" = weakref.WeakKeyDictionary()


def channel_for(group: "Group | Pinned") -> Channel:
    """The channel of a `group=` argument; raises if this process cannot take part."""
    usual = group is None and not dist_world.is_standalone()
    resolved = dist.group.WORLD if usual else resolve_group(group)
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
        channel = _channels.setdefault(store, GroupChannel(resolved))
    return channel
