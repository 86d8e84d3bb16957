"""Joining the job that started this process."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING

from dist_world import WorldInfo, detect, get_world_info, timeout_seconds

from . import _accelerators, _devices, _master, _network, _teardown
from ._errors import LaunchError
from ._store import Patience, new_store, wait_for_count

if TYPE_CHECKING:
    import torch

    from ._store import Store

JOIN_TIMEOUT = 1800.0  # as long as init_process_group waits
_LONGEST = 10 * 365 * 86400.0  # more overflows the backends' clocks

_Identity = tuple[int, object]
_current: tuple[Job, _Identity] | None = None  # the job that we made, and its group's identity


class Job:
    """This process's part in a job, as `init` returns it.

    Leaving it as a context manager destroys the group, if that call of `init` created it.

    Attributes:
        device: Where this rank's model and data belong.
        world: This process's rank, and the rest of its place in the job.
    """

    def __init__(
        self, device: torch.device, world: WorldInfo, _leave: Callable[[bool], None] | None = None
    ) -> None:
        self.device = device
        self.world = world
        self._leave = _leave

    def __repr__(self) -> str:
        return f"Job(device={self.device!r}, world={self.world!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and (self.device, self.world) == (other.device, other.world)

    def __hash__(self) -> int:
        return hash((self.device, self.world))

    def __reduce__(self) -> tuple[type[Job], tuple[torch.device, WorldInfo]]:
        return Job, (self.device, self.world)

    def __enter__(self) -> Job:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._leave:
            self._leave(is_failure(error))


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def uncaught() -> BaseException | None:
    """The exception that is ending this process, for exit handlers."""
    return getattr(sys, "last_value", None)


def init(
    backend: str | None = None,
    *,
    timeout: float | timedelta | None = None,
    device: str | torch.device | None = None,
) -> Job:
    """Join the job that started this process, or make a world of one.

    Initialises the default process group and selects this rank's GPU, under plain ``python``,
    torchrun, ``dist-launch``, ``mpirun`` or ``srun``. If a group is live already, it is described
    and left alone. A group made here ends with the ``with`` block, or else with the process.

    Args:
        backend: A backend of torch's. The default is the device's own, such as NCCL, with Gloo for
            CPU tensors, if every rank has a device to itself, and else Gloo. Without ``device``,
            ``"gloo"`` keeps the job on the CPU.
        timeout: How long to wait for the other ranks, here and in each collective. The default is
            torch's.
        device: A type such as ``"cuda"``, ``"xpu"``, ``"mps"`` or ``"cpu"``, of which each rank
            gets that of its local rank, or one device, such as ``"cuda:1"``. The default is this
            machine's accelerator if torch has a backend for it, which rules out MPS.

    Example:
        >>> with init() as job:
        ...     model = torch.nn.Linear(8, 2).to(job.device)
    """
    import torch.distributed as dist

    _devices.check_backend(backend)
    wanted = _devices.parse(device)
    seconds = timeout_seconds(timeout)
    if seconds == 0:
        raise ValueError("timeout=0 leaves no time to meet. Pass a longer one, or None.")
    if not dist.is_available():
        raise LaunchError("This build of torch has no torch.distributed. Install one that has.")
    if not dist.is_initialized():
        return join(backend, seconds, wanted)
    live = str(dist.get_backend_config()).lower()
    if backend and not all(part.split(":")[-1] in live for part in backend.lower().split(",")):
        raise LaunchError(
            f"init({backend!r}) found a live group with the backend {live!r}. Leave out the "
            "backend to use that group, or destroy it first."
        )
    if _current and _current[1] == _identity():
        own = _current[0].device
        if wanted is None or (wanted.type == own.type and wanted.index in (None, own.index)):
            return Job(own, _current[0].world)
    world = get_world_info()
    return Job(_devices.of_live_group(live, wanted, world), world)


def join(
    backend: str | None,
    seconds: float | None,
    wanted: torch.device | None = None,
    *,
    at_exit: bool = True,
) -> Job:
    """Create the default group."""
    import torch
    import torch.distributed as dist

    global _current
    world = detect(os.environ)
    backend = backend.lower() if backend else None
    for part in backend.split(",") if backend else ():
        if part.split(":")[-1] not in dist.Backend.backend_list:
            raise ValueError(f"{part!r} is not a backend. Pass 'gloo', 'nccl' or None.")
    seat = _devices.take_seat(backend, wanted, world, master_view(world))
    limit = seconds or JOIN_TIMEOUT
    room, seats = _master.meet(world, "rank", seat, Patience(limit))
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    backend, index = _devices.choose(seats, world.rank, backend, may_share=may_share)
    device = torch.device("cpu") if index is None else torch.device(seat["kind"], index)
    if index is not None:
        _accelerators.select(device.type, index)
    on_devices = _devices.needs_own_devices(backend)
    added = choose_interface(seat["master"], [other["master"] for other in seats])
    group_timeout = timedelta(seconds=min(seconds, _LONGEST)) if seconds else None
    room.set_timeout(group_timeout or timedelta(seconds=JOIN_TIMEOUT))
    try:
        dist.init_process_group(
            backend,
            store=new_store("PrefixStore", "group", room),
            rank=world.rank,
            world_size=world.world_size,
            timeout=group_timeout,
            device_id=device if on_devices else None,
        )
    except BaseException:
        _unset(added)
        raise
    # A rank that ran ahead and exited would break the connections of those still making them.
    room.add("joined", 1)
    wait_for_count(room, "joined", world.world_size, limit)

    identity = _identity()
    job = Job(device, world, functools.partial(_leave, identity, room, world, on_devices, added))
    _current = job, identity
    atexit.unregister(_at_exit)
    if at_exit:
        atexit.register(_at_exit)
    return job


def master_view(world: WorldInfo) -> str | None:
    """The master's address as this host resolves it, unless the job has only this host."""
    if world.master_addr is None or _master.on_one_host(world):
        return None
    return _network.resolve(world.master_addr)


def choose_interface(own_view: str | None, views: list[str | None]) -> list[str]:
    """Set the interface variables that the user has not, and return their names.

    They must stay set while the job runs, since every new group reads them again.
    """
    chosen = os.environ.get("GLOO_SOCKET_IFNAME")
    variables = (
        {"TP_SOCKET_IFNAME": chosen.split(",")[0]}
        if chosen
        else _network.interface_variables(own_view, views)
    )
    added = {name: value for name, value in variables.items() if not os.environ.get(name)}
    os.environ.update(added)
    return list(added)


def _unset(names: list[str]) -> None:
    for name in names:
        os.environ.pop(name, None)


def _identity() -> _Identity:
    """Tells the live default group from any other, without keeping it alive."""
    import torch.distributed as dist

    return os.getpid(), weakref.ref(dist.group.WORLD) if dist.is_initialized() else None


def _leave(
    identity: _Identity,
    room: Store,
    world: WorldInfo,
    on_devices: bool,
    added: list[str],
    failed: bool,
) -> None:
    global _current
    if not _current or _current[1] is not identity or identity[0] != os.getpid():
        return  # left already, or this is a forked child
    _current = None
    if _identity() == identity:  # else the user has destroyed it, and may have made another
        _teardown.destroy_groups(failed=failed, on_devices=on_devices)
    _unset(added)
    if failed or _master.has_agent():
        return
    # The store goes with rank 0, and slower ranks may yet have to read what it left there.
    with suppress(RuntimeError):
        room.add("left", 1)
    if world.rank == 0:
        wait_for_count(room, "left", world.world_size, _teardown.PATIENCE)


def _at_exit() -> None:
    if _current:
        _current[0].__exit__(None, uncaught(), None)
    _teardown.abandon_groups()
