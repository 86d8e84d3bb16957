"""Creating the default process group, and destroying it again."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from dist_world import WorldInfo, detect, get_world_info, timeout_seconds

from .._errors import (
    LaunchError,
    being_handled,
    is_failure,
    is_lost_peer,
    translate_timeouts,
    uncaught,
)
from .._job import Job
from .._watch.report import name_ranks
from .._watch.watcher import ensure_watching
from . import devices, rendezvous, teardown, variables
from .rendezvous import JOIN_TIMEOUT, InitMethod

if TYPE_CHECKING:
    import torch

_LONGEST = 10 * 365 * 86400.0  # more overflows the backends' clocks

_current: _OwnGroup | None = None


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
    method = rendezvous.parse_init_method(init_method)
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
    if _current and _current.identity == _identity():
        own = _current.device
        if wanted is None or (wanted.type == own.type and wanted.index in (None, own.index)):
            return Job(own, _current.world)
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
    variables.restore()  # of a group that the program has destroyed by itself
    world = method.applied_to(detect(os.environ))
    backend = backend.lower() if backend else None
    for part in backend.split(",") if backend else ():
        if not devices.is_known_backend(part.split(":")[-1]):
            raise ValueError(f"{part!r} is not a backend. Pass 'gloo', 'nccl' or None.")
    ensure_watching(world.world_size)
    info = devices.describe_rank(backend, wanted, world, rendezvous.master_ip(world))
    limit = seconds or JOIN_TIMEOUT
    with translate_timeouts():
        meeting, infos = rendezvous.meet(world, "rank", info, rendezvous.Poller(limit), method)
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    backend, index = devices.choose(infos, world.rank, backend, may_share=may_share)
    device = torch.device("cpu") if index is None else torch.device(info["kind"], index)
    if index is not None:
        devices.select(device.type, index)
    variables.export(variables.for_interfaces(info["master"], [other["master"] for other in infos]))
    variables.export(variables.as_torchrun(world, infos, method))
    variables.export(variables.for_this_torch())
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
        variables.restore()
        raise
    # A rank that ran ahead and exited would break the connections of those still making them.
    meeting.add("joined", 1)
    rendezvous.wait_for_count(meeting, "joined", world.world_size, limit)

    _current = own = _OwnGroup(
        _identity(),
        device,
        method.applied_to(replace(detect(os.environ), launcher=world.launcher)),
        meeting,
        on_devices=devices.needs_own_devices(backend),
        store_stays=bool(method.file) or rendezvous.has_agent(world),
    )
    atexit.unregister(_at_exit)
    if at_exit:
        atexit.register(_at_exit)
    return Job(device, own.world, own.leave)


def _identity() -> tuple[int, object]:
    """Tells the live default group from any other, without keeping it alive."""
    import torch.distributed as dist

    return os.getpid(), weakref.ref(dist.group.WORLD) if dist.is_initialized() else None


@dataclass(frozen=True)
class _OwnGroup:
    """A default group that `join` has made."""

    identity: tuple[int, object]
    device: torch.device
    world: WorldInfo
    meeting: rendezvous.Store
    on_devices: bool
    store_stays: bool  # it outlives rank 0

    def leave(self, failed: bool) -> None:
        global _current
        if _current is not self or self.identity[0] != os.getpid():
            return  # left already, or this is a forked child
        _current = None
        if self.world.world_size > 1 and (not failed or self.store_stays):
            error = being_handled()
            teardown.run_with_timeout(lambda: self._note_or_name_finished(failed, error), 2)
        if _identity() == self.identity:  # else the user has destroyed it, or even made another
            if not failed:
                teardown.finish_queued_work(self._have_all_finished)
            teardown.destroy_groups(failed=failed, on_devices=self.on_devices)
        variables.restore()
        if failed or self.store_stays:
            return
        # The store goes with rank 0, and slower ranks may yet have to read what it left there.
        with suppress(RuntimeError):
            self.meeting.add("left", 1)
        if self.world.rank == 0:
            rendezvous.wait_for_count(self.meeting, "left", self.world.world_size, teardown.TIMEOUT)

    def _note_or_name_finished(self, failed: bool, error: BaseException | None) -> None:
        """Gloo's error for a rank that finished too early has only that rank's port."""
        meeting: Any = self.meeting
        with suppress(Exception):
            if not failed:
                meeting.append("finished", f"{self.world.rank} ")
                meeting.check(["finished"])  # so it is there before this rank hangs up
            elif error is not None and is_lost_peer(error) and (finished := self._finished()):
                sys.stderr.write(
                    f"dist-launch: {name_ranks(finished)} had finished while rank "
                    f"{self.world.rank} was still in a collective. Make every rank run the same "
                    "steps and collectives.\n"
                )

    def _finished(self) -> list[int]:
        with suppress(RuntimeError):  # the store goes with rank 0
            if self.meeting.check(["finished"]):
                return list(map(int, self.meeting.get("finished").split()))
        return []

    def _have_all_finished(self) -> bool:
        return len(self._finished()) == self.world.world_size


def _at_exit() -> None:
    if _current:
        _current.leave(is_failure(uncaught()))
    teardown.leak_groups()
