"""A rank's task: run the script as `python` would, with the hooks in place."""

import importlib.util
import os
import runpy
import sys
import tempfile
import traceback
from types import TracebackType

import torch
import torch.distributed as dist

import dist_launch
import dist_world

from .._records import Run
from .operators import Watcher
from .session import Session, script_line, wrap
from .steps import Steps

_OWN_RANKS = (
    "The script starts its own ranks with spawn. Let it call the function itself when a launcher "
    "has started it, as it would under torchrun."
)
_kept: list[object] = []


def warm_up() -> None:
    """Every optimizer imports the compiler. Once a rank has, dist-launch does so for later ones."""
    torch.compiler.set_stance("force_eager")


def run_script(run: Run) -> None:
    rank = dist.get_rank()
    _kept.append(dist.group.WORLD)  # on torch 2.6, its destructor can hang
    dist.barrier()
    dist.destroy_process_group()  # the script makes its own
    session = Session(run, rank)
    with open(os.devnull) as nothing, run.path(rank, "output").open("w") as output:
        for source, target in (nothing, 0), (output, 1), (output, 2):
            os.dup2(source.fileno(), target)
    # A script that is stopped cannot remove its temporary files.
    os.environ["TMPDIR"], tempfile.tempdir = str(run.folder), None

    # Ranks of a script that sets no seed differ, and one process repeats rank 0.
    if importlib.util.find_spec("numpy"):
        importlib.import_module("numpy.random")
    dist_world.seed_everything(0, per_rank=True)
    torch.compiler.set_stance("force_eager")
    steps = Steps(session)
    for launcher in (dist_launch, torch.multiprocessing):
        wrap(launcher, "spawn", lambda *_, **__: session.give_up(_OWN_RANKS))
    try:
        with Watcher(steps.on_draw, session.record):
            _run_as_main(run.argv)
    except BaseException as error:
        if os.getpid() != session.pid:
            raise
        if not isinstance(error, SystemExit) or error.code:
            traceback.print_exception(type(error), error, _without_our_frames(error))
            session.record.failed_line = script_line(
                [*traceback.walk_tb(error.__traceback__)][::-1]
            )
            steps.finish(has_failed=True)
            raise
    steps.finish()
    run.path(rank, "stopped").touch()


def _run_as_main(argv: list[str]) -> None:
    is_module = argv[0] == "-m"
    sys.argv[:] = argv[is_module:]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(argv[0])))
    if is_module:
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")


def _without_our_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames
