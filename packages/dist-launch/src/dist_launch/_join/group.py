"""Creating the default process group, and destroying it again."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import weakref
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from dist_world import WorldInfo, detect, get_world_info, timeout_seconds

from .._errors import LaunchError, being_handled, is_lost_peer, translate_timeouts, uncaught
from .._job import Job
from .._watch.report import name_ranks
from .._watch.watcher import ensure_watching
from . import accelerators, devices, network, rendezvous, teardown, variables
from .init_method import InitMethod, parse

if TYPE_CHECKING:
    import torch

JOIN_TIMEOUT = 1800.0  # as long as init_process_group waits
_LONGEST = 10 * 365 * 86400.0  # more overflows the backends' clocks

_Identity = tuple[int, object]
_current: tuple[Job, _Identity] | None = None  # the job that we made, and its group's identity
_exported: variables.Undo = {}  # for that group


def init(
    backend: str | None = None,
    *,
    timeout: float | timedelta | None = None,
    device: str | torch.device | None = None,
    init_method: str | None = None,
) -> Job:
    """Join the job that started this process, or make a world of one.

    Initialises the default process group and selects this rank's GPU, under plain ``python``,
    torchrun, ``dist-launch``, ``mpirun`` or ``srun``. If a group is live already, it is described
    and left alone. A group made here ends with the ``with`` block, or else with the process.
    Under SLURM and MPI, torchrun's variables such as ``LOCAL_RANK`` are set until the group ends.

    Args:
        backend: A backend of torch's. The default is the device's own, such as NCCL, with Gloo for
            CPU tensors, if every rank has a device to itself, and else Gloo. Without ``device``,
            ``"gloo"`` keeps the job on the CPU.
        timeout: How long to wait for the other ranks: here, in each collective, and at the end for
            calls that are still queued. The default is torch's.
        device: One device, such as ``"cuda:1"``, or a type such as ``"cuda"``, ``"xpu"``, ``"mps"``
            or ``"cpu"``. With a type, each rank picks a device by its local rank. The default is
            this machine's accelerator if torch has a backend for it, which rules out MPS.
        init_method: Where the ranks meet, as torch's URL: ``"tcp://HOST:PORT"``, ``"file:///PATH"``
            or the default, ``"env://"``. Without a launcher, add ``?rank=R&world_size=N``.

    Examples:
        >>> with init(device="cpu") as job:
        ...     print(job.world.rank, "of", job.world.world_size, "on", job.device)
        rank 0: 0 of 2 on cpu
        rank 1: 1 of 2 on cpu
    """
    import torch.distributed as dist

    devices.check_backend(backend)
    wanted = devices.parse(device)
    method = parse(init_method)
    seconds = timeout_seconds(timeout)
    if seconds == 0:
        raise ValueError("timeout=0 leaves no time to meet. Pass a longer one, or None.")
    if not dist.is_available():
        raise LaunchError("This build of torch has no torch.distributed. Install one that has.")
    if not dist.is_initialized():
        return join(backend, seconds, wanted, method)
    live = str(dist.get_backend_config()).lower()
    if backend and not all(part.split(":")[-1] in live for part in backend.lower().split(",")):
        raise LaunchError(
            f"init({backend!r}) found a live group with the backend {live!r}. Leave out the "
            "backend to use that group, or destroy it first."
        )
    ensure_watching(dist.get_world_size())
    if _current and _current[1] == _identity():
        own = _current[0].device
        if wanted is None or (wanted.type == own.type and wanted.index in (None, own.index)):
            return Job(own, _current[0].world)
    world = get_world_info()
    return Job(devices.of_live_group(live, wanted, world), world)


def join(
    backend: str | None,
    seconds: float | None,
    wanted: torch.device | None = None,
    method: InitMethod = InitMethod(),  # noqa: B008 - it is frozen
    *,
    at_exit: bool = True,
) -> Job:
    """Create the default group."""
    import torch
    import torch.distributed as dist

    global _current
    variables.restore(_exported)  # of a group that the program has destroyed by itself
    world = method.applied_to(detect(os.environ))
    backend = backend.lower() if backend else None
    for part in backend.split(",") if backend else ():
        if not accelerators.is_known(part.split(":")[-1]):
            raise ValueError(f"{part!r} is not a backend. Pass 'gloo', 'nccl' or None.")
    ensure_watching(world.world_size)
    info = devices.describe_rank(backend, wanted, world, master_ip(world))
    limit = seconds or JOIN_TIMEOUT
    with translate_timeouts():
        meeting, infos = rendezvous.meet(world, "rank", info, rendezvous.Poller(limit), method)
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    backend, index = devices.choose(infos, world.rank, backend, may_share=may_share)
    device = torch.device("cpu") if index is None else torch.device(info["kind"], index)
    if index is not None:
        accelerators.select(device.type, index)
    on_devices = devices.needs_own_devices(backend)
    _exported.update(choose_interface(info["master"], [other["master"] for other in infos]))
    _exported.update(variables.export(variables.as_torchrun(world, infos, method)))
    _exported.update(variables.export(variables.for_this_torch()))
    group_timeout = timedelta(seconds=min(seconds, _LONGEST)) if seconds else None
    meeting.set_timeout(group_timeout or timedelta(seconds=JOIN_TIMEOUT))
    try:
        with translate_timeouts():
            dist.init_process_group(
                backend,
                store=dist.PrefixStore("group", meeting),  # type: ignore[attr-defined]
                rank=world.rank,
                world_size=world.world_size,
                timeout=group_timeout,
                device_id=device if devices.may_bind(backend) else None,
            )
    except BaseException:
        variables.restore(_exported)
        raise
    # A rank that ran ahead and exited would break the connections of those still making them.
    meeting.add("joined", 1)
    rendezvous.wait_for_count(meeting, "joined", world.world_size, limit)

    identity = _identity()
    store_stays = bool(method.file) or rendezvous.has_agent(world)
    leave = functools.partial(_leave, identity, meeting, world, on_devices, store_stays)
    job = Job(
        device, method.applied_to(replace(detect(os.environ), launcher=world.launcher)), leave
    )
    _current = job, identity
    atexit.unregister(_at_exit)
    if at_exit:
        atexit.register(_at_exit)
    return job


def master_ip(world: WorldInfo) -> str | None:
    """The master's address as this host resolves it, unless the job has only this host."""
    if world.master_addr is None or rendezvous.on_one_host(world):
        return None
    return network.resolve(world.master_addr)


def choose_interface(own_ip: str | None, ips: list[str | None]) -> variables.Undo:
    """Set the interface variables that the user has not.

    They must stay set while the job runs, since every new group reads them again.
    """
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        wanted = {"TP_SOCKET_IFNAME": chosen.split(",")[0]}
    else:
        wanted = network.interface_variables(own_ip, ips)
    return variables.export({k: value for k, value in wanted.items() if not os.environ.get(k)})


def _identity() -> _Identity:
    """Tells the live default group from any other, without keeping it alive."""
    import torch.distributed as dist

    return os.getpid(), weakref.ref(dist.group.WORLD) if dist.is_initialized() else None


def _leave(
    identity: _Identity,
    meeting: rendezvous.Store,
    world: WorldInfo,
    on_devices: bool,
    store_stays: bool,
    failed: bool,
) -> None:
    global _current
    if not _current or _current[1] is not identity or identity[0] != os.getpid():
        return  # left already, or this is a forked child
    _current = None
    if world.world_size > 1 and (not failed or store_stays):
        error = being_handled()
        teardown.run_with_timeout(lambda: _note_or_name_finished(meeting, world, failed, error), 2)
    if _identity() == identity:  # else the user has destroyed it, and may have made another
        if not failed:
            teardown.finish_queued_work(lambda: _have_all_finished(meeting, world))
        teardown.destroy_groups(failed=failed, on_devices=on_devices)
    variables.restore(_exported)
    if failed or store_stays:
        return
    # The store goes with rank 0, and slower ranks may yet have to read what it left there.
    with suppress(RuntimeError):
        meeting.add("left", 1)
    if world.rank == 0:
        rendezvous.wait_for_count(meeting, "left", world.world_size, teardown.TIMEOUT)


def _note_or_name_finished(
    meeting: Any, world: WorldInfo, failed: bool, error: BaseException | None
) -> None:
    """Gloo's error for a rank that finished too early has only that rank's port."""
    with suppress(Exception):
        if not failed:
            meeting.append("finished", f"{world.rank} ")
            meeting.check(["finished"])  # so it is there before this rank hangs up
        elif error is not None and is_lost_peer(error) and meeting.check(["finished"]):
            finished = name_ranks(map(int, meeting.get("finished").split()))
            sys.stderr.write(
                f"dist-launch: {finished} had finished while rank {world.rank} was still in a "
                "collective. Make every rank run the same steps and collectives.\n"
            )


def _have_all_finished(meeting: rendezvous.Store, world: WorldInfo) -> bool:
    with suppress(RuntimeError):  # the store goes with rank 0
        finished = meeting.get("finished") if meeting.check(["finished"]) else b""
        return len(finished.split()) == world.world_size
    return False


def _at_exit() -> None:
    if _current:
        _current[0].__exit__(None, uncaught(), None)
    teardown.leak_groups()
