"""A rank's process: it runs the plan's task, and reports how that ended."""

import _thread
import atexit
import faulthandler
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from importlib import machinery
from multiprocessing.connection import wait
from types import FrameType

from dist_world.lowlevel import BackgroundCall

from .. import _clock
from .._errors import uncaught
from .._join.devices import count_gpus
from .._join.teardown import finish_queued_work, leak_groups
from . import failures, platform
from .failures import PickledError
from .messages import ASK_HANDLING, DUMP_STACK, Channel, Failure, Handling, Plan, Returned

_MOST_FRAMES = 100

# This process's copies of `Plan.descriptors`.
descriptors: list[int] = []
# What the caller sent for the task, which empties it once it has no more use for it.
payload = bytearray()
supervisor: Channel


def run_rank(channel_fd: int, request_fd: int, stack_fd: int) -> None:
    """A rank's main function. It ends the process by raising SystemExit."""
    global payload, supervisor
    platform.die_with_parent()
    for fd in (channel_fd, request_fd, stack_fd):
        os.set_inheritable(fd, False)
    supervisor = Channel(socket.socket(fileno=channel_fd))
    # A DataLoader worker must not keep the channel open once its rank has died.
    os.register_at_fork(after_in_child=supervisor.socket.close)
    _serve_stacks(request_fd, stack_fd)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    plan, data = supervisor.receive(), supervisor.receive()
    if not (isinstance(plan, Plan) and isinstance(data, bytearray)):
        os._exit(1)  # the launch was cancelled
    pid, rank, payload = os.getpid(), int(plan.env["RANK"]), data
    signal.signal(ASK_HANDLING, lambda *_: _tell_handling(pid, rank))
    if plan.program:
        atexit.register(_finish_program, pid)  # first, so that it runs after the program's own

    outcome: Returned | Failure
    try:
        _apply_plan(plan)
        outcome = Returned(plan.task(), _slow_imports())
    except BaseException as error:
        if os.getpid() != pid or (plan.program and isinstance(error, SystemExit)):
            raise
        cause, pickles = (
            (error.error, error.pickles) if isinstance(error, PickledError) else (error, ())
        )
        sys.last_value = cause  # as the interpreter does, so that exit handlers know
        outcome = failures.describe(cause, pickles, rank)
    failed = isinstance(outcome, Failure)
    if os.getpid() != pid or (plan.program and not failed):
        sys.exit()

    platform.flush()
    supervisor.send(outcome)
    # Exiting breaks the peers' connections. After a failure that must wait until they have been
    # stopped; after success they get a moment to complete a group that this rank has completed.
    wait([supervisor.socket], None if failed else 1)
    if not failed:
        finish_queued_work(lambda: bool(wait([supervisor.socket], 0)))
    if not plan.program:
        platform.quick_exit = int(failed)
    elif "torch.distributed" in sys.modules:
        leak_groups()
    sys.exit(int(failed))


def _finish_program(pid: int) -> None:
    if os.getpid() == pid and uncaught() is None:
        finish_queued_work(lambda: False)


def _tell_handling(pid: int, rank: int) -> None:
    """A signal handler sees the exception that the code which it has interrupted is handling."""
    if os.getpid() == pid:
        supervisor.send(Handling(failures.own_error_being_handled(rank)))


def _apply_plan(plan: Plan) -> None:
    """Become what a process started just now by the caller would be."""
    os.environ.clear()
    os.environ.update(plan.rank_env)
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if threads := platform.threads_per_rank(plan.nodes.nprocs):
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    time.tzset()
    tempfile.tempdir = None
    _refresh_imports(plan.path)
    sys.argv[:] = plan.argv
    descriptors[:] = plan.descriptors
    _clock.current = plan.clock
    _open_standard_streams()

    if torch := sys.modules.get("torch"):  # a fork: too late for variables, and one seed for all
        torch.default_generator.seed()
        with suppress(ValueError, RuntimeError):
            torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    random.seed()


def _refresh_imports(path: list[str]) -> None:
    """Take the caller's ``sys.path``, and forget what is cached about its directories."""
    sys.path[:] = path
    hook = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    sys.path_hooks.insert(len(sys.path_hooks) - 1, hook)  # just ahead of Python's own
    sys.path_importer_cache.clear()


class _SourceLoader(machinery.SourceFileLoader):
    """Python dates bytecode to the second, and two launches with an edit between fit in one."""

    def get_data(self, path: str) -> bytes:
        if path.endswith(".pyc"):
            compiled, edited = os.stat(path).st_mtime, os.stat(self.path).st_mtime
            if int(edited) <= compiled < edited:
                raise FileNotFoundError(path)
        return super().get_data(path)


def _open_standard_streams() -> None:
    """A fork's streams remember what they first led to, such as whether that could seek."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        # Whole lines, so that those of different ranks do not mix.
        new = open(fd, "w" if fd else "r", 1, old.encoding, old.errors, "\n", closefd=False)  # noqa: SIM115
        new.buffer.raw.name = f"<{name}>"  # type: ignore[attr-defined]
        old.reconfigure(line_buffering=True, write_through=False)  # log handlers may hold it
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _slow_imports() -> tuple[str, ...]:
    if "torch" not in sys.modules:
        return ()
    from .._torch_private import SLOW_IMPORT

    # Where there are GPUs the import may ask about them, after which the server could not fork.
    return (SLOW_IMPORT,) if SLOW_IMPORT in sys.modules and not count_gpus() else ()


def _serve_stacks(request_fd: int, stack_fd: int) -> None:
    """Write to `stack_fd` for each byte on `request_fd`, and at a crash.

    A thread does that, with the GIL. faulthandler needs no GIL, but crashes the process if it reads
    a thread that is running. So it is only the fallback, and gives only the main thread.
    """

    def serve() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with suppress(OSError):
            while os.read(request_fd, 1):
                stacks = map(_format_stack, *zip(*sys._current_frames().items(), strict=True))
                os.write(stack_fd, "".join(stacks).encode(errors="backslashreplace"))

    faulthandler.enable(stack_fd)
    faulthandler.register(DUMP_STACK, stack_fd, all_threads=False)
    _thread.start_new_thread(serve, ())  # the program's `threading` does not list it


def _format_stack(ident: int, innermost: FrameType) -> str:
    """A thread's stack in faulthandler's form, or nothing if this package started the thread."""
    frames = list(traceback.walk_stack(innermost))
    helpers = (threading.__name__, BackgroundCall.__module__)  # they start threads for others
    modules = (frame.f_globals.get("__name__") for frame, _ in reversed(frames))
    if failures.is_own_module(next((name for name in modules if name not in helpers), None)):
        return ""
    lines = [f'  File "{f.f_code.co_filename}", line {n} in {f.f_code.co_name}' for f, n in frames]
    return "\n".join([f"Thread {ident:#x} (most recent call first):", *lines[:_MOST_FRAMES], "\n"])
