"""A store that rank 0 hosts for a job on one host, whose launcher has none.

It listens on an abstract Unix socket, which goes with its process, so nothing of it can be stale.
"""

from __future__ import annotations

import hashlib
import os
import socket
import struct
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from dist_world import DistributedError, WorldInfo

from ._wire import Client, Server

# Variables that are equal within a job and differ between jobs.
_JOB_VARIABLES = {
    "slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    "openmpi": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"),
    "flux": ("FLUX_JOB_ID", "FLUX_URI"),
    "pals": ("PALS_APID",),
    "submitit": ("SUBMITIT_LOCAL_JOB_ID",),
}
# These name no job, but one process starts a host's ranks, and it lacks this variable.
_RANK_VARIABLES = {"mpich": "MPI_LOCALRANKID", "mvapich": "MV2_COMM_WORLD_LOCAL_RANK"}


def socket_name(world: WorldInfo) -> str | None:
    """A name that only this job's ranks arrive at, or None if they cannot meet in this way."""
    launcher, addr = world.launcher or "", world.master_addr or ""
    one_host = world.num_nodes == 1 or world.local_world_size == world.world_size
    job: list[object] = []
    if sys.platform != "linux":
        return None
    if launcher in _RANK_VARIABLES:
        job += _launcher_process(_RANK_VARIABLES[launcher])
    else:
        job += filter(None, map(os.environ.get, _JOB_VARIABLES.get(launcher, ())))
    if launcher in ("torchrun", "lightning"):  # started by hand
        one_host |= addr in ("localhost", "::1") or addr.startswith("127.")
    if not job and world.master_port:
        job += addr, world.master_port
    if not job or not one_host:
        return None
    facts = repr((os.getuid(), world.world_size, job))
    return f"\0dist_rankzero-{hashlib.sha256(facts.encode()).hexdigest()[:32]}"


def _launcher_process(variable: str) -> list[int]:
    """The nearest parent that is not a wrapper around this rank, if it is in sight."""
    pid = os.getppid()
    with suppress(OSError):
        while f"\0{variable}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return [pid] if pid else []


def host(name: str) -> None:
    """Serve for as long as this process lives."""
    listener, server = socket.socket(socket.AF_UNIX), Server()
    try:
        listener.bind(name)
    except OSError as error:
        listener.close()
        raise DistributedError(
            f"Another process is rank 0 of this job already ({error}). In a process that a rank "
            "has started, use dist_world.standalone(). Give separate jobs their own MASTER_PORT."
        ) from None
    listener.settimeout(None)
    listener.listen(socket.SOMAXCONN)
    sockets = [listener]

    def accept() -> None:
        while True:
            client = listener.accept()[0]
            if _is_ours(client):
                sockets.append(client)
                threading.Thread(target=server.serve, args=(client,), daemon=True).start()
            else:
                client.close()

    def close_all() -> None:
        for each in sockets:
            each.close()

    # A forked child's copies would hide this process's end from the other ranks.
    os.register_at_fork(after_in_child=close_all)
    threading.Thread(target=accept, name="dist_rankzero store", daemon=True).start()


def connect(name: str, rank: int) -> Client | None:
    """The store, or None if this program's rank 0 does not serve yet."""
    with ExitStack() as stack, suppress(ConnectionError):
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.connect(name)
        if not _is_ours(server):
            raise DistributedError(
                "Another user's process holds the socket on which this job's ranks meet. "
                "Initialise the process group before this call."
            )
        client = Client(server)
        # If this rank has been there before, that was in the job script's previous program.
        if client.add(f"claims/{rank}", 1) == 1:
            stack.pop_all()
            return client
    return None


def _is_ours(peer: socket.socket) -> bool:
    """Any user can reach an abstract socket, and what comes through it is unpickled."""
    layout = struct.Struct("iII")
    _, user, _ = layout.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return bool(user == os.geteuid())
