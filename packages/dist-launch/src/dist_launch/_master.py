"""Finding the store of the job that started this process."""

from __future__ import annotations

import hashlib
import os
import socket
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from dist_world import WorldError, WorldInfo, detect

from ._errors import LaunchError
from ._network import LOOPBACK, is_loopback, listen, resolve
from ._store import Patience, host_store, new_store, reach_store, roll_call

if TYPE_CHECKING:
    from ._store import Store

DEFAULT_PORT = 29500

# Variables that are equal within a job and differ between jobs.
_JOB_VARIABLES = {
    "openmpi": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"),
    "slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    "flux": ("FLUX_JOB_ID",),
    "pals": ("PALS_APID",),
}

# A store lasts as long as its process, so that the ranks find it again for a second meeting.
_stores: dict[tuple[int, WorldInfo], Store] = {}


def has_agent() -> bool:
    """Whether the launcher hosts the store, so that every rank is a client."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def on_one_host(world: WorldInfo) -> bool:
    return world.num_nodes == 1 or world.local_world_size == world.world_size


def meet(world: WorldInfo, noun: str, entry: object, patience: Patience) -> tuple[Store, list[Any]]:
    """Hold a roll call of the job's ranks in the job's store."""
    key = os.getpid(), world
    port_file = None
    try:
        if key not in _stores:
            if world.world_size == 1:
                _stores[key] = new_store("HashStore")
            elif _needs_port_file(world):
                port_file = _private_directory() / _job_name(world)
                _stores[key] = _open_by_file(world, port_file, patience)
            else:
                _stores[key] = _open_by_address(world, patience)
        return roll_call(_stores[key], noun, world.rank, world.world_size, entry, patience)
    finally:
        if port_file and world.rank == 0:
            port_file.unlink(missing_ok=True)


def _needs_port_file(world: WorldInfo) -> bool:
    if os.environ.get("MASTER_PORT", "").strip():
        return False
    if world.launcher in ("torchrun", "lightning"):
        # These may have been started by hand, from parents that have nothing in common.
        return on_one_host(world) and world.master_addr is None
    return on_one_host(world)


def _open_by_file(world: WorldInfo, port_file: Path, patience: Patience) -> Store:
    """Rank 0 takes any free port and leaves its number in a file, so jobs cannot collide."""

    def published() -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int(port_file.read_text())
        return None

    if world.rank != 0:
        return reach_store(LOOPBACK, published, patience)
    listener = listen(LOOPBACK, 0)
    port_file.write_text(str(listener.getsockname()[1]))
    return host_store(listener, LOOPBACK)


def _open_by_address(world: WorldInfo, patience: Patience) -> Store:
    address = world.master_addr
    if on_one_host(world) and not has_agent():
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
    job = _job_variables(world)
    port = world.master_port or (20000 + int(_digest(job), 16) % 9000 if job else DEFAULT_PORT)
    if world.rank != 0 or has_agent() or _is_serving(port):
        return reach_store(address, lambda: port, patience)
    return serve(address, port)


def _is_serving(port: int) -> bool:
    """Whether this process has a store there already, from a rendezvous of torch's own."""
    sockets = psutil.Process().net_connections("tcp")
    return any(s.status == psutil.CONN_LISTEN and s.laddr[1:2] == (port,) for s in sockets)


def serve(address: str, port: int) -> Store:
    """Host a store: on loopback alone if ``address`` is that, and else for other hosts too."""
    local = resolve(address) if is_loopback(address) else None
    return host_store(listen(local, port), local or LOOPBACK)


def _job_variables(world: WorldInfo) -> list[str]:
    names = _JOB_VARIABLES.get(world.launcher or "", ())
    return [os.environ[name] for name in names if os.environ.get(name)]


def _job_name(world: WorldInfo) -> str:
    return _digest(socket.gethostname(), world.world_size, _job_variables(world) or _starter(world))


def _starter(world: WorldInfo) -> tuple[int, ...]:
    """The launcher's process: the nearest ancestor that is not a wrapper around this rank."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error, WorldError):
            if detect(ancestor.environ()) == world:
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
