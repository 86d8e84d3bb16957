"""A rank's process: it runs the plan's task, and reports how that ended."""

import atexit
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from types import TracebackType

from .. import _clock
from .._errors import being_handled, is_failure, uncaught
from .._join.accelerators import count_gpus
from .._join.teardown import finish_queued_work, leak_groups
from . import platform, secondary_errors
from .imports import refresh_imports
from .messages import Channel, Failure, Handling, Plan, Returned, Secondary, Start
from .own_stacks import serve_stacks
from .signals import ASK_HANDLING

# This process's copies of `Plan.descriptors`.
descriptors: list[int] = []
# What the caller sent for the task, which empties it once it has no more use for it.
payload = bytearray()
supervisor: Channel


class PickledError(BaseException):
    """Carries a task's exception, with pickles of it for the caller."""

    def __init__(self, error: BaseException, pickles: tuple[bytes, ...]) -> None:
        self.error = error
        self.pickles = pickles


class SecondaryError(BaseException):
    """Is reported only if no other rank has a real failure."""


def run_rank(channel_fd: int, request_fd: int, stack_fd: int) -> None:
    """A rank's main function. It ends the process by raising SystemExit."""
    global payload, supervisor
    platform.die_with_parent()
    for fd in (channel_fd, request_fd, stack_fd):
        os.set_inheritable(fd, False)
    supervisor = Channel(socket.socket(fileno=channel_fd))
    # A DataLoader worker must not keep the channel open once its rank has died.
    os.register_at_fork(after_in_child=supervisor.socket.close)
    serve_stacks(request_fd, stack_fd)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    plan, start, data = supervisor.receive(), supervisor.receive(), supervisor.receive()
    if not (isinstance(plan, Plan) and isinstance(start, Start) and isinstance(data, bytearray)):
        os._exit(1)  # the launch was cancelled
    pid, rank, payload = os.getpid(), int(start.variables["RANK"]), data
    signal.signal(ASK_HANDLING, lambda *_: _tell_handling(pid, rank))
    if plan.program:
        atexit.register(_finish_program, pid)  # first, so that it runs after the program's own

    outcome: Returned | Failure
    try:
        _apply_plan(plan, start)
        outcome = Returned(plan.task(), _slow_imports())
    except BaseException as error:
        if os.getpid() != pid or (plan.program and isinstance(error, SystemExit)):
            raise
        cause, pickles = (
            (error.error, error.pickles) if isinstance(error, PickledError) else (error, ())
        )
        sys.last_value = cause  # as the interpreter does, so that exit handlers know
        outcome = _describe(cause, pickles, rank)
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
    error, text = being_handled(), ""
    if isinstance(error, PickledError):
        error = error.error
    if error is not None and is_failure(error) and _judge(error, rank) <= Secondary.AFTER_OWN_ERROR:
        text = _format(error)
    if os.getpid() == pid:
        supervisor.send(Handling(text))


def _apply_plan(plan: Plan, start: Start) -> None:
    """Become what a process started just now by the caller would be."""
    os.environ.clear()
    os.environ.update({**plan.env, **start.variables, **plan.overrides})
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if threads := platform.threads_per_rank(plan.nodes.nprocs):
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    time.tzset()
    tempfile.tempdir = None
    refresh_imports(plan.path)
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


def _describe(error: BaseException, pickles: tuple[bytes, ...], rank: int) -> Failure:
    text, secondary = _format(error), _judge(error, rank)
    if isinstance(error, SystemExit):
        code = error.code or 0
        message = f"Rank {rank} called sys.exit({code!r}) instead of returning.\n\n{text}"
        return Failure(
            "died", message.rstrip(), rank, code if isinstance(code, int) else 1, secondary
        )
    return Failure(
        "raised",
        f"Rank {rank} raised:\n\n{text}".rstrip(),
        rank,
        -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1,
        secondary=secondary,
        pickles=pickles,
    )


def _format(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, own_frames_dropped(error)))


def _judge(error: BaseException, rank: int) -> Secondary:
    return (
        Secondary.YES if isinstance(error, SecondaryError) else secondary_errors.judge(error, rank)
    )


def own_frames_dropped(error: BaseException) -> TracebackType | None:
    """The traceback from where the user's code begins."""
    frames = error.__traceback__
    while frames and is_own_module(frames.tb_frame.f_globals.get("__name__")):
        frames = frames.tb_next
    return frames


def is_own_module(name: object) -> bool:
    return str(name).startswith(__name__.partition(".")[0] + ".")
