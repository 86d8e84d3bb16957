"""The private torch names that this package needs, each looked up when it is used."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard

import torch
from torch.autograd import forward_ad


def is_batch_norm(module: object) -> TypeGuard[Any]:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def transforms_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def may_have_compiled() -> bool:
    return "torch._dynamo" in sys.modules


def compiled_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """What `torch.compile` was given, if it returned `module`. This does not import Dynamo."""
    return dict(module.named_children()).get("_orig_mod")


def ddp_parameters(ddp: Any) -> list[torch.Tensor]:
    """Those that it reduces."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def ddp_left_out(ddp: Any) -> list[torch.Tensor]:
    """Its parameters that it does not reduce, though nobody has told it to ignore them."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets() if hasattr(ddp, "reducer") else ()
    known = {*ddp._delay_all_reduce_params, *(p for each in buckets for p in each.parameters())}
    named = ddp.module.named_parameters()
    return [p for name, p in named if p not in known and name not in ddp.parameters_to_ignore]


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


def is_under_fsdp(modules: Iterable[torch.nn.Module]) -> bool:
    """A program that has not imported FSDP has none, and importing it takes long."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return any(isinstance(module, kinds) for module in modules)


def fsdp2_states(modules: Iterable[torch.nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded: list[Any] = [m for m in modules if fsdp and isinstance(m, fsdp.FSDPModule)]
    return list(dict.fromkeys(module._get_fsdp_state() for module in sharded))


def fsdp2_groups(state: Any) -> list[Any]:
    """The objects whose `reduce_grads` says whether a backward reduces. Old versions have one."""
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def fsdp2_finish_backward(states: Iterable[Any]) -> None:
    """Reduce what earlier backwards have left, once for each model that has run."""
    roots = {id(s._state_ctx): s for s in states if s._is_root is not None}.values()

    def queue(_: torch.Tensor) -> None:
        for state in roots:
            state._register_root_post_backward_final_callback()

    # FSDP2 does this at the end of a backward, so it gets an empty one.
    start = torch.zeros((), device="cpu", requires_grad=True)
    start.register_hook(queue)  # type: ignore[no-untyped-call]
    torch.autograd.backward(start)


def is_flat_shard(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def norm_of_each(
    tensors: list[torch.Tensor], order: float, dtype: torch.dtype | None
) -> Sequence[torch.Tensor]:
    return torch._foreach_norm(tensors, order, dtype=dtype)


def multiply_each_(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def global_forward_pre_hooks() -> dict[int, Callable[..., Any]]:
    return torch.nn.modules.module._global_forward_pre_hooks
