"""The caller's side of a launch, which `spawn` and the command share."""

import io
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import wait
from numbers import Integral
from pathlib import Path
from typing import Literal

import psutil

from dist_world import launcher_variables

from .._errors import LaunchError
from .._join.network import INTERFACE_VARIABLES
from .forkserver import fork_supervisor
from .messages import (
    STOP_SIGNALS,
    USER_SIGNALS,
    Channel,
    Failure,
    Logged,
    Nodes,
    Output,
    Plan,
    Signal,
)
from .platform import flush, is_alive, python_command
from .supervisor import run_supervisor

StartMethod = Literal["forkserver", "spawn"]
SHUTDOWN_TIMEOUT = 30.0

# These describe the allocation, not a rank, and scripts use them to requeue or to name a run.
_KEPT = {"SLURM_JOB_ID", "PBS_NODEFILE", "LSB_DJOB_RANKFILE"}

_preload: set[str] = set()


def preload(modules: Iterable[str]) -> None:
    """Have the fork server import these modules before the next launch."""
    _preload.update(modules)


def check_platform() -> None:
    if os.name != "posix" or sys.platform == "win32":
        raise LaunchError("Ranks can be started on Linux and macOS only. On Windows, use WSL.")


def check_nodes(nodes: Nodes) -> None:
    def check(name: str, value: object, low: int, high: float, fix: str) -> None:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name}={value!r} is not an integer. {fix}")
        if not low <= int(value) <= high:
            raise ValueError(f"{name}={value!r} is out of range. {fix}")

    check("nprocs", nodes.nprocs, 1, float("inf"), "Pass 1 or more.")
    check("nnodes", nodes.nnodes, 1, float("inf"), "Pass 1 or more.")
    last = nodes.nnodes - 1
    check("node_rank", nodes.node_rank, 0, last, f"With nnodes={last + 1}, pass 0 to {last}.")
    if nodes.master_port is not None:
        low = int(nodes.nnodes > 1)  # only a single node can take any free port
        check("master_port", nodes.master_port, low, 65535, "Pass a port from 1 to 65535.")
    if not isinstance(nodes.master_addr, str | None):
        raise TypeError(f"master_addr={nodes.master_addr!r} is not a string. Pass a host's name.")
    if nodes.nnodes > 1 and not nodes.master_addr:
        raise ValueError(
            f"With nnodes={nodes.nnodes}, the nodes must know where to meet. Give every node the "
            "name or address of node 0 as master_addr."
        )


def inherited_environment(nodes: Nodes) -> dict[str, str]:
    """This process's environment, without what an outer launcher put there."""
    outer = launcher_variables() - _KEPT | set(INTERFACE_VARIABLES if nodes.nnodes == 1 else ())
    return {name: value for name, value in os.environ.items() if name not in outer}


def relayed_streams() -> tuple[int, ...]:
    """Those of stdout and stderr that ranks cannot write to directly, as in a notebook."""
    return tuple(fd for fd, stream in ((1, sys.stdout), (2, sys.stderr)) if _file(stream) is None)


def _file(stream: object) -> int | None:
    # A notebook's stream has a descriptor too, but it leads to the terminal and not to the cell.
    if isinstance(stream, io.TextIOWrapper):
        with suppress(OSError, ValueError):
            os.fstat(stream.fileno())
            return stream.fileno()
    return None


def _forks(start_method: str | None) -> bool:
    method = start_method or os.environ.get("DIST_LAUNCH_START_METHOD") or "forkserver"
    if method not in ("forkserver", "spawn"):
        raise ValueError(
            f"{method!r} is not a start method. Set start_method, or DIST_LAUNCH_START_METHOD, to "
            "'forkserver' or 'spawn'."
        )
    # The system libraries of macOS do not survive a fork.
    return method == "forkserver" and sys.platform == "linux" and hasattr(os, "fork")


def unhandled_signals() -> set[int]:
    """The signals to pass on that would kill this process, if this thread can catch them."""
    if threading.current_thread() is not threading.main_thread():
        return set()
    caught = 0
    with suppress(OSError):  # Python knows nothing of the handlers of faulthandler or of C code
        for mask in re.findall(rb"\nSigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes()):
            caught = int(mask, 16)
    return {
        number
        for number in (*STOP_SIGNALS, *USER_SIGNALS)
        if signal.getsignal(number) == signal.SIG_DFL and not caught >> (number - 1) & 1
    }


class Forwarder:
    """Sends these signals to the ranks. ``stopped_by`` is the first that told them to stop."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.numbers = set(numbers)
        self.stopped_by: int | None = None

    @contextmanager
    def to(self, supervisor: Channel) -> Iterator[None]:
        pid = os.getpid()

        def forward(number: int, _: object) -> None:
            if os.getpid() != pid:  # a fork that another thread has made
                signal.signal(number, previous[number])
                signal.raise_signal(number)
                return
            if number in STOP_SIGNALS:
                self.stopped_by = self.stopped_by or number
            supervisor.send(Signal(number))

        previous = {number: signal.signal(number, forward) for number in self.numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def launch(
    plan: Plan,
    start_method: str | None,
    forwarder: Forwarder,
    payload: bytes = b"",
    on_record: Callable[[bytes], object] = id,
) -> Failure | list[bytes]:
    """Carry out a plan. However this ends, it ends after the last process of the launch.

    The payload is for the task. It follows the plan, so that no rank is forked with a copy of it.
    """
    plan = replace(plan, forwards_sigterm=signal.SIGTERM in forwarder.numbers)
    fork = _forks(start_method)
    flush()  # what the caller has printed comes first
    ours, theirs = socket.socketpair()
    supervisor, interpreter, process, outcome = Channel(ours), None, None, None
    try:
        with theirs:
            interpreter = _start_supervisor(theirs.fileno(), fork, plan.rank_env)
        if isinstance(pid := supervisor.receive(), int):
            process = psutil.Process(pid)
            supervisor.send(plan, payload)
            with forwarder.to(supervisor):
                try:
                    outcome = _receive_outcome(supervisor, on_record)
                except BaseException:
                    # As after Ctrl-C. The ranks may save, unless this wait is interrupted too.
                    if not forwarder.stopped_by:
                        supervisor.send(Signal(signal.SIGTERM))
                    _discard_until_exit(ours, process)
                    raise
    finally:
        with ours:
            _wait_for_exit(ours, process, orderly=outcome is not None)
        if interpreter:
            interpreter.kill()
            interpreter.wait()
    if isinstance(outcome, Failure):
        return outcome
    if not isinstance(outcome, list):
        raise LaunchError(
            "The process that watches the ranks was killed, or could not start. Look above for its "
            f"error, and check that `{sys.executable} -c 'import torch, dist_launch'` works."
        )
    preload(name for returned in outcome for name in returned.preload)
    return [returned.value for returned in outcome]


def _start_supervisor(fd: int, fork: bool, env: dict[str, str]) -> subprocess.Popen[bytes] | None:
    with ExitStack() as stack:
        null = stack.enter_context(open(os.devnull, "r+b")).fileno()
        fds = [fd]
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            own = _file(stream)
            fds.append(os.dup(null if own is None else own))
            stack.callback(os.close, fds[-1])
        if not fork:
            command = python_command(run_supervisor, *fds)
            return subprocess.Popen(command, env=env, pass_fds=fds, start_new_session=True)
        fork_supervisor(fds, env, sorted(_preload))
        return None


def _receive_outcome(supervisor: Channel, on_record: Callable[[bytes], object]) -> object:
    """Show the ranks' output until the outcome comes."""
    while True:
        # In slices, because a signal that another thread received does not end a wait.
        if not wait([supervisor.socket], 0.5):
            continue
        message = supervisor.receive()
        if isinstance(message, Logged):
            on_record(message.record)
        elif not isinstance(message, Output):
            return message
        elif stream := sys.stdout if message.fd == 1 else sys.stderr:
            stream.write(message.text)
            stream.flush()


def _discard_until_exit(sock: socket.socket, process: psutil.Process) -> None:
    while is_alive(process):
        with suppress(ConnectionError):
            if wait([sock], 0.01) and not sock.recv(1 << 20):
                time.sleep(0.001)


def _wait_for_exit(sock: socket.socket, process: psutil.Process | None, *, orderly: bool) -> None:
    """Wait for the supervisor to exit. The end of its input tells it to stop the ranks."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
    if process is None:
        return
    _discard_until_exit(sock, process)
    if not orderly:
        # If the supervisor was killed, its process group is what is left of the launch.
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
