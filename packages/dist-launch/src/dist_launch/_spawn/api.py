"""Calling a function on several ranks."""

import functools
import math
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

from dist_world import timeout_seconds

from .._errors import LaunchError
from .._join import devices, group
from .._run import caller, rank
from .._run.caller import StartMethod
from .._run.failures import PickledError
from .._run.messages import Failure, Nodes, Plan
from .._run.platform import flush, python_command, release_memory
from . import logs, pickling

T = TypeVar("T")

_unpacking = False


def spawn(
    fn: Callable[..., T],
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    nprocs: int | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    env: Mapping[str, str] | None = None,
    nnodes: int = 1,
    node_rank: int = 0,
    master_addr: str | None = None,
    master_port: int | None = None,
    start_method: StartMethod | None = None,
    shutdown_timeout: float | timedelta | None = 30,
) -> list[T]:
    """Call ``fn(*args, **kwargs)`` on new ranks, and return this node's results in rank order.

    Each rank has the default process group initialised and its GPU selected; `init` tells it which.
    ``fn`` may be a closure, a lambda or a function of a notebook, and the script needs no
    ``__main__`` guard. Tensors in the results are on the CPU. No process outlives the call.

    Args:
        fn: What each rank runs. Unlike with ``mp.spawn``, it is not passed the rank.
        args: Its positional arguments. Each rank gets a copy.
        kwargs: Its keyword arguments.
        nprocs: The ranks on this node. The default is one per GPU, or 1.
        backend: As for `init`.
        timeout: A limit on the whole call, not counting the fork server's start. By default there
            is none.
        env: Variables to add to the ranks' environment.
        nnodes: The number of nodes, each of which calls `spawn`.
        node_rank: Which of them this is.
        master_addr: The name or address of node 0; needed with several nodes.
        master_port: A port on node 0. The default is a free one, or 29500 with several nodes.
        start_method: ``"spawn"`` starts fresh interpreters instead of using the fork server.
        shutdown_timeout: How long the ranks may take to save and exit when the caller is told to
            stop, as by SIGTERM or Ctrl-C. The signal affects the caller only after that.

    Raises:
        BaseException: The first exception of any rank, with a `RankFailed` as its cause.
        RankDied: A rank exited or was killed.
        LaunchTimeout: The time ran out. The message has every rank's stack.

    Examples:
        >>> import dist_world
        >>> spawn(lambda base: base + dist_world.get_rank(), (10,), nprocs=2)
        [10, 11]
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"{fn!r} is not callable. Pass the function itself, then its arguments.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}. Pass a tuple, such as (value,).")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs is a {type(kwargs).__name__}. Pass a dict, or None.")
    devices.check_backend(backend)
    overrides, shutdown_seconds = _check_env(env), _check_shutdown_timeout(shutdown_timeout)
    if nprocs is None:
        nprocs = _count_gpus(overrides) or 1
    return run_on_ranks(
        functools.partial(fn, *args, **kwargs or {}),
        Nodes(nprocs, nnodes, node_rank, master_addr, master_port),
        before=functools.partial(group.join, backend, None, at_exit=False),
        timeout=timeout_seconds(timeout),
        overrides=overrides,
        start_method=start_method,
        shutdown_timeout=shutdown_seconds,
        log_receiver=logs.Receiver(),
    )


def _check_shutdown_timeout(value: float | timedelta | None) -> float:
    try:
        seconds = timeout_seconds(value)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"shutdown_timeout={value!r} is not a length of time. Pass 0 or more seconds, a "
            "timedelta, or None for no limit."
        ) from None
    return math.inf if seconds is None else seconds


def _check_env(env: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env is a {type(env).__name__}. Pass a dict of strings, or None.")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env has {name!r}: {value!r}. Make both of them strings.")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env has {name!r}: {value!r}, which no variable can be. Remove it.")
    return dict(env or {})


def _count_gpus(overrides: Mapping[str, str]) -> int:
    """How many GPUs a process sees that has these variables too."""
    if not any(name.endswith(devices.MASKS) for name in overrides):
        return devices.count_gpus()
    command, env = python_command(_print_gpu_count), {**os.environ, **overrides}
    return int(subprocess.check_output(command, env=env).split()[-1])


def _print_gpu_count() -> None:
    warnings.simplefilter("ignore")
    print(devices.count_gpus())


def run_on_ranks(
    call: Callable[[], T],
    nodes: Nodes,
    *,
    before: Callable[[], object],
    timeout: float | None = None,
    overrides: Mapping[str, str] | None = None,
    start_method: str | None = None,
    pack: Callable[[object], pickling.Packed] = pickling.pack,
    shutdown_timeout: float = Plan.shutdown_timeout,
    log_receiver: logs.Receiver | None = None,
) -> list[T]:
    """`spawn`, with ``before`` in the place of joining the group. Plain pickle must accept it."""
    __tracebackhide__ = True
    if _unpacking:
        raise LaunchError(
            "A rank imported a module that calls spawn when it is imported, which would never end. "
            "Move that call into a function, or under `if __name__ == '__main__':`."
        )
    caller.check_platform()
    caller.check_nodes(nodes)
    try:
        data, definitions, descriptors = pack(call)
    except LaunchError:
        raise
    except Exception as error:
        raise LaunchError(
            f"The function or its arguments cannot be pickled for the ranks: {error}. Create that "
            "object inside the function, instead of passing it or referring to it."
        ) from error
    plan = Plan(
        functools.partial(_call, before, log_receiver.setup if log_receiver else None),
        nodes,
        caller.inherited_environment(nodes),
        dict(overrides or {}),
        list(sys.path),
        list(sys.argv),
        relayed=caller.relayed_streams(),
        timeout=timeout,
        shutdown_timeout=shutdown_timeout,
        descriptors=descriptors,
    )
    forwarder, outcome = caller.Forwarder(caller.unhandled_signals()), None
    try:
        outcome = caller.launch(plan, start_method, forwarder, data, log_receiver or id)
    finally:
        if forwarder.stopped_by:
            _die_by(forwarder.stopped_by, outcome)
    if isinstance(outcome, Failure):
        if (own := _rebuild(outcome, definitions)) is None:
            raise outcome.error()
        raise own from outcome.error()
    results = []
    for local_rank, reply in enumerate(outcome):
        try:
            results.append(pickling.unpack_reply(reply, definitions))
        except Exception as error:
            raise LaunchError(
                f"The result of local rank {local_rank} cannot be unpickled in the caller: "
                f"{error!r}. Return plain data, such as tensors, numbers and dicts."
            ) from error
    return results


def _die_by(number: int, outcome: object) -> NoReturn:
    """Do what the signal would have done at once. A script that went on might launch again."""
    if isinstance(outcome, Failure) and outcome.exitcode != -number:
        print(f"dist-launch: {outcome.message}", file=sys.stderr)
    flush()
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # a container's first process is immune to it


def _rebuild(failure: Failure, definitions: Sequence[Any]) -> BaseException | None:
    for data in failure.pickles:
        with suppress(Exception):
            if isinstance(error := pickling.unpack_reply(data, definitions), BaseException):
                return error
    return None


def _unpack_payload() -> tuple[Any, Sequence[Any]]:
    """Leaves the rank with one copy of its arguments."""
    data, is_large = bytes(rank.payload), len(rank.payload) > 1 << 20
    rank.payload.clear()
    unpacked = pickling.unpack(data)
    del data
    if is_large:
        release_memory()
    return unpacked


def _call(before: Callable[[], object], log_setup: logs.Setup | None) -> bytes:
    """A rank's task."""
    global _unpacking
    pid = os.getpid()
    definitions: Sequence[Any] = ()
    try:
        _unpacking = True
        before()  # first, so that the arguments' tensors land on this rank's GPU
        pickling.patch_multiprocessing()
        if log_setup:
            logs.send_to_caller(log_setup)
        call, definitions = _unpack_payload()
        _unpacking = False
        result = call()
        try:
            return pickling.pack_reply(result, definitions)
        except Exception as error:
            raise LaunchError(
                f"The result of rank {os.environ.get('RANK')} cannot be pickled: {error}. Return "
                "plain data, such as tensors, numbers and dicts."
            ) from error
    except BaseException as error:
        if os.getpid() != pid:
            raise  # a fork of the user's, on its way out
        raise PickledError(error, pickling.pack_exception(error, definitions)) from None
