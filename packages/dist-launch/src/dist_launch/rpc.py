"""Starting and stopping ``torch.distributed.rpc`` under any launcher, with TorchOpt's names.

RPC workers run whatever they are sent by anybody who can reach their ports.

Unlike in TorchOpt, the rank and the name format are read when the main function is called, and a
barrier raises if it cannot reach a worker or does not name its caller.
"""

import atexit
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

import torch.distributed as dist
from torch.distributed.rendezvous import register_rendezvous_handler

import dist_world
from dist_world.compat import default_worker_name_format, get_world_info, set_worker_name_format

from . import _torch_private
from ._errors import LaunchError, is_failure, translate_timeouts, uncaught
from ._join import rendezvous, variables
from ._join.teardown import run_with_timeout

__all__ = ["auto_init_rpc", "barrier", "get_worker_id"]

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SCHEME = "dist-launch"
_meeting: list[tuple[object, int, int]] = []


def auto_init_rpc(
    worker_init_fn: Callable[[], object] | None = None,
    worker_name_format: Callable[..., str] = default_worker_name_format,
    *,
    backend: object = None,
    rpc_backend_options: object = None,
) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Decorate a main function, so that RPC is up on every worker when it begins.

    RPC stays up when the function returns, and at exit each worker serves the others until all are
    done. If the function raises, RPC is shut down at once.

    Args:
        worker_init_fn: Runs on each worker between two barriers, before the function.
        worker_name_format: Makes a worker's name from the keywords ``world_rank``, ``world_size``,
            ``local_rank`` and ``local_world_size``. From then on
            ``dist_world.compat.get_world_info().worker_name`` reports that name.
        backend: As for ``init_rpc``.
        rpc_backend_options: As for ``init_rpc``.

    Examples:
        >>> import operator
        >>> from torch.distributed.rpc import rpc_sync
        >>> @auto_init_rpc()
        ... def main():
        ...     return rpc_sync(f"worker{1 - rank}", operator.add, (rank, 10))
        >>> main()
        rank 0: 10
        rank 1: 11
    """
    if not callable(worker_name_format) or not (worker_init_fn is None or callable(worker_init_fn)):
        raise TypeError("worker_init_fn and worker_name_format are called. Pass functions.")

    def decorate(main: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(main)
        def with_rpc(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            call = functools.partial(main, *args, **kwargs)
            return _run(call, worker_init_fn, worker_name_format, backend, rpc_backend_options)

        return with_rpc

    return decorate


def get_worker_id(id: str | int | None = None) -> int:
    """The number of an RPC worker.

    Args:
        id: A worker's name, or ``None`` for this worker. An int is returned as it is.

    Examples:
        >>> @auto_init_rpc()
        ... def main():
        ...     return get_worker_id(), get_worker_id("worker1")
        >>> main()
        rank 0: (0, 1)
        rank 1: (1, 1)
    """
    if isinstance(id, Integral) and not isinstance(id, bool):
        return int(id)
    if id is not None and not isinstance(id, str):
        raise TypeError(f"{id!r} does not name a worker. Pass an int, a name or None.")
    return int(_worker(id).id)


def barrier(worker_names: Iterable[str] | None = None) -> None:
    """Wait until the named workers have called this with the same names.

    Args:
        worker_names: The workers that wait for each other, including this one. The default is all.

    Examples:
        >>> import pathlib, tempfile
        >>> note = pathlib.Path(tempfile.gettempdir(), "note.txt")
        >>> @auto_init_rpc()
        ... def main():
        ...     if rank == 1:
        ...         note.write_text("ready")
        ...     barrier(["worker0", "worker1"])
        ...     return note.read_text()
        >>> main()
        rank 0: 'ready'
        rank 1: 'ready'
    """
    if isinstance(worker_names, str):
        raise TypeError(f"worker_names is one string. Pass a list, such as [{worker_names!r}].")
    own = _worker(None).name
    names = {_worker(name).name for name in worker_names or ()}
    if names and own not in names:
        raise ValueError(
            f"{own} is not among {sorted(names)}. Call this barrier only on the workers it names."
        )
    with translate_timeouts():
        _torch_private.rpc_barrier(names or None)


def _rpc() -> Any:
    try:
        from torch.distributed import rpc

        if dist.is_available() and rpc.is_available():
            return rpc
    except ImportError:
        pass
    raise LaunchError(
        "This build of torch has no RPC. Install one that has torch.distributed.rpc, "
        "or move the values with dist_collectives."
    )


def _is_running() -> bool:
    rpc = _rpc()
    try:
        rpc.get_worker_info()
    except RuntimeError:
        return False
    return True


def _worker(name: str | None) -> Any:
    if not _is_running():
        raise LaunchError("RPC is not running. Decorate the main function with @auto_init_rpc().")
    try:
        # torch takes an empty name for this worker's.
        return _rpc().get_worker_info(" " if name == "" else name)
    except RuntimeError:
        raise ValueError(
            f"No worker is named {name!r}. Use a name like this worker's, {_worker(None).name!r}."
        ) from None


def _run(
    call: Callable[[], _T],
    worker_init_fn: Callable[[], object] | None,
    name_format: Callable[..., str],
    backend: object,
    options: object,
) -> _T:
    def run() -> _T:
        try:
            if not _is_running():
                set_worker_name_format(name_format)
                _start(backend, options)
            if worker_init_fn is not None:
                barrier()
                worker_init_fn()
            barrier()
            return call()
        except BaseException as error:
            if is_failure(error):
                _stop(graceful=False)
            raise

    _rpc()
    if not os.environ.get("TORCHELASTIC_ERROR_FILE"):
        return run()
    from torch.distributed.elastic.multiprocessing.errors import record

    recorded: Any = record(run)
    result: _T = recorded()
    return result


@translate_timeouts()
def _start(backend: object, options: Any) -> None:
    rpc, world = _rpc(), dist_world.get_world_info()
    if options is None and backend is None:
        options = rpc.TensorPipeRpcBackendOptions()
    elif options is None:
        options = rpc.backend_registry.construct_rpc_backend_options(backend)
    method = options.init_method
    try:
        if method == "env://":  # which only torchrun's variables satisfy
            _meet(world)
            options.init_method = f"{_SCHEME}://"
        with warnings.catch_warnings():
            # Torch warns about its own code here.
            warnings.filterwarnings("ignore", "You are using a Backend")
            name = get_world_info().worker_name
            rpc.init_rpc(name, backend, world.rank, world.world_size, options)
    except RuntimeError as error:
        if "Numpy is not available" in str(error):
            raise LaunchError("Torch's RPC cannot start without NumPy. Install numpy.") from error
        raise
    finally:
        options.init_method = method
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def _meet(world: dist_world.WorldInfo) -> None:
    """Find the job's store, and offer it to ``init_rpc`` under our scheme."""
    ip, poller = rendezvous.master_ip(world), rendezvous.Poller(rendezvous.JOIN_TIMEOUT)
    if dist.is_initialized():
        store, size = _torch_private.default_store(), world.world_size
        meeting, ips = rendezvous.exchange(store, "worker", world.rank, size, ip, poller)
    else:
        meeting, ips = rendezvous.meet(world, "worker", ip, poller, rendezvous.InitMethod())
    if any(ips) or rendezvous.on_one_host(world):
        os.environ.update(variables.for_interfaces(ip, ips))

    def offer(url: str, **_: object) -> Iterator[tuple[object, int, int]]:
        yield _meeting[-1]

    if not _meeting:
        register_rendezvous_handler(_SCHEME, offer)  # type: ignore[no-untyped-call]
    _meeting[:] = [(meeting, world.rank, world.world_size)]


def _stop(*, graceful: bool) -> None:
    if not _is_running():
        return
    if graceful:
        _rpc().shutdown()
        return
    atexit.unregister(_at_exit)
    # Even this waits for the calls that are being served, once it has closed the connections.
    run_with_timeout(functools.partial(_rpc().shutdown, graceful=False), 1)


def _at_exit() -> None:
    _stop(graceful=not is_failure(uncaught()))
