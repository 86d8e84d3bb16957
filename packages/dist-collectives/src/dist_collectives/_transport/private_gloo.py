"""A Gloo backend of our own between the leaders of the hosts. torch never hears of it."""

import contextlib
import ipaddress
import os
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

from .._internals import PrefixStore, Store, new_gloo, store_host

_SECONDS, _SECONDS_PER_HOST = 4.0, 0.03


def _reachable_address(host: str) -> str:
    """The host's address, or "" if it has none that would mean it on another host."""
    with contextlib.suppress(OSError, ValueError):
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
        return "" if ipaddress.ip_address(address).is_loopback else address
    return ""


def store_address(store: Store | None) -> str:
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


def connect(store: Store, token: str, store_addresses: Sequence[str], rank: int, size: int) -> Any:
    """The backend, once it has carried a call. It raises within seconds if it cannot."""
    seconds = _SECONDS + _SECONDS_PER_HOST * size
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
