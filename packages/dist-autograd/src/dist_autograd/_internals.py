"""Every private torch name that this package needs."""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm

BatchNorm = _BatchNorm
transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def compiled_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """What `torch.compile` was given, if it returned `module`. This does not import Dynamo."""
    return dict(module.named_children()).get("_orig_mod")
