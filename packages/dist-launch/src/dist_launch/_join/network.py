"""Addresses, interfaces and listening sockets."""

import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil

from .._errors import LaunchError

LOOPBACK = "127.0.0.1"
_CPU_VARIABLES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
INTERFACE_VARIABLES = (*_CPU_VARIABLES, "NCCL_SOCKET_IFNAME")


def resolve(host: str) -> str | None:
    """The host's address, IPv4 if it has one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(address: str) -> bool:
    """Whether this means "this host" wherever it is used, as a host's own name does not."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def listen(address: str | None, port: int) -> socket.socket:
    """Hold a port: on one address, or on all of them."""
    try:
        if address is None and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
            )
        return socket.create_server((address or "", port), family=_family(address), backlog=4096)
    except OSError as error:
        raise LaunchError(
            f"Cannot listen on port {port}: {error.strerror}. Stop the job that holds it, or "
            "choose another master port (MASTER_PORT). On one host, leave it out for a free one."
        ) from None


def loopback_variables() -> dict[str, str]:
    """The variables that keep Gloo, RPC and NCCL on the loopback interface."""
    name = _interface(LOOPBACK)
    return dict.fromkeys(INTERFACE_VARIABLES, name) if name else {}


def interface_variables(own_ip: str | None, ips: Iterable[str | None]) -> dict[str, str]:
    """The variables that make Gloo and RPC listen where the other hosts can reach them.

    Each IP is the master's address as one process resolves it. On the master that is often
    loopback, and then another host's says which interface is meant.
    """
    master = next((ip for ip in (own_ip, *ips) if ip and not is_loopback(ip)), None)
    if master is None:
        return loopback_variables()
    own = resolve(socket.gethostname())
    if own and not is_loopback(own) and _interface(own):
        return {}  # the backends listen on the hostname's address, which will do
    with suppress(OSError), socket.socket(_family(master), socket.SOCK_DGRAM) as probe:
        probe.connect((master, 9))  # asks the routing table, and sends nothing
        if name := _interface(probe.getsockname()[0]):
            return dict.fromkeys(_CPU_VARIABLES, name)
    raise LaunchError(
        f"No interface of this host leads to the master, {master}. Set GLOO_SOCKET_IFNAME to the "
        "interface that the hosts share."
    )


def _family(address: str | None) -> socket.AddressFamily:
    return socket.AF_INET6 if address and ":" in address else socket.AF_INET


def _interface(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return name
    return None
