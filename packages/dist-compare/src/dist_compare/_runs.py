"""Start the script, and say why if a run did not get through its steps."""

import functools
import re
import sys
import textwrap
from typing import NamedTuple

import dist_launch

from ._rank.main import run_script, warm_up
from ._rank.session import LIBRARIES
from ._records import Record, Run
from ._report import listed

_LAST_LINES, _LONGEST_LINE = 10, 160


class Outcome(NamedTuple):
    """`failure` is empty if every rank has ended by itself or was stopped by us."""

    records: list[Record]
    failure: str = ""
    output: str = ""


@functools.cache
def _warm_up() -> None:
    dist_launch.spawn(warm_up, nprocs=1, backend="gloo")


def start(run: Run, timeout: float) -> Outcome:
    print(f"dist-compare: {run.title}: starting", file=sys.stderr, flush=True)
    _warm_up()
    error: Exception | None = None
    try:
        dist_launch.spawn(
            run_script,
            (run,),
            nprocs=run.nprocs,
            backend="gloo",
            timeout=timeout,
            shutdown_timeout=0,
        )
    except Exception as raised:  # also when we have stopped the ranks
        error = raised
    records = [run.read(rank) for rank in range(run.nprocs)]
    if obstacle := next((record.obstacle for record in records if record.obstacle), ""):
        return Outcome(records, obstacle)
    unfinished = [rank for rank, record in enumerate(records) if not record.is_finished]
    if not unfinished:
        return Outcome(records)

    who = "As one process, the script" if run.ranks else f"On {run.nprocs} ranks, the script"
    fix = "Make it run under dist-launch or torchrun first."
    if run.ranks:
        fix = "It runs as a group of one, on all ranks' samples at once. If it needs other "
        fix += "arguments for that, such as a layout or a batch size, pass --one-process-args."
    rank = (
        getattr(error, "rank", None) or getattr(getattr(error, "__cause__", None), "rank", 0) or 0
    )
    if isinstance(error, dist_launch.LaunchTimeout) and error.stacks:
        rank = unfinished[0]
        what = f"did not finish within {timeout:g} s. {_whereabouts(error.stacks)}"
        fix = (
            "If it hangs, make every rank run the same collectives. If it is slow, raise --timeout."
        )
    elif isinstance(error, dist_launch.RankDied) and records[rank].is_finished:
        what = f"took its steps on rank {rank}, but not on rank {listed(unfinished)}."
        fix, rank = "Make every rank take the same steps.", unfinished[0]
    elif isinstance(error, dist_launch.RankDied):
        what = f"exited with status {error.exitcode}{f' on rank {rank}' * (run.nprocs > 1)}."
    else:
        summary = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        summary = textwrap.shorten(summary, _LONGEST_LINE)
        line = records[rank].failed_line
        what = f"failed{f' on rank {rank}' * (run.nprocs > 1)}{line and f' in {line}'}"
        what += f" with {summary}."
    return Outcome(records, f"{who} {what} {fix}", last_output(run, rank))


def _whereabouts(stacks: dict[int, str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        frames = re.findall(r'File "(.*)", line (\d+)', stack.rpartition("\n\nThread")[2])
        own = [
            (path, line)
            for path, line in frames
            if not path.startswith(LIBRARIES) and not re.search(r"/src/dist_\w+/", path)
        ]
        for path, line in own[:1]:
            ranks.setdefault(f"{path.rpartition('/')[2]}:{line}", []).append(rank)
    return " ".join(f"Rank {listed(some)} was at {line}." for line, some in [*ranks.items()][:4])


def last_output(run: Run, rank: int) -> str:
    path = run.path(rank, "output")
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 20_000, 0))
        lines = file.read().decode(errors="replace").splitlines()
    kept = [line[:_LONGEST_LINE] for line in lines if line.strip(" ^~")]
    return "\n".join(kept[-_LAST_LINES:])
