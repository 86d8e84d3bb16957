"""Which device and which backend each rank gets."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import TypedDict

from ._errors import LaunchError


class Seat(TypedDict):
    """What a rank tells the others about itself."""

    host: str
    local_rank: int | None
    gpus: list[str]  # the identities of those that it can see
    master: str | None  # the master's address, as it resolves it


def check_backend(backend: str | None) -> None:
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend={backend!r} is not a name. Pass 'gloo', 'nccl' or None.")


def count_gpus(overrides: Mapping[str, str]) -> int:
    """How many GPUs a process sees that has these variables too."""
    if any(name.endswith("_VISIBLE_DEVICES") for name in overrides):
        command = [
            sys.executable,
            "-Wignore",
            "-c",
            "import torch;print(torch.cuda.device_count())",
        ]
        return int(subprocess.check_output(command, env={**os.environ, **overrides}).split()[-1])
    import torch

    return torch.cuda.device_count()


def visible_gpus(backend: str | None) -> list[str]:
    import torch

    wanted = backend is None or "nccl" in backend or "cuda" in backend
    if not (wanted and torch.cuda.is_available()):
        return []
    return [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]


def choose(
    seats: Sequence[Seat], rank: int, backend: str | None, *, nccl: bool, may_share: bool = False
) -> tuple[str, int | None]:
    """This rank's backend and GPU index. Every rank sees all seats, so they agree on the backend.

    GPUs are compared by identity, as SLURM may show each task a different GPU as number 0.
    """
    indices: list[int | None] = []
    users: dict[tuple[str, str], list[int]] = {}
    counts: dict[str, int] = {}
    for member, seat in enumerate(seats):
        host, gpus = seat["host"], seat["gpus"]
        counts[host] = counts.get(host, 0) + 1
        local_rank = counts[host] - 1 if seat["local_rank"] is None else seat["local_rank"]
        indices.append(local_rank % len(gpus) if gpus else None)
        if gpus:
            users.setdefault((host, gpus[local_rank % len(gpus)]), []).append(member)
    shared = next((members for members in users.values() if len(members) > 1), None)

    if not nccl:
        obstacle = "this build of torch has none"
    elif None in indices:
        obstacle = f"rank {indices.index(None)} sees no GPU"
    elif shared and not may_share:
        obstacle = f"ranks {shared} would share a GPU"
    else:
        # With Gloo beside NCCL, CPU tensors travel too, and without a wait for the device.
        return backend or "cpu:gloo,cuda:nccl", indices[rank]
    if backend and "nccl" in backend:
        raise LaunchError(
            f"Cannot use NCCL: {obstacle}. Start one rank per GPU on a CUDA build of torch, or "
            "leave out the backend to fall back on Gloo."
        )
    return backend or "gloo", indices[rank]
