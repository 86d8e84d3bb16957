"""The `dist-compare` command."""

import argparse
import dataclasses
import json
import os
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from ._api import STEPS, TIMEOUT, compare
from ._report import CANNOT_TELL, FIXES


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dist-compare",
        description="Check that a script trains on several ranks as it does on one process. "
        "It starts the script several times, and stops it after a few optimizer steps.",
        epilog="Status 0: it does. Status 1: it does not. Status 2: cannot tell.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--nproc-per-node", "--nproc_per_node", type=int, required=True, metavar="N")
    add("--steps", type=int, default=STEPS, help="optimizer steps to compare (%(default)s)")
    add(
        "--allow",
        action="append",
        default=[],
        metavar="CAUSE",
        help=f"a difference that is meant: {', '.join(FIXES)}",
    )
    add("--one-process-args", metavar="ARGS", help="the script's arguments for one process")
    add("--timeout", type=float, default=TIMEOUT, help="seconds for each run (%(default)g)")
    add("--json", type=Path, metavar="FILE", help="also write the report there")
    add("-m", dest="module", action="store_true", help="the script is a module's name")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="the script's own")
    return parser


def main() -> int:
    """Run the command, and return its exit status."""
    parser, words = _parser(), sys.argv[1:]
    if "--one-process-args" in words[:-1]:  # argparse would take "--fast" for an option of ours
        at = words.index("--one-process-args")
        words[at : at + 2] = ["=".join(words[at : at + 2])]
    options = parser.parse_args(words)
    if options.json and (options.json.is_dir() or not os.access(options.json.parent, os.W_OK)):
        parser.error(f"--json {options.json} cannot be written. Pass a file in an existing folder.")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the records are removed
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    # Importing torch makes temporary folders, which the process that forks the ranks would leave.
    scratch = os.environ["TMPDIR"] = tempfile.mkdtemp(prefix="dc")
    try:
        report = compare(
            [*["-m"] * options.module, options.script, *options.arguments],
            nprocs=options.nproc_per_node,
            steps=options.steps,
            allow=options.allow,
            one_process_args=options.one_process_args,
            timeout=options.timeout,
        )
    except ValueError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception:  # Python's own status, 1, would be a verdict
        traceback.print_exc()
        return CANNOT_TELL
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    print(report)
    if options.json:
        options.json.write_text(json.dumps(dataclasses.asdict(report), indent=2) + "\n")
    return report.status
