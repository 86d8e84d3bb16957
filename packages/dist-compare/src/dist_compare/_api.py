"""`compare`, and the checks of its arguments."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ._comparison import Comparison
from ._records import Run
from ._report import DIFFERENT, FIXES, Report

STEPS, TIMEOUT = 4, 120.0
_SMALL = 2**-10
_HIDDEN = (
    "The script's own clipping hides this while the gradients are large, so both runs had their "
    "loss scaled down."
)


def compare(
    argv: Sequence[str | os.PathLike[str]],
    *,
    nprocs: int,
    steps: int = STEPS,
    allow: Iterable[str] = (),
    one_process_args: str | Sequence[str] | None = None,
    timeout: float = TIMEOUT,
) -> Report:
    """Check that a script trains on `nprocs` ranks as it does on one process.

    The script starts several times, with its side effects, and is stopped after a few steps.

    Args:
        argv: The script and its arguments, or `"-m"`, a module and its arguments.
        nprocs: The number of ranks, 2 or more. An odd one shows more faults.
        steps: How many steps of each optimizer to compare.
        allow: Causes that are meant, such as `"batch-norm"`.
        one_process_args: All the script's arguments for the one process, if it needs others.
        timeout: The seconds that each run may take.

    Examples:
        >>> report = compare(["train.py", "--lr", "0.1"], nprocs=3)  # doctest: +SKIP
        >>> assert report.status == 0, report  # doctest: +SKIP
    """
    words = _words("argv", argv)
    start = words[: 1 + (words[:1] == ["-m"])]
    if start in ([], ["-m"]) or (start[0] != "-m" and not os.path.exists(start[0])):
        raise ValueError(
            f"There is no script {shlex.join(start)!r}. Pass its path, or -m and a module."
        )
    for name, value, least in ("nprocs", nprocs, 2), ("steps", steps, 1):
        if type(value) is not int or value < least:
            raise ValueError(f"{name}={value!r} leaves nothing to compare. Pass {least} or more.")
    if not (isinstance(timeout, (int, float)) and timeout > 0):
        raise ValueError(f"timeout={timeout!r} is not a length of time. Pass seconds.")
    if isinstance(one_process_args, str):
        one_process_args = shlex.split(one_process_args)
    own = (
        words if one_process_args is None else start + _words("one_process_args", one_process_args)
    )
    allowed = _causes(allow)

    def compare_with(loss_factor: float, title: str) -> tuple[Report, bool]:
        # A short name, since the script's Unix sockets go there too.
        with tempfile.TemporaryDirectory(prefix="dc") as folder:
            run = Run(Path(folder), "ranks", title, words, nprocs, steps, "batch-norm" in allowed)
            comparison = Comparison(replace(run, loss_factor=loss_factor), own, allowed, timeout)
            return comparison.report(), comparison.needs_a_smaller_loss

    report, needs_a_smaller_loss = compare_with(1, f"{nprocs} ranks")
    if report and needs_a_smaller_loss:
        unclipped, _ = compare_with(_SMALL, f"{nprocs} ranks, below the clipping")
        if unclipped.status == DIFFERENT:
            unclipped.notes.append(_HIDDEN)
            return unclipped
        if unclipped:
            report.not_compared = unclipped.not_compared
    return report


def _words(name: str, given: object) -> list[str]:
    if not isinstance(given, (list, tuple)):
        raise TypeError(f"{name} is a {type(given).__name__}. Pass a list of strings.")
    return list(map(str, given))


def _causes(allow: Iterable[str]) -> set[str]:
    known = {re.sub("[^a-z]", "", cause): cause for cause in FIXES}
    given = [
        word for word in (allow if isinstance(allow, str) else ",".join(allow)).split(",") if word
    ]
    try:
        return {known[re.sub("[^a-z]", "", word.lower())] for word in given}
    except KeyError:
        raise ValueError(
            f"Cannot allow {', '.join(given)}. Choose from {', '.join(FIXES)}."
        ) from None
