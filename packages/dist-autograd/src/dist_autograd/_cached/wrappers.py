"""Make DDP and FSDP2 reduce once around any number of forwards and backwards, or none.

DDP runs the chunks under `no_sync`. What it does around a forward happens in two steps that skip
the module: one before the chunks shares the buffers and rebuilds the buckets, and one after them
reduces. The latter reaches every parameter, so it does not matter which chunk used it, or whether
only the loss did.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.parallel import DistributedDataParallel

from dist_collectives import ArgumentError
from dist_collectives.operations import AllReduce, Pinned, Scope, eager, run

from .. import _internals
from .._forward_state import no_autocast
from .._nestings import tensors_in

DDP = DistributedDataParallel

# For each wrapper whose static graph we have recorded: what no rank used in our latest step.
_unused: "weakref.WeakKeyDictionary[DDP, set[Tensor]]" = weakref.WeakKeyDictionary()


def ddp_among(modules: Iterable[nn.Module]) -> list[DDP]:
    return [module for module in modules if isinstance(module, DDP)]


def require_supported(wrappers: Sequence[DDP]) -> None:
    for wrapper in wrappers:
        if option := _internals.ddp_option_that_ignores_no_sync(wrapper):
            raise ArgumentError(
                f"With {option}, DDP would communicate in every chunk. Use DDP without it."
            )


@contextlib.contextmanager
def fsdp2_reducing_once(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, gradients add up unsharded. Then those reduce whose modules were set to."""
    states = _internals.fsdp2_states(modules)
    reducing = [g for state in states for g in _internals.fsdp2_groups(state) if g.reduce_grads]
    try:
        for group in reducing:
            group.reduce_grads = False
        yield
    finally:
        for group in reducing:
            group.reduce_grads = True
    if reducing:
        _internals.fsdp2_finish_backward(states)


@contextlib.contextmanager
def ddp_reducing_once(wrappers: Sequence[DDP], scope: Scope) -> Iterator[None]:
    """Inside, the wrappers do not communicate. Then they reduce, unless under `no_sync`."""
    with contextlib.ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper.no_sync())
            if _internals.ddp_has_yet_to_record_its_graph(wrapper):
                # With static_graph, it counts backwards until its first reduction, even under
                # no_sync, and expects as many in every step. So let it count a single one.
                wrapper.require_backward_grad_sync = True
                _reduce(wrapper, _used_anywhere(wrapper, scope))
                wrapper.require_backward_grad_sync = False
                _unused[wrapper] = set()
                wrapper.register_forward_hook(_complete_plain_step)
            _internals.ddp_forward_without_module(wrapper, None)
        yield
    for wrapper in wrappers:
        if wrapper.require_backward_grad_sync and any(used := _used_anywhere(wrapper, scope)):
            _reduce(wrapper, used)
            if wrapper in _unused:
                _unused[wrapper] = {p for p in _internals.ddp_parameters(wrapper) if p.grad is None}


@eager
def _complete_plain_step(wrapper: DDP, _: object, output: object) -> None:
    """The static graph that we recorded has every parameter, and DDP would wait for them all."""
    outputs = [x for x in tensors_in(output) if x.requires_grad]
    if not (wrapper in _unused and wrapper.require_backward_grad_sync and outputs):
        return

    def begin(_: object) -> None:
        missing = dict.fromkeys(_internals.ddp_parameters(wrapper))

        def note(parameter: Tensor) -> None:
            missing.pop(parameter, None)

        def end() -> None:
            for hook in hooks:
                hook.remove()
            if missing:
                never_used = [p for p in missing if p.grad is None and p in _unused[wrapper]]
                with torch.enable_grad():
                    _zeros_for(wrapper, list(missing)).backward()  # type: ignore[no-untyped-call]
                for parameter in never_used:
                    parameter.grad = None

        hooks = [p.register_post_accumulate_grad_hook(note) for p in missing]  # type: ignore[no-untyped-call]
        _internals.after_backward(end)

    torch.autograd.graph.register_multi_grad_hook(outputs, begin, mode="any")


def _used_anywhere(wrapper: DDP, scope: Scope) -> list[bool]:
    """Whether each parameter has a gradient on any of the wrapper's ranks."""
    here = [parameter.grad is not None for parameter in _internals.ddp_parameters(wrapper)]
    group = wrapper.process_group
    scope = scope._replace(group=Pinned(group, group.rank(), group.size()))
    mask = torch.tensor(here, dtype=torch.uint8, device="cpu")
    return list(map(bool, run(AllReduce("max"), mask, scope).result.tolist()))


def _reduce(wrapper: DDP, used: Sequence[bool]) -> None:
    parameters = _internals.ddp_parameters(wrapper)
    if not parameters:  # it was frozen after it was wrapped
        return
    zero = _zeros_for(wrapper, parameters)
    with no_autocast([zero.device]):  # a communication hook may compute
        _internals.ddp_forward_without_module(wrapper, zero).backward()
    _internals.ddp_require_reduced(wrapper)
    for parameter, is_used in zip(parameters, used, strict=True):
        if not is_used:  # as on one process, where an optimizer then skips it
            parameter.grad = None


def _zeros_for(wrapper: DDP, parameters: Sequence[Tensor]) -> Tensor:
    tables = [m for m in wrapper.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
    sparse = {table.weight for table in tables if table.sparse}
    zero: Tensor = _AddZeros.apply(sparse, *parameters)  # type: ignore[no-untyped-call]
    return zero


class _AddZeros(Function):
    """Its backward adds zero to each parameter's gradient, which tells DDP that it is complete."""

    @staticmethod
    def forward(ctx: Any, sparse: set[Tensor], *parameters: Tensor) -> Tensor:
        ctx.zeros = [_sparse_zeros(p) if p in sparse else _dense_zeros(p) for p in parameters]
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.zeros


def _dense_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(()).expand(like.shape)


def _sparse_zeros(table: Tensor) -> Tensor:
    indices, rows = table.new_empty((1, 0), dtype=torch.int64), table.new_empty((0, table.shape[1]))
    return torch.sparse_coo_tensor(indices, rows, table.shape, check_invariants=False)
