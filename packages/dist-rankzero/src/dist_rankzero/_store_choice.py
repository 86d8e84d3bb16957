"""Which store the ranks wait through: the group's, or else the launcher's, or else rank 0's."""

from __future__ import annotations

import importlib
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial

import dist_world
from dist_world import DistributedError

from . import _lightning
from ._waiting import Store, StoreState

_TLS_SETTINGS = ("PSK", "PSK_FILE", "CERT")

_of_groups: weakref.WeakKeyDictionary[object, StoreState] = weakref.WeakKeyDictionary()
_without_group: dict[tuple[str, int], StoreState] = {}  # by address and rank


def store_state(what: str) -> StoreState:
    """The state of the store that joins this job's ranks."""
    # A forked worker shares its rank's connection to the store, and would garble it.
    loaders = sys.modules.get("torch.utils.data")
    if loaders is not None and loaders.get_worker_info() is not None:
        raise DistributedError(
            "A DataLoader worker cannot wait for other ranks. Do this before the loader starts, "
            "or use dist_world.standalone() if each worker is meant to act alone."
        )
    if dist_world.is_initialized():
        return _of_the_group()
    state = None if _is_importing_the_script_again() else _before_the_group(what)
    if state is None or state.pid != os.getpid():
        raise DistributedError(
            f"{what} was called in a process that a rank has started, which cannot wait for other "
            'ranks. Put the call under `if __name__ == "__main__":`, or use '
            "dist_world.standalone() if each such process is meant to act alone."
        )
    return state


def _of_the_group() -> StoreState:
    """A new group counts its messages from 0 again."""
    dist = sys.modules["torch.distributed"]
    group = dist.group.WORLD
    if group not in _of_groups:
        # Private, but torch 2.6 has no public way to a group's store.
        store = dist.PrefixStore("dist_rankzero", dist.distributed_c10d._get_default_store())
        _of_groups[group] = StoreState(
            "the process group's store", dist.get_rank(), lambda: store, reused=_may_restart()
        )
    return _of_groups[group]


def _may_restart() -> bool:
    """Whether torchrun may start the ranks again, after a failure or when a node joins."""
    env = os.environ
    file = env.get("TORCHELASTIC_ERROR_FILE")
    is_torchrun = file is not None and "dist-launch-errors" not in file  # dist-launch sets it too
    elastic = is_torchrun and env.get("GROUP_WORLD_SIZE", "1") != "1"
    return elastic or env.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def _is_importing_the_script_again() -> bool:
    """As a process of multiprocessing's does that was not forked, such as a loader's worker."""
    script = sys.modules.get("__mp_main__")
    return (
        getattr(script, "__name__", "") == "__mp_main__" and script is not sys.modules["__main__"]
    )


def _before_the_group(what: str) -> StoreState:
    from . import _own_store  # slow to import, and rarely needed

    world = dist_world.get_world_info()
    rank, host, port = world.rank, world.master_addr, world.master_port
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if has_agent and world.launcher == "torchrun" and host and port:
        key = f"{host}:{port}", rank
        if key not in _without_group:
            connect = _agent_connector(host.strip("[]"), port)
            _without_group[key] = StoreState("the launcher's store", rank, connect, reused=True)
    elif name := _own_store.socket_name(world):
        key = name, rank
        if key not in _without_group:
            if rank == 0:
                _own_store.start_server(name)
            to_rank_zero = partial(_own_store.connect_to_rank_zero, name, rank)
            _without_group[key] = StoreState("rank 0's store", rank, to_rank_zero, reused=False)
    else:
        raise unreachable(what, "its launcher has no store and may have used several hosts")
    return _without_group[key]


def _agent_connector(host: str, port: int) -> Callable[[], Store]:
    """torch's own client, if the program has imported torch or the store needs TLS."""
    from . import _own_store

    needs_tls = any(os.environ.get(f"TORCH_TCPSTORE_TLS_{name}") for name in _TLS_SETTINGS)
    if not (needs_tls or hasattr(sys.modules.get("torch.distributed"), "TCPStore")):
        return partial(_own_store.connect_to_agent, host, port)
    dist = importlib.import_module("torch.distributed")
    return lambda: dist.PrefixStore("dist_rankzero", dist.TCPStore(host, port))


def unreachable(what: str, reason: str) -> DistributedError:
    """The error for a call that needs a group, with the way to get one under this launcher."""
    advice = (
        "Call dist_launch.init() or torch.distributed.init_process_group() first, unless a "
        "framework makes the group: then make this call after it has."
    )
    # With that advice, the process that launches would make a group of one, and train on a part.
    if _lightning.is_in_use():
        advice = _lightning.ADVICE
    return DistributedError(
        f"{what} has to reach other ranks, but no process group is initialised, and {reason}. "
        f"{advice} If each rank is meant to act alone, use dist_world.standalone()."
    )
