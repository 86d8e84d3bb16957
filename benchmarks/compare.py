"""dist-compare on right scripts and on planted faults, and its cost for large models."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "packages/dist-compare/tests"))

from compare_cases import FAULTS, RIGHT, SCRIPTS

VERDICTS = "same", "different", "cannot tell"


def cases(words: list[str], with_reports: bool) -> None:
    """A row for each case that has one of these words, or for all."""
    results, times = [], []
    for case in [*RIGHT, *FAULTS]:
        if words and not any(word in f"{case.what} {case.command} {case.cause}" for word in words):
            continue
        start = time.perf_counter()
        report = case.run()
        times.append(time.perf_counter() - start)
        causes = [each.cause for each in report.findings]
        results.append((case.cause, report.status, causes[:1] == [case.cause]))
        print(
            f"| {case.what} | {case.cause or 'none'} | {VERDICTS[report.status]} "
            f"| {', '.join(causes)} | {report.largest_difference or 0:.0e} | {times[-1]:.0f} s |",
            flush=True,
        )
        if with_reports or causes != [case.cause] * bool(case.cause) or report.status == 2:
            print(report, end="\n\n", flush=True)
    faults = [(status, is_named) for cause, status, is_named in results if cause]
    right = [status for cause, status, _ in results if not cause]
    print(
        f"{len(faults)} faults: {sum(status == 1 for status, _ in faults)} found, "
        f"{sum(is_named for _, is_named in faults)} with the right cause first.\n"
        f"{len(right)} right scripts: {right.count(1)} false alarms, "
        f"{right.count(2)} 'cannot tell'.\n"
        f"Seconds: median {statistics.median(times):.1f}, longest {max(times):.1f}."
    )


def cost(*command: object) -> tuple[float, float, float]:
    """Seconds, and the peaks in GB of all its processes' memory and of its temporary files."""
    memory = disk = 0
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        env = os.environ | {"TMPDIR": folder}
        process = psutil.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL)
        status = pool.submit(process.wait)
        while not status.done():
            with suppress(psutil.Error, OSError):  # a process or a file has just gone
                family = [process, *process.children(recursive=True)]
                memory = max(memory, sum(each.memory_full_info().pss for each in family))
                disk = max(disk, sum(path.stat().st_size for path in Path(folder).rglob("*")))
            time.sleep(0.2)
    if status.result():
        raise SystemExit(f"{command} exited with status {status.result()}.")
    return time.perf_counter() - start, memory / 1e9, disk / 1e9


def sizes() -> None:
    """Beside the same four steps under dist-launch."""
    for millions in (10, 100):
        arguments = "--nproc-per-node=3", SCRIPTS / "large.py", millions
        plain, ours = (
            cost(sys.executable, "-m", m, *arguments) for m in ("dist_launch", "dist_compare")
        )
        print(
            f"{millions} M parameters, 3 ranks: {ours[0]:.0f} s ({ours[0] / plain[0]:.1f}x), "
            f"{ours[1]:.1f} GB of memory ({ours[1] / plain[1]:.1f}x), {ours[2]:.2f} GB of disk"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases that have one of these")
    parser.add_argument("--reports", action="store_true", help="also those that are as expected")
    parser.add_argument("--sizes", action="store_true", help="the cost for large models instead")
    options = parser.parse_args()
    sizes() if options.sizes else cases(options.words, options.reports)
