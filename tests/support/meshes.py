"""Tests on meshes of four ranks, on CPUs and on GPUs."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import simulated_gpus
from dist_launch._run.caller import preload
from routes import gpu_marks

if simulated_gpus.ACTIVE or not torch.cuda.device_count():
    preload(["torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"])

needs_fsdp2 = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP2 on the CPU"
)


def on_a_grid(test):
    """Like `ranks(4)`. The body gets `kind`, the type of its device."""
    on_gpus = [pytest.mark.ranks(4, backend="cpu:gloo,cuda:nccl")]
    cases = [
        pytest.param("cpu", marks=pytest.mark.ranks(4, backend="gloo")),
        pytest.param("cuda", marks=on_gpus + gpu_marks(1 if simulated_gpus.ACTIVE else 4)),
    ]
    test = pytest.mark.usefixtures("four_simulated_gpus")(test)
    return pytest.mark.parametrize("kind", cases)(test)


def mesh_of(kind="cpu", **sizes):
    return init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
