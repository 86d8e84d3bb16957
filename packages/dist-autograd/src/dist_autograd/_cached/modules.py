"""Those among an encoder's modules that chunks affect."""

import functools
import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from dist_collectives import ArgumentError

from .._internals import BatchNorm


def devices_of(modules: Sequence[nn.Module], inputs: Sequence[Tensor]) -> set[torch.device]:
    """Where the encoder may compute."""
    devices = {torch.device("cpu"), *[x.device for x in inputs]}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    for module in modules:
        devices.update(x.device for x in module.parameters(recurse=False))
        if isinstance(module, nn.DataParallel) and module.device_ids:
            devices.update(torch.device(module.src_device_obj.type, i) for i in module.device_ids)
    return devices


def require_initialised(modules: Sequence[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            raise ArgumentError(
                f"The encoder's {type(module).__name__} has no parameters yet, so its first "
                "forward cannot be repeated. Call the encoder once before."
            )


def _uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and (module.training or module.running_mean is None)


def first_that_communicates(modules: Sequence[nn.Module]) -> str | None:
    """The kind of a module that all ranks must call equally often. Names cover other libraries."""
    for module in modules:
        names = {cls.__name__ for cls in type(module).__mro__}
        if names & {"FSDPModule", "FullyShardedDataParallel"}:
            return "FSDP"
        if "SyncBatchNorm" in names and _uses_batch_statistics(module):
            return "SyncBatchNorm"
    return None


def warn_of_batch_norm(modules: Sequence[nn.Module]) -> None:
    if any(map(_uses_batch_statistics, modules)):
        _warn_once()


@functools.cache
def _warn_once() -> None:
    logging.getLogger("dist_autograd").warning(
        "cached_backward: batch norm normalises each chunk separately, and updates its running "
        "statistics once for each. For gradients that do not depend on chunk_size, put it in "
        "eval mode or use LayerNorm or GroupNorm."
    )


def has_state(module: nn.Module) -> bool:
    return any(True for _ in (*module.parameters(), *module.buffers()))


@functools.cache
def warn_of_a_miss(kind: str) -> None:
    logging.getLogger("dist_autograd").warning(
        "cached_backward: the encoder runs a %s that it was not known to run. Name it in modules=.",
        kind,
    )
