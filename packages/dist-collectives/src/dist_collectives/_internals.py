"""Every private or version-dependent torch name that this package needs.

None is looked up at import, so a name that torch drops costs only the calls that use it.
"""

import contextlib
import functools
import hashlib
import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FrameType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d
from torch.utils import checkpoint

if TYPE_CHECKING:
    from torch._C._distributed_c10d import PrefixStore as PrefixStore
    from torch._C._distributed_c10d import Store as Store
else:
    PrefixStore, Store = dist.PrefixStore, dist.Store

F = TypeVar("F", bound=Callable[..., Any])


def registered_store(group: Any) -> Store | None:
    """The group's store, or None once it is destroyed: torch drops this object at that moment."""
    entry = distributed_c10d._world.pg_map.get(group)
    return None if entry is None else entry[1]


def own_store(group: Any) -> Store | None:
    """The group's store, with keys that no other live group has.

    Before torch 2.10, the groups of one `split_group` or mesh dim share a name and a prefix.
    """
    store = registered_store(group)
    ranks = distributed_c10d._world.pg_group_ranks.get(group)
    if store is None or ranks is None or len(ranks) == dist.get_world_size():
        return store
    return PrefixStore(hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:16], store)


def registered_groups() -> list[ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def was_registered(group: ProcessGroup) -> bool:
    """torch names each group that it makes, and the name outlives its destruction."""
    try:
        return bool(group.group_name)
    except (AttributeError, RuntimeError):
        return False


def backend_names(group: ProcessGroup) -> dict[str, str]:
    """The group's backend for each type of device."""
    kinds = [device.type for device in getattr(group, "_device_types", ())]
    if registered_store(group) is not None:
        listed = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        # Before torch 2.9, a split group lists its parent's Gloo, but has none.
        return {kind: name for kind, name in listed.items() if kind in kinds} or listed
    names = {kind: backend_for(group, kind).name().lower() for kind in kinds}
    return names or {"cpu": group.name().lower()}


def needs_own_device(backend: str) -> bool:
    """NCCL and its relatives, such as "nccl-lazy" and "xccl2", do. Only the name tells."""
    return "ccl" in backend


def backend_for(group: Any, device_type: str) -> Any:
    """A bare backend is its own, and so is a group that was written in Python."""
    try:
        return group._get_backend(torch.device(device_type))
    except (AttributeError, RuntimeError):
        return group


def timeout_reader(group: ProcessGroup, device_type: str) -> Callable[[], float]:
    """It gives the group's present timeout in seconds. Third-party backends may not tell."""
    with contextlib.suppress(AttributeError, RuntimeError):
        options = backend_for(group, device_type).options
        if hasattr(options, "_timeout"):
            return lambda: float(options._timeout.total_seconds())
    return dist.default_pg_timeout.total_seconds


def own_timeout(group: ProcessGroup, device_type: str) -> float:
    return timeout_reader(group, device_type)()


def held_backend(group: ProcessGroup, device_type: str) -> Any:
    """The backend, in a form that does not keep the group itself from being freed."""
    backend = backend_for(group, device_type)
    if backend is group:
        return weakref.proxy(backend)
    # Gloo's destructor waits for threads that may need the GIL. torch 2.6 releases it only if the
    # backend dies through its own Python object, so that object has to outlive the group.
    weakref.finalize(group, id, backend).atexit = False
    return backend


def plain_gloo(group: ProcessGroup, device_type: str) -> Any:
    """The group's backend if it is Gloo itself. torch's debugging wrapper counts each send."""
    is_gloo = isinstance(backend_for(group, device_type), getattr(dist, "ProcessGroupGloo", ()))
    return held_backend(group, device_type) if is_gloo else None


def new_gloo(store: Store, rank: int, size: int, address: str | None, timeout: timedelta) -> Any:
    """A backend that has connected within `timeout`, and whose calls have no limit of its own."""
    kind: Any = dist.ProcessGroupGloo
    if address:
        options = kind._Options()
        options._devices, options._timeout = [kind.create_device(hostname=address)], timeout
        backend = kind(store, rank, size, options)
    else:
        backend = kind(store, rank, size, timeout)
    backend.barrier().wait()  # it may connect lazily
    backend._set_default_timeout(timedelta(days=10_000))
    return backend


def new_subgroup(
    parent: ProcessGroup, ranks: list[int], name: str, store: Store, seconds: float
) -> ProcessGroup:
    """A group like `parent` that only its members make.

    `new_group` names a group after how many this process has made or joined, and hangs if the
    members differ in that. They have so many seconds to connect.
    """
    c10d: Any = distributed_c10d
    backend, default = dist.Backend(dist.get_backend(parent)), c10d._get_default_group()
    own = min(own_timeout(parent, device_type) for device_type in backend_names(parent))
    with _unbound(default) as device:
        group: ProcessGroup = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(default.rank()),
            ranks,
            backend,
            store,
            name,
            timeout=timedelta(seconds=seconds),
            device_id=device,
        )[0]
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    for device_type in backend_names(group) if seconds != own else ():
        made = backend_for(group, device_type)
        # nccl2 has only the first name, older backends only the second, and some have neither.
        if setter := getattr(made, "set_timeout", getattr(made, "_set_default_timeout", None)):
            setter(timedelta(seconds=own))
    return group


def own_connection(prefix: str, seconds: float) -> Store:
    """To the job's store. Two threads that wait in one client would block each other."""
    store = client = cast(Any, distributed_c10d)._get_default_store()
    while hasattr(client, "underlying_store"):
        client = client.underlying_store
    if hasattr(client, "port"):
        store = type(client)(client.host, client.port, timeout=timedelta(seconds=seconds))
        store.set_timeout(client.timeout)
    return PrefixStore(prefix, store)


_unbinding = threading.Lock()
_unbound_devices: list[torch.device | None] = []  # one for each thread inside `_unbound`


@contextlib.contextmanager
def _unbound(default: Any) -> Iterator[torch.device | None]:
    """With a bound device, NCCL would split the default communicator, and wait for all ranks."""
    with _unbinding:
        _unbound_devices.append((_unbound_devices or [default.bound_device_id])[0])
        device, default.bound_device_id = _unbound_devices[0], None
    try:
        yield device
    finally:
        with _unbinding:
            _unbound_devices.pop()
            if not _unbound_devices:
                default.bound_device_id = device


def store_host(store: Any) -> str | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def group_named(name: Any) -> ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(name)


def pytree_rules(cls: type) -> Any:
    """The `flatten_fn` and `unflatten_fn` of a class in torch's pytree registry, or None."""
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)


def renamed(name: str, before_2_13: str) -> Callable[..., Any]:
    """A function of torch.distributed whose old name warns on new versions."""
    function: Callable[..., Any] = getattr(dist, name, None) or getattr(dist, before_2_13)
    return function


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@functools.cache
def _register_as_ordered(operator: Any) -> None:
    effects: Any = importlib.import_module("torch._higher_order_ops.effects")
    effects._register_effectful_op(operator._opoverload, effects._EffectType.ORDERED)


def keep_in_order(operator: Any) -> None:
    """Forbid compilers to remove, merge, repeat or reorder the calls of a custom operator.

    Call this whenever it is traced, since Inductor is too slow to import for others. The Inductor
    of torch 2.13 files the order under names that its scheduler never looks up.
    """
    _register_as_ordered(operator)
    lowering: Any = sys.modules.get("torch._inductor.lowering")
    if lowering is None:
        return

    def lower(*args: Any) -> Any:
        graph = lowering.V.graph
        first = len(graph.operations)
        results = lowering.fallback_handler(operator._opoverload, False)(*args)
        for previous in graph.effectful_ops.values():
            for step in graph.operations[first:]:
                graph.additional_buffer_deps[step.get_operation_name()].add(previous.get_name())
        return results

    lowering.lowerings[operator._opoverload] = lower


def transforms_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_transformed(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_functional(tensor: torch.Tensor) -> bool:
    return torch._is_functional_tensor(tensor)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def stops_recomputation(error: BaseException) -> bool:
    """A checkpoint raises this through the function that it repeats, once it has all it needs."""
    return isinstance(error, getattr(checkpoint, "_StopRecomputationError", ()))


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


P = ParamSpec("P")
T = TypeVar("T")


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` a graph break. Disabling it up front would import all of Dynamo.

    Args:
        function: A function that communicates.

    Examples:
        >>> import dist_collectives
        >>> eager(dist_collectives.all_reduce)(1 + rank)
        rank 0: 3
        rank 1: 3
    """
    return _wrap(function, function)


def untransformed(function: Callable[P, T]) -> Callable[P, T]:
    """`eager`, and also hidden from torch.func, whose tensors have no memory to send."""

    def hidden(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch._C._DisableFuncTorch():
            return function(*args, **kwargs)

    return _wrap(function, hidden)


def _wrap(function: Callable[P, T], in_transform: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            result: T = torch.compiler.disable(function)(*args, **kwargs)  # type: ignore[no-untyped-call]
            return result
        # Once Dynamo has given up on this frame, it would still compile those below it.
        set_compiler_hook = torch._C._dynamo.eval_frame.set_eval_frame
        hook = set_compiler_hook(None)
        try:
            is_transformed = torch._C._are_functorch_transforms_active()
            return (in_transform if is_transformed else function)(*args, **kwargs)
        finally:
            set_compiler_hook(hook)

    return wrapper
