"""Run the CUDA tests on each NCCL that this torch has, time `clip_loss`, and write a summary."""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import losses
import torch
import torch.distributed as dist

import dist_launch

MOST_NAMES = 10


def implementations() -> dict[str, dict[str, str]]:
    """The variables that select each of those behind "nccl". A wheel may have only one."""
    new = getattr(dist, "ProcessGroupNCCL2", None)
    found = {} if new is None else {"nccl2": {"TORCH_DIST_USE_NCCL2": "1"}}
    if dist.ProcessGroupNCCL is not new:
        found["the older nccl"] = {"TORCH_DIST_USE_NCCL2": "0"}
    return found


def machine() -> list[str]:
    cards = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return [
        ", ".join(f"{count} x {name}" for name, count in cards.items()),
        f"torch {torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}",
    ]


def run_tests(variables: dict[str, str], arguments: list[str]) -> tuple[bool, list[str]]:
    """Whether they passed, and the lines that tell how."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-m", "cuda", f"--junitxml={results}"]
        status = subprocess.run([*command, *arguments], env=os.environ | variables).returncode
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    failed = [c.attrib["name"] for c in cases if c.findall("failure") or c.findall("error")]
    skipped = Counter(skip.attrib["message"] for case in cases for skip in case.iter("skipped"))
    passed = len(cases) - len(failed) - skipped.total()
    return status == 0 and passed > 0, [
        f"{passed} passed, {len(failed)} failed, pytest's status {status}",
        *(f"  {count} skipped: {reason}" for reason, count in sorted(skipped.items())),
        *(f"  failed: {name}" for name in failed[:MOST_NAMES]),
    ]


def time_the_loss(variables: dict[str, str], rows: int) -> tuple[bool, list[str]]:
    """Whether it agrees with open_clip's, and a line for each precision."""
    env, size = variables | {"OMP_NUM_THREADS": "1"}, torch.cuda.device_count()
    try:
        results = dist_launch.spawn(losses.on_gpus, (rows * size, 15), env=env, timeout=900)[0]
    except Exception as error:  # the tests' results are still worth reporting
        return False, [f"  clip_loss failed: {error!r}"[:300]]
    lines = []
    for precision, both in results.items():
        (ours, our_mb), (theirs, their_mb) = both.values()
        ours, theirs = statistics.median(ours) * 1e3, statistics.median(theirs) * 1e3
        lines.append(
            f"  clip_loss, {rows:,} rows a GPU, {precision}: {ours:.3g} ms and {our_mb:.0f} MB; "
            f"open_clip {theirs:.3g} ms and {their_mb:.0f} MB; {theirs / ours:.2f}x"
        )
    return True, lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"{__doc__} Other arguments go to pytest.")
    parser.add_argument("--summary", type=Path, required=True, help="the file to write")
    parser.add_argument("--rows", type=int, default=4096, help="of the loss, on each GPU")
    options, for_pytest = parser.parse_known_args()
    if not torch.cuda.is_available():  # every test would be skipped
        sys.exit(
            f"torch {torch.__version__} sees no GPU. Install a CUDA build that suits the driver."
        )
    summary, is_good = [], True
    for name, variables in implementations().items():
        have_passed, (total, *details) = run_tests(variables, for_pytest)
        agrees, timings = time_the_loss(variables, options.rows)
        summary += [f"{name}: {total}", *details, *timings]
        is_good &= have_passed and agrees
    options.summary.write_text("\n".join([*machine(), *summary, ""]))
    sys.exit(not is_good)
