"""How the ranks or the nodes of a job find its store, and exchange entries through it."""

from __future__ import annotations

import hashlib
import json
import math
import os
import socket
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import psutil

from dist_world import WorldError, WorldInfo, detect
from dist_world.lowlevel import job_ids

from .._errors import LaunchError, LaunchTimeout
from .network import LOOPBACK, is_loopback, listen, resolve

if TYPE_CHECKING:
    from torch.distributed import Store as Store  # type: ignore[attr-defined]

DEFAULT_PORT = 29500
JOIN_TIMEOUT = 1800.0  # as long as init_process_group waits
_NOTE_AFTER = 30.0
_GAVE_UP = (
    "Gave up after {seconds:g} s of waiting for {awaited}. Check that every process was started "
    "with the same master and size, or allow more time."
)
_URL_FIX = (
    "Pass 'tcp://HOST:PORT', 'file:///PATH' or 'env://', if need be with '?rank=R&world_size=N'."
)

# A store lasts as long as its process, so that the ranks find it again for a second meeting.
_stores: dict[tuple[int, WorldInfo, InitMethod], Store] = {}


class InitMethod(NamedTuple):
    """Where the ranks meet, as far as torch's URL says. The rest comes from the launcher."""

    master: tuple[str, int] | None = None
    file: str | None = None
    rank: int | None = None
    world_size: int | None = None

    def applied_to(self, world: WorldInfo) -> WorldInfo:
        rank = world.rank if self.rank is None else self.rank
        size = world.world_size if self.world_size is None else self.world_size
        lacks_size = self.rank is not None and self.world_size is None and world.launcher is None
        if lacks_size or (rank, size) != (world.rank, world.world_size):
            if world.world_size > 1:
                raise LaunchError(
                    f"init_method makes this rank {rank} of {size}, but the launcher made it rank "
                    f"{world.rank} of {world.world_size}. Leave rank and world_size out of the URL."
                )
            if self.rank is None or self.world_size is None:
                raise ValueError(f"No launcher gives this process its rank and size. {_URL_FIX}")
            world = WorldInfo(
                rank, size, master_addr=world.master_addr, master_port=world.master_port
            )
        if self.master is None:
            return world
        return replace(world, master_addr=self.master[0], master_port=self.master[1])


def parse_init_method(url: object) -> InitMethod:
    if url is None:
        return InitMethod()
    if not isinstance(url, str):
        raise TypeError(f"init_method={url!r} is not text. {_URL_FIX}")
    try:
        parts = urlsplit(url.strip())
        query = {key.strip().lower(): int(value) for key, value in parse_qsl(parts.query, True)}
        method = InitMethod(rank=query.pop("rank", None), world_size=query.pop("world_size", None))
        query.pop("use_libuv", None)  # which server of torch's serves the store changes no result
        has_path = parts.path not in ("", "/")
        if parts.scheme == "env" and not (query or has_path or parts.netloc):
            return method
        if parts.scheme == "tcp" and parts.hostname and parts.port and not (query or has_path):
            return method._replace(master=(parts.hostname, parts.port))
        if parts.scheme == "file" and has_path and not (query or parts.netloc):
            return method._replace(file=unquote(parts.path))
    except ValueError:
        pass
    raise ValueError(f"init_method={url!r} is not a place to meet. {_URL_FIX}")


class Poller:
    """Paces a polling loop. Polling, since Ctrl-C cannot interrupt a store's own waits."""

    def __init__(self, seconds: float | None, message: str = _GAVE_UP) -> None:
        self._start = time.monotonic()
        self._limit = math.inf if seconds is None else seconds
        self._message = message
        self._noted = False

    def sleep(self, awaited: Callable[[], str]) -> None:
        waited = time.monotonic() - self._start
        if waited > self._limit:
            raise LaunchTimeout(self._message.format(seconds=self._limit, awaited=awaited()))
        if waited > _NOTE_AFTER and not self._noted:
            self._noted = True
            print(f"dist-launch: still waiting for {awaited()}", file=sys.stderr, flush=True)
        time.sleep(min(0.001 + waited / 20, 0.25))


def host_store(listener: socket.socket, address: str) -> Store:
    """Serve on a socket that is already bound: TCPStore's own would be on every interface."""
    import torch

    # The libuv server of early versions refuses a socket, and late ones warn about the other.
    options: dict[str, Any] = {"use_libuv": False} if torch.__version__ < "2.9" else {}
    return torch.distributed.TCPStore(  # type: ignore[attr-defined]
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,  # a later env:// rendezvous in this process shares the server
        master_listen_fd=listener.detach(),
        **options,
    )


def connect_store(address: str, port: Callable[[], int | None], poller: Poller) -> Store:
    """Connect as soon as the store is up. ``port`` is asked anew for each attempt."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    problem = "it has not published its port"
    while True:
        if (number := port()) is not None:
            try:
                # TCPStore's own retries are slow and noisy, and ignore Ctrl-C.
                with socket.create_connection((address, number), timeout=5) as probe:
                    # A port in the ephemeral range can be given to the probe itself.
                    if probe.getsockname() == probe.getpeername():
                        raise ConnectionRefusedError
            except OSError as error:
                problem = f"port {number}: {error}"
            else:
                return TCPStore(address, number)
        poller.sleep(lambda: f"the master at {address} ({problem})")  # noqa: B023


def exchange(
    store: Store, noun: str, index: int, size: int, entry: object, poller: Poller
) -> tuple[Store, list[Any]]:
    """Meet the other members. Returns a namespace for this meeting, and everybody's entries.

    A store outlives restarts and earlier meetings, so member 0 numbers each meeting and is the
    only one to close it. Entries are JSON: anybody who can reach the port can write one.
    """
    from torch.distributed import PrefixStore  # type: ignore[attr-defined]

    counter = f"dist_launch/{noun}s/{size}"
    keys = [f"entry/{member}" for member in range(size)]

    def absent() -> str:
        missing = [str(member) for member, key in enumerate(keys) if not meeting.check([key])]
        return f"{noun} {', '.join(missing) or 0} of {size}"

    number = None
    while True:
        current = store.add(counter, int(index == 0 and number is None))
        if current != number:
            number, meeting = current, PrefixStore(f"{counter}/{current}", store)
            # If this member's index is claimed already, the meeting is an earlier one.
            if claimed := meeting.add(f"claims/{index}", 1) == 1:
                meeting.set(keys[index], json.dumps(entry))
        if index == 0 and meeting.check(keys):
            meeting.set("all", json.dumps([json.loads(meeting.get(key)) for key in keys]))
        if claimed and meeting.check(["all"]):
            return meeting, json.loads(meeting.get("all"))
        poller.sleep(absent)


def wait_for_count(store: Store, key: str, count: int, seconds: float) -> None:
    """Give a counter this long to reach ``count``. A store that has gone ends the wait."""
    poller = Poller(seconds)
    with suppress(LaunchTimeout, RuntimeError):
        while store.add(key, 0) < count:
            poller.sleep(lambda: "the other processes")


def has_agent(world: WorldInfo) -> bool:
    """Whether the launcher hosts the store at this world's port, so that every rank is a client."""
    is_served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return is_served and world.master_port == detect(os.environ).master_port


def on_one_host(world: WorldInfo) -> bool:
    return world.num_nodes == 1 or world.local_world_size == world.world_size


def master_ip(world: WorldInfo) -> str | None:
    """The master's address as this host resolves it, unless the job has only this host."""
    if world.master_addr is None or on_one_host(world):
        return None
    return resolve(world.master_addr)


def meet(
    world: WorldInfo, noun: str, entry: object, poller: Poller, method: InitMethod
) -> tuple[Store, list[Any]]:
    """Exchange entries with the other ranks, through the job's store."""
    from torch.distributed import FileStore, HashStore  # type: ignore[attr-defined]

    key = os.getpid(), world, method
    port_file = None
    try:
        if key not in _stores:
            if world.world_size == 1:
                _stores[key] = HashStore()
            elif method.file:
                if not Path(method.file).parent.is_dir():  # torch would wait for it to appear
                    raise LaunchError(
                        f"The folder of init_method's file {method.file} does not exist. Make it, "
                        "where every rank can reach it."
                    )
                _stores[key] = FileStore(method.file, world.world_size)
            elif not method.master and _needs_port_file(world):
                port_file = _private_directory() / _job_name(world)
                _stores[key] = _open_by_file(world, port_file, poller)
            else:
                _stores[key] = _open_by_address(world, poller)
        return exchange(_stores[key], noun, world.rank, world.world_size, entry, poller)
    finally:
        if port_file and world.rank == 0:
            port_file.unlink(missing_ok=True)


def master_of(world: WorldInfo, method: InitMethod) -> tuple[str | None, int | None]:
    """After `meet`, an address and a port at which a rendezvous of torch's own would succeed."""
    store = _stores[os.getpid(), world, method]
    if world.world_size == 1 or method.file or (world.master_addr and world.master_port):
        return world.master_addr, world.master_port
    tcp: Any = store
    return tcp.host if on_one_host(world) else world.master_addr, tcp.port


def _needs_port_file(world: WorldInfo) -> bool:
    if os.environ.get("MASTER_PORT", "").strip():
        return False
    if world.launcher in ("torchrun", "lightning"):
        # These may have been started by hand, from parents that have nothing in common.
        return on_one_host(world) and world.master_addr is None
    return on_one_host(world)


def _open_by_file(world: WorldInfo, port_file: Path, poller: Poller) -> Store:
    """Rank 0 takes a free port and leaves its number in a file, so jobs cannot collide.

    It prefers the launcher's port, if there is one, since each task may have a /tmp of its own.
    """
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    known, job = world.master_port, f"dist_launch/job/{port_file.name}"

    def published() -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int(port_file.read_text())
        if known:
            with suppress(OSError, RuntimeError):  # nothing listens there, or another program does
                socket.create_connection((LOOPBACK, known), timeout=5).close()
                if TCPStore(LOOPBACK, known, timeout=timedelta(seconds=5)).check([job]):
                    return known
        return None

    if world.rank != 0:
        return connect_store(LOOPBACK, published, poller)
    try:
        listener = listen(LOOPBACK, known or 0)
    except LaunchError:
        listener = listen(LOOPBACK, 0)
    port_file.write_text(str(listener.getsockname()[1]))
    store = host_store(listener, LOOPBACK)
    store.set(job, "")
    return store


def _open_by_address(world: WorldInfo, poller: Poller) -> Store:
    address = world.master_addr
    if on_one_host(world) and not has_agent(world):
        address = address if address and is_loopback(address) else LOOPBACK
    if address is None:
        hint = {"openmpi": "mpirun -x MASTER_ADDR=HOST", "mpich": "mpiexec -genv MASTER_ADDR HOST"}
        raise LaunchError(
            f"The {world.world_size} ranks may be on several hosts, and launcher "
            f"{world.launcher!r} does not say which has rank 0. Set MASTER_ADDR to that host, and "
            "if you like MASTER_PORT, for every rank"
            + (f": {hint[world.launcher]}" if world.launcher in hint else ".")
        )
    # Below the ephemeral range, and different for two jobs that share a master.
    job = job_ids(world)
    port = world.master_port or (20000 + int(_digest(job), 16) % 9000 if job else DEFAULT_PORT)
    if world.rank != 0 or has_agent(world) or _is_serving(port):
        return connect_store(address, lambda: port, poller)
    return host_store_at(address, port)


def _is_serving(port: int) -> bool:
    """Whether this process has a store there already, from a rendezvous of torch's own."""
    sockets = psutil.Process().net_connections("tcp")
    return any(s.status == psutil.CONN_LISTEN and s.laddr[1:2] == (port,) for s in sockets)


def host_store_at(address: str, port: int) -> Store:
    """Host a store: on loopback alone if ``address`` is that, and else for other hosts too."""
    local = resolve(address) if is_loopback(address) else None
    return host_store(listen(local, port), local or LOOPBACK)


def _job_name(world: WorldInfo) -> str:
    job = job_ids(world, on_this_host=True) or _launcher_pid(world)
    return _digest(socket.gethostname(), world.world_size, job)


def _launcher_pid(world: WorldInfo) -> tuple[int, ...]:
    """The launcher's process: the nearest ancestor that is not a wrapper around this rank."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error, WorldError):
            # A wrapper may export further facts, which its own first variables then lack.
            its = detect(ancestor.environ())
            if (its.rank, its.world_size) == (world.rank, world.world_size):
                continue
        return (ancestor.pid,)
    return ()


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _private_directory() -> Path:
    path = Path(tempfile.gettempdir(), f"dist-launch-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise LaunchError(
            f"{path} is not a directory that only you can write to, so the ranks cannot meet "
            "there. Remove it, or set TMPDIR or MASTER_PORT."
        )
    return path
