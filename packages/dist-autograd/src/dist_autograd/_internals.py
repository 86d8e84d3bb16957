"""Every private torch name that this package needs."""

from collections.abc import Callable
from typing import Any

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


def ddp_parameters(ddp: Any) -> list[torch.Tensor]:
    """Those that it reduces."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def ddp_forward_without_module(ddp: Any, output: Any) -> Any:
    """All that DDP does around a forward, as if its module had returned `output`."""
    ddp._pre_forward(None)
    return ddp._post_forward(output)


def ddp_require_reduced(ddp: Any) -> None:
    ddp._check_reducer_finalized()


def ddp_option_that_ignores_no_sync(ddp: Any) -> str | None:
    options = {
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        "mixed_precision": ddp.mixed_precision,
        "join()": ddp._join_config.enable,
    }
    return next((name for name, is_set in options.items() if is_set), None)


def ddp_has_yet_to_record_its_graph(ddp: Any) -> bool:
    return bool(ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued)
