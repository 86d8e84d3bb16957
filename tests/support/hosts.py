"""Two hosts on one machine: network namespaces with names of their own, joined by one cable."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import clusters

ADDRESSES = {"alpha": "198.51.100.1", "beta": "198.51.100.2"}


class Host(clusters.Network):
    def __init__(self, network: clusters.Network, name: str) -> None:
        env = {key: value for key, value in network.env.items() if "SOCKET_IFNAME" not in key}
        super().__init__(network.pid, env)
        self.name = name

    def start(self, command, env=None, **options):
        named = ["unshare", "--uts", "sh", "-ec", f'hostname {self.name}; exec "$@"', "-"]
        return super().start([*named, *command], env, **options)

    @contextmanager
    def running(self, command, env=None) -> Iterator[subprocess.Popen[str]]:
        """A process whose output is one stream, and which is gone afterwards."""
        with self.start(command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            try:
                yield process
            finally:
                process.kill()


@contextmanager
def two_hosts(folder: Path) -> Iterator[list[Host]]:
    """As on Debian, each host's own name resolves to loopback.

    Each also has an interface that leads nowhere, listed ahead of the one that the hosts share.
    """
    with ExitStack() as stack:
        hosts = []
        for name in ADDRESSES:
            (folder / name).mkdir()
            network = stack.enter_context(clusters.private_network(folder / name))
            known = {**ADDRESSES, name: "127.0.1.1", "localhost": "127.0.0.1"}
            lines = (f"{address} {host}\n" for host, address in known.items())
            (folder / name / "hosts").write_text("".join(lines))
            hosts.append(Host(network, name))
        hosts[0].run(f"ip link add cable type veth peer name cable netns {hosts[1].pid}".split())
        for host in hosts:
            host.run(f"ip address add {ADDRESSES[host.name]}/24 dev cable".split())
            host.run(["ip", "link", "set", "cable", "up"])
        yield hosts
