"""A Gloo backend of our own, for a group on several hosts that has none. torch does not list it."""

import contextlib
import ipaddress
import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

from dist_world.lowlevel import BackgroundCall

from .._internals import PrefixStore, Store, new_gloo, store_host
from . import negotiation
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


def connect_all(meetings: StoreMeetings, timeout: float) -> Any:
    """The backend; or None on every rank, unless all want it and can join it."""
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
