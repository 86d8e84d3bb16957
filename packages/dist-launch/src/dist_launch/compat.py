"""The launcher of projects that descend from PyTorch's ImageNet example.

Unlike with that example's ``mp.spawn``:

- It works without a GPU, on other accelerators, without a ``__main__`` guard, and with a closure.
- A tensor in ``config`` that is on a GPU or not in shared memory is copied to each worker.
- The workers divide the cores, and their DataLoaders use Python's default start method.
- ``RANK`` and ``WORLD_SIZE`` describe the worker, and an ``args.rank`` of -1 becomes the node's. On
  one node, ``env://`` gets a free port on loopback.
- The caller gets a worker's own exception, also ``KeyboardInterrupt``, or else `RankDied`. What a
  worker leaves running is ended about 10 s after the last has returned.
- If the code under the guard, or a function of the script that it calls, may have changed a global,
  the workers get the caller's values of all the globals that they use. If one cannot be pickled,
  all keep the top level's. A change to an imported object is missed: pass it in ``config``.
"""

import functools
import multiprocessing.spawn
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from ._join import devices, rendezvous
from ._join.network import INTERFACE_VARIABLES, LOOPBACK, listen
from ._join.variables import assign
from ._run.caller import SHUTDOWN_TIMEOUT
from ._run.messages import Nodes
from ._spawn import script, sharing
from ._spawn.api import run_on_ranks

__all__ = ["lanuch_mp_worker", "launch_mp_worker"]

_Variables = Mapping[str, int | str | None]

_stores: list[object] = []  # rank 0's, which serves until its process ends


def launch_mp_worker(main_worker: Callable[..., object], config: object, args: Any) -> None:
    """Call ``main_worker(gpu, n, config, args)``, where n is the number of this node's GPUs.

    With ``args.multiprocessing_distributed``, n new processes make the call, and
    ``args.world_size`` is multiplied by n. Without it, this process makes the call, with
    ``args.gpu``. With no GPU, n is ``args.nprocs``, or 1. Either way, ``args.distributed`` is set.

    As under ``mp.spawn``, each process first runs the script's top level, if this call is under a
    ``__main__`` guard. Tensors in shared memory, queues and the like are shared with the caller.

    Args:
        main_worker: What each process runs. It initialises its own process group.
        config: Any value, which is passed on to ``main_worker``.
        args: The parsed options. ``world_size`` counts nodes, and ``rank`` is this node's number.
            If ``dist_url`` is ``"env://"``, a ``world_size`` of -1 is read from ``WORLD_SIZE``.

    Examples:
        >>> from argparse import Namespace
        >>> def main_worker(gpu, n, config, args):
        ...     config["seen"][gpu] = 10 + gpu
        >>> config = {"seen": torch.zeros(2).share_memory_()}
        >>> args = Namespace(
        ...     multiprocessing_distributed=True, dist_url="env://", world_size=1, nprocs=2
        ... )
        >>> launch_mp_worker(main_worker, config, args)  # on a machine without GPUs
        >>> config["seen"], args.world_size
        (tensor([10., 11.]), 2)
    """
    from_env = args.dist_url == "env://"
    if from_env and args.world_size == -1:
        args.world_size = _variable("WORLD_SIZE", "--world-size")
    args.distributed = bool(args.world_size > 1 or args.multiprocessing_distributed)
    n = devices.count_gpus() or getattr(args, "nprocs", None) or 1
    if not args.multiprocessing_distributed:
        main_worker(args.gpu, n, config, args)
        return

    nnodes, node_rank = args.world_size, getattr(args, "rank", -1)
    if nnodes < 1:
        raise ValueError(f"args.world_size is {nnodes}. Set it to the number of nodes.")
    if node_rank == -1:
        # The workers would read it themselves, but their RANK is their own and not the node's.
        node_rank = args.rank = 0 if nnodes == 1 else _variable("RANK", "--rank")
    args.world_size = nnodes * n

    names = ("MASTER_ADDR", "MASTER_PORT", *(INTERFACE_VARIABLES if nnodes > 1 else ()))
    variables = {name: os.environ.get(name) for name in names}
    # Rank 0 hosts the store, not the launch: a worker may choose another port by itself.
    variables["TORCHELASTIC_USE_AGENT_STORE"] = None
    needs_port = from_env and nnodes == 1 and not variables["MASTER_PORT"]
    main = script.find_guarded()
    location = main.location if main else None
    key = bytes(multiprocessing.current_process().authkey)
    pack = functools.partial(sharing.pack, nprocs=n)
    with listen(LOOPBACK, 0) if needs_port else nullcontext() as listener:
        if listener:
            variables.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(listener.getsockname()[1]))
        run_on_ranks(
            functools.partial(_work, main_worker, n, config, args, listener, key),
            Nodes(n),
            before=functools.partial(_prepare, nnodes, node_rank, n, variables, location),
            shutdown_timeout=SHUTDOWN_TIMEOUT,
            pack=functools.partial(main.pack, pack) if main else pack,
        )


lanuch_mp_worker = launch_mp_worker
"""`launch_mp_worker`, as some projects spell it."""


def _variable(name: str, flag: str) -> int:
    text = os.environ.get(name, "").strip()
    if text.isdecimal():
        return int(text)
    raise ValueError(f"{name}={text!r} is not a number. Export it, or pass {flag}.")


def _prepare(
    nnodes: int, node_rank: int, n: int, variables: _Variables, main: script.Location | None
) -> None:
    """Turn the variables of a one-node launch into those of this node of the job."""
    gpu = int(os.environ["LOCAL_RANK"])
    rank, size = node_rank * n + gpu, nnodes * n
    place = {"RANK": rank, "ROLE_RANK": rank, "WORLD_SIZE": size, "ROLE_WORLD_SIZE": size}
    place.update(LOCAL_RANK=gpu, GROUP_RANK=node_rank, GROUP_WORLD_SIZE=nnodes)
    variables = {**place, **variables}
    assign(variables)
    if main:
        multiprocessing.spawn.prepare(main)  # runs the script under the name __mp_main__
        assign(variables)  # the top level may have set the node's


def _work(
    main_worker: Callable[..., object],
    n: int,
    config: object,
    args: object,
    listener: socket.socket | None,
    key: bytes,
) -> None:
    multiprocessing.current_process().authkey = key  # a tensor on a queue needs the caller's
    gpu = int(os.environ["LOCAL_RANK"])
    if listener:
        with listener:
            if gpu == 0:
                _stores.append(rendezvous.host_store(listener, LOOPBACK))
    try:
        main_worker(gpu, n, config, args)
    except SystemExit as stop:
        if stop.code:
            raise
