"""Set up the tree between a group's hosts, or agree on every rank to do without."""

import logging
import os
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _threads
from .._transport import negotiation, private_gloo
from .._transport.base import Solo, Transport
from .._transport.gloo import Gloo
from .._transport.gloo_wires import GlooWires
from .._transport.shared_memory import SharedMemory
from .._transport.spanning_tree import Hosts, SpanningTree, Wire, host_of
from .._transport.store import StoreMeetings
from .._transport.two_level import TwoLevel

# Whether a rank wants the link, its host, a random token, and the store's address as it sees it.
_PROPOSAL = struct.Struct("<?8s8s46s")
_VERDICT = struct.Struct("<d200s")  # the seconds until a rank failed, and why


class Link(NamedTuple):
    """`data` is None if the group has a CPU backend, and `wires` on a rank that leads no host."""

    tree: SpanningTree
    wires: GlooWires | None
    data: Transport | None
    memory: SharedMemory | None


class Proposal(NamedTuple):
    """What the ranks have told one another, and so know alike."""

    token: str
    store_addresses: Sequence[str]


def is_wanted() -> bool:
    """A link needs threads."""
    return negotiation.is_on("DIST_COLLECTIVES_LINK") and _threads.started(int) is not None


def propose(meetings: StoreMeetings, timeout: float) -> Proposal | None:
    """None unless all ranks want a private link."""
    wanted = is_wanted()
    address = private_gloo.store_address(meetings.store) if wanted else ""
    host, token = negotiation.host_identity(), os.urandom(8)
    packets = meetings.meet(_PROPOSAL.pack(wanted, host, token, address.encode()), timeout)
    votes, hosts, tokens, addresses = zip(*map(_PROPOSAL.unpack_from, packets), strict=True)
    if not all(votes) or len(set(hosts)) == 1:  # one host opens no port
        return None
    return Proposal(tokens[0].hex(), [each.rstrip(b"\0").decode() for each in addresses])


def over_backend(
    gloo: Any, rank: int, hosts: Hosts, memory: SharedMemory | None, on_slow: Callable[[], None]
) -> Link:
    """The link of a group whose own backend is Gloo."""
    is_leader = memory is None or memory.rank == 0
    wires = GlooWires(gloo, list(range(gloo.size()))) if is_leader else None
    return Link(_tree(rank, hosts, memory, wires, on_slow), wires, None, memory)


def over_private_gloo(
    proposal: Proposal,
    meetings: StoreMeetings,
    timeout: float,
    rank: int,
    hosts: Hosts,
    memory: SharedMemory | None,
    on_slow: Callable[[], None],
) -> Link | None:
    """The link of a group without a CPU backend, or None if any host cannot join it."""
    leaders, gloo, failure = [members[0] for members in hosts], None, ""
    started = time.monotonic()
    if rank in leaders:
        try:
            gloo = private_gloo.connect(
                meetings.store, *proposal, leaders.index(rank), len(leaders)
            )
        except Exception as error:
            failure = " ".join(str(error).split()) or repr(error)
    verdict = _VERDICT.pack(time.monotonic() - started, failure[-200:].encode())
    verdicts = meetings.meet(verdict, timeout)
    reports = [(_VERDICT.unpack_from(each), who) for who, each in enumerate(verdicts)]
    if failures := [(report, who) for report, who in reports if any(report[1])]:
        (_, reason), first = min(failures)  # the others then waited for it in vain
        if rank == 0:
            logging.getLogger("dist_collectives").warning(
                "No link between the hosts, so checked calls will wait for the device. Rank %d of "
                "the group reports: %s. Set GLOO_SOCKET_IFNAME to an interface that the hosts "
                "share and open its ports, or set DIST_COLLECTIVES_LINK=0.",
                first,
                reason.rstrip(b"\0.").decode(errors="replace"),
            )
        return None
    wires = GlooWires(gloo, leaders) if gloo else None
    tree = _tree(rank, hosts, memory, wires, on_slow)
    data = TwoLevel(rank, hosts, tree, memory or Solo(), Gloo(gloo, on_slow) if gloo else None)
    return Link(tree, wires, data, memory)


def _tree(
    rank: int,
    hosts: Hosts,
    memory: SharedMemory | None,
    wires: GlooWires | None,
    on_slow: Callable[[], None],
) -> SpanningTree:
    members = list(hosts[host_of(rank, hosts)])

    def wire_to(peer: int) -> Wire:
        if memory and peer in members:
            return memory.wire(members.index(peer), peer)
        assert wires
        return wires.to(peer)

    return SpanningTree(rank, hosts, wire_to, on_slow)
