"""Every private or version-dependent torch name that this package needs."""

from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import ProcessGroup, distributed_c10d

F = TypeVar("F", bound=Callable[..., Any])


def registered_store(group: ProcessGroup) -> Store | None:
    """The group's store, or None once it is destroyed: torch drops this object at that moment."""
    entry = distributed_c10d._world.pg_map.get(group)
    return None if entry is None else entry[1]


def backend_for(group: ProcessGroup, device_type: str) -> Any:
    return group._get_backend(torch.device(device_type))


def own_timeout(group: ProcessGroup, device_type: str) -> float:
    """The group's timeout in seconds. Third-party backends may not tell."""
    try:
        return float(backend_for(group, device_type).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return dist.default_pg_timeout.total_seconds()


def group_named(name: Any) -> ProcessGroup:
    return _resolve_process_group(name)


def renamed(name: str, before_2_13: str) -> Callable[..., Any]:
    """A function of torch.distributed whose old name warns on new versions."""
    function: Callable[..., Any] = getattr(dist, name, None) or getattr(dist, before_2_13)
    return function


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def starts_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def checkpoint_of(frame: FrameType) -> tuple[object, bool] | None:
    """If `frame` runs a checkpointed function: the checkpoint, and if this is the repeat."""
    name = frame.f_code.co_name
    state = None
    if name in ("forward", "backward") and frame.f_code.co_varnames[:1] == ("ctx",):
        state = frame.f_locals.get("ctx")  # a reentrant one, such as torch's or DeepSpeed's
    elif frame.f_globals.get("__name__") == "torch.utils.checkpoint":
        if name == "unpack_hook":
            state = frame.f_locals.get("frame")
        elif steps := getattr(frame.f_locals.get("gen"), "gi_frame", None):
            state = steps.f_locals.get("new_frame")
    if "Checkpoint" not in type(state).__name__:
        return None
    return state, name in ("backward", "unpack_hook")
