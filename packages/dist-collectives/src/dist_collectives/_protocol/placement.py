"""Agree on which accelerator each rank of a group uses.

NCCL waits for ever for a rank that turns up on another device than before. A rank without a tensor
has only its current device to go by, which is 0 until the program chooses. So before the first
transfer the ranks compare their claims, and all refuse if one of them would be guessing.
"""

import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import dist_world

from .._errors import DeviceError, name_ranks
from .._transport.negotiation import host_identity
from .._values.spelling import digest

_CLAIM = struct.Struct("<8sh???")


class Claim(NamedTuple):
    """The device that a rank would use, and how it knows."""

    identity: bytes  # equal on ranks that mean the same physical device
    number: int  # the device's index in the rank's process
    is_guess: bool  # it is the current device only as any untouched process's is
    is_current: bool  # the program works on its current device
    follows_local_rank: bool


def claim(device: torch.device) -> bytes:
    """This rank's claim to `device`, or to the current one if that has no index."""
    module = torch.get_device_module(device.type)
    current, count = module.current_device(), module.device_count()
    number = current if device.index is None else device.index
    with dist_world.standalone(False):
        world = dist_world.get_world_info()
    local_rank = world.rank if world.local_rank is None else world.local_rank
    is_guess = device.index is None and current == 0 and count > 1
    is_current, follows_local_rank = number == current, number == local_rank % count
    if is_guess and _has_memory_only_elsewhere(module, count):
        is_current = follows_local_rank = False
    identity = _identity(torch.device(device.type, number))
    return _CLAIM.pack(identity, number, is_guess, is_current, follows_local_rank)


def _has_memory_only_elsewhere(module: Any, count: int) -> bool:
    """Whether the program has put its tensors on other devices than 0."""
    try:
        first, *others = [module.memory_reserved(index) for index in range(count)]
    except (AttributeError, RuntimeError):  # not every accelerator counts its memory
        return False
    return not first and any(others)


def _identity(device: torch.device) -> bytes:
    properties = torch.get_device_module(device.type).get_device_properties(device.index)
    # An index alone means nothing, as SLURM may show each task a different GPU as number 0.
    name = str(getattr(properties, "uuid", os.urandom(8)))
    return digest((host_identity(), name))


def choose_devices(
    device_type: str, packets: Sequence[bytes], ranks: Sequence[int], is_whole_job: bool
) -> list[torch.device]:
    """Each rank's device. All ranks see the same claims, so all raise or none does."""
    claims = [Claim(*_CLAIM.unpack_from(packet)) for packet in packets]
    fix = (
        f"Call torch.{device_type}.set_device(local_rank) on each rank before its first "
        "collective, or pass device_id= to init_process_group, or use dist_launch.init()."
    )
    users: dict[bytes, list[int]] = {}
    for rank, each in zip(ranks, claims, strict=True):
        users.setdefault(each.identity, []).append(rank)
    sharing = max(users.values(), key=len)
    if len(sharing) > 1 and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        shared = torch.device(device_type, claims[ranks.index(sharing[0])].number)
        raise DeviceError(
            f"The group's backend needs a device for each rank, but {name_ranks(sharing)} would "
            f'use the same GPU, {shared}. With more ranks than GPUs, use the "gloo" backend. {fix}'
        )
    guessing = [rank for rank, each in zip(ranks, claims, strict=True) if each.is_guess]
    if guessing and not _guesses_hold(claims, is_whole_job):
        raise DeviceError(
            f"The device of {name_ranks(guessing)} is unknown: there is no tensor to show it, "
            f"and a wrong guess would hang. {fix}"
        )
    return [torch.device(device_type, each.number) for each in claims]


def _guesses_hold(claims: Sequence[Claim], is_whole_job: bool) -> bool:
    if all(each.follows_local_rank for each in claims):
        return True
    # Otherwise the program must be one that sets the current device. In the whole job, a program
    # that does not has shown itself by now, through two ranks on device 0.
    sets_device = is_whole_job or any(each.number for each in claims)
    return sets_device and all(each.is_current for each in claims)
