"""The fork server: a process that has imported torch and done nothing else.

It forks one supervisor for each launch. It never asks about CUDA and starts no thread, so its forks
are safe whatever the caller has done.
"""

import atexit
import functools
import gc
import importlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from .._join import devices
from .messages import send_descriptors
from .platform import flush, python_command
from .supervisor import run_supervisor

# Variables that Python, the loader or torch read once, at start-up.
_READ_AT_START = re.compile(
    r"PYTHON|LD_|LC_|LANG$|MALLOC_|OMP_|GOMP_|KMP_|MKL_|OPENBLAS_|DNNL_|ONEDNN_|ATEN_|C10_|GLOG_"
    r"|NPY_|NUMPY_|PYTORCH_|TORCH(?!ELASTIC_|INDUCTOR_CACHE_DIR)"
)
_REQUEST_SIZE = 256


class _Server:
    """The caller's handle on a server."""

    def __init__(self, env: Mapping[str, str], settings: object) -> None:
        self.settings = settings
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)
        # NumPy's threads are fixed at import, before the number of ranks is known.
        env = {"OPENBLAS_NUM_THREADS": env.get("OMP_NUM_THREADS", "1"), **env}
        with theirs:
            self.process = subprocess.Popen(
                python_command(run_fork_server, theirs.fileno()),
                env=env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of Ctrl-C and of a notebook's interrupt
            )

    def request(self, fds: Sequence[int], preload: Iterable[str]) -> bool:
        """Ask for a supervisor. False if the server has gone."""
        message = " ".join(preload).encode().ljust(_REQUEST_SIZE)
        with suppress(ConnectionError):
            send_descriptors(self.socket, message, fds)
            return bool(self.socket.recv(1))
        return False

    def close(self) -> None:
        self.socket.close()
        self.process.kill()  # it holds nothing, and its supervisors do not depend on it
        self.process.wait()


_server: _Server | None = None
_lock = threading.Lock()


def fork_supervisor(fds: Sequence[int], env: Mapping[str, str], preload: Iterable[str]) -> None:
    """Have a server that suits this environment fork a supervisor with these descriptors."""
    global _server
    settings = _settings(env)
    _register_hooks()
    with _lock:
        try:
            if _server and _server.settings == settings and _server.request(fds, preload):
                return
            _close()
            _server = _Server(env, settings)
            _server.request(fds, preload)  # if it fails, the caller finds its channel closed
        except BaseException:
            _close()  # its answer would be taken for the answer to the next request
            raise


def _settings(env: Mapping[str, str]) -> object:
    """What a fork inherits and cannot be given afterwards. A change needs a new server."""
    inherited: list[object] = [sys.executable, os.getpriority(os.PRIO_PROCESS, 0)]
    with suppress(OSError):
        status = Path("/proc/self/status").read_text()
        inherited += re.findall(r"^(?:Umask|Uid|Gid|Groups|Cpus_allowed):.*", status, re.MULTILINE)
        inherited += Path("/proc/self/limits").read_text(), os.readlink("/proc/self/ns/net")
    return inherited, {name: value for name, value in env.items() if _READ_AT_START.match(name)}


def _close() -> None:
    global _server
    if _server:
        _server.close()
    _server = None


@functools.cache
def _register_hooks() -> None:
    def forget_server() -> None:
        global _server, _lock
        if _server:
            _server.socket.close()
            _server.process.poll()  # finds that it is not our child, and so will not warn
        _server, _lock = None, threading.Lock()

    atexit.register(_close)
    os.register_at_fork(after_in_child=forget_server)


def run_fork_server(fd: int) -> None:
    """The server's main function. It returns only in a rank that has finished."""
    caller, requests = os.getppid(), socket.socket(fileno=fd)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to initialize NumPy")
        importlib.import_module("torch")

    os.dup2(1, 2)  # errors of start-up have been seen; now release the caller's stream
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the supervisors
    while os.getppid() == caller:
        if not wait([requests], 1):
            continue
        message, fds, _, _ = socket.recv_fds(requests, _REQUEST_SIZE, 4)
        if not message:
            break
        with suppress(OSError):  # imports ask for the directory, and ours may have been removed
            os.chdir(f"/proc/{caller}/cwd")
        for name in message.decode().split():
            with suppress(Exception), warnings.catch_warnings():  # a rank will report it
                warnings.simplefilter("ignore")
                importlib.import_module(name)
        # Only something like a sitecustomize module can have made forking unsafe.
        forkable = threading.active_count() == 1 and not devices.any_initialised()
        flush()
        gc.freeze()  # a collection in a fork would copy every page
        if os.fork() == 0:
            requests.close()
            os.setsid()
            run_supervisor(*fds, fork=forkable)
            return
        for received in fds:
            os.close(received)
        with suppress(ConnectionError):
            requests.send(b"!")
    os._exit(0)
