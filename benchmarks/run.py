"""Run the benchmarks, or the ones named, and print medians, spread and ratios. Needs Linux."""

import argparse
import os
import platform
import statistics
from pathlib import Path

import clipping
import collectives
import imports
import launch
import losses
import roofline
import samplers
import torch
import watch
from matplotlib.figure import Figure
from measuring import on_ranks
from tqdm import tqdm

from dist_launch._run.caller import preload

PLOT = Path("outputs/benchmark.png")


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def show(row: str, samples: dict[str, list[float]], ours: int, megabytes=None) -> None:
    """The first `ours` contenders are ours, and get their speed-up over the fastest other."""
    medians = {name: statistics.median(times) for name, times in samples.items()}
    fastest_peer = min(list(medians.values())[ours:], default=None)
    tqdm.write(row)
    for index, (name, times) in enumerate(samples.items()):
        low, _, high = statistics.quantiles(times, method="inclusive") if times[1:] else times * 3
        line = f"  {name:24}{duration(medians[name]):>10}"
        line += f"  {f'(quartiles {duration(low)} to {duration(high)})':34}"
        line += f"mean {duration(statistics.mean(times)):9}"
        line += f"{megabytes[name]:7.0f} MB extra" if megabytes else ""
        if index < ours and fastest_peer:
            line += f"  {fastest_peer / medians[name]:5.2f}x"
        tqdm.write(line.rstrip())


def show_with_memory(row: str, results: dict[str, tuple[list[float], float]], ours: int) -> None:
    samples, megabytes = ({name: pair[i] for name, pair in results.items()} for i in (0, 1))
    show(row, samples, ours, megabytes)


def plot(rows: dict[str, dict[str, list[float]]]) -> None:
    figure = Figure(figsize=(7, 8.5), layout="constrained")
    heights = [len(samples) for samples in rows.values()]
    panels = figure.subplots(len(rows), height_ratios=heights)
    for axes, (row, samples) in zip(panels, rows.items(), strict=True):
        medians = [statistics.median(times) for times in samples.values()]
        colours = ["#1f3864", "#7f9bd1"] + ["#bbbbbb"] * (len(samples) - 2)
        bars = axes.barh(list(samples), medians, color=colours)
        axes.bar_label(bars, [duration(median) for median in medians], padding=3)
        axes.set_title(row, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.2 * max(medians)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=110)
    tqdm.write(f"plot: {PLOT}")


def peers(ranks: int, rounds: int, turn: float = 0.03, with_plot: bool = False) -> None:
    rows = on_ranks(ranks, collectives.beside_peers, rounds, turn)[0]
    for row, samples in rows.items():
        show(f"{row}, {ranks} ranks", samples, ours=2)
    if with_plot:
        plot(rows)


def unchecked() -> None:
    for ranks, *settings in [(2, None, 15, 0.03), (6, 2, 15, 0.03), (64, 8, 5, 0.2)]:
        for row, samples in on_ranks(ranks, collectives.unchecked, *settings)[0].items():
            show(f"{row}, {ranks} ranks", samples, ours=1)


def _count_ours(samples: dict[str, list[float]]) -> int:
    return sum(name.startswith("our") for name in samples)


def floors() -> None:
    for row, samples in on_ranks(2, collectives.floors)[0].items():
        show(f"{row}, 2 ranks", samples, ours=_count_ours(samples))


def scaling() -> None:
    for row, results in on_ranks(2, collectives.scaling)[0].items():
        show_with_memory(row, results, ours=2)
    for row, samples in on_ranks(1, collectives.one_process)[0].items():
        show(row, samples, ours=0)


def hosts() -> None:
    preload(["mmengine.dist", "torch._dynamo"])  # or each of 64 ranks would hold a copy
    for count, ranks in [(8, 8), (64, 1)]:
        for row, samples in on_ranks(count * ranks, collectives.across_hosts, ranks, 7)[0].items():
            show(f"{row}, {count} hosts of {ranks}", samples, ours=_count_ours(samples))


def overlap() -> None:
    for row, samples in on_ranks(2, collectives.overlap)[0].items():
        show(f"{row} of 51 MB on Gloo, and a wait as long", samples, ours=1)


def loss() -> None:
    for batch, rounds in [(512, 31), (16_384, 3)]:
        results = on_ranks(2, losses.beside_open_clip, batch, rounds)[0]
        show_with_memory(f"CLIP loss, batch {batch:,}", results, ours=1)


def large_loss() -> None:
    show_with_memory("CLIP loss, batch 65,536", on_ranks(2, losses.alone, 65_536)[0], ours=1)


def info_nce() -> None:
    for with_ids in (False, True):
        results = on_ranks(2, losses.beside_full_logits, 16_384, with_ids, 3)[0]
        row = "InfoNCE, 16,384 queries with one negative each" + ", masked by id" * with_ids
        show_with_memory(row, results, ours=1)


def cached_backward() -> None:
    results = on_ranks(2, losses.beside_plain_backward, 256, 16, 5)[0]
    show_with_memory("a small transformer, 256 rows a rank in 16 chunks", results, ours=1)


def clip() -> None:
    for width in (32, 512):
        samples = on_ranks(2, clipping.beside_torch, width)[0]
        show(f"clipping 300 tensors under FSDP2, layers of {width}, 2 ranks", samples, ours=1)


def meter() -> None:
    for function in (collectives.meter, collectives.replicas):
        for row, samples in on_ranks(2, function)[0].items():
            show(f"{row}, 2 ranks", samples, ours=2)


def shuffles() -> None:
    for row, samples in samplers.measure().items():
        show(row, samples, ours=2)


def gpu_estimate() -> None:
    for rows, batch in [(4096, 32_768), (512, 32_768)]:
        estimates = roofline.beside_open_clip(rows, batch)
        peer = estimates["open_clip, autocast"]
        tqdm.write(f"CLIP loss, {rows:,} of {batch:,} rows: estimated for an H100, not measured")
        for name, estimate in estimates.items():
            tqdm.write(
                f"  {name:24}{duration(estimate.seconds):>10}  ({duration(estimate.work)} and "
                f"{estimate.launches} launches)"
                f"  {estimate.seconds / peer.seconds:.2f} of open_clip's"
            )


def launches() -> None:
    for row, samples in launch.measure().items():
        show(row, samples, ours=1)


def hang_report() -> None:
    for name, share in on_ranks(2, watch.overhead)[0].items():
        tqdm.write(f"the hang report, 2 ranks: {name:30}{share:8.4f}%")


def import_costs() -> None:
    for name, value in imports.measure().items():
        tqdm.write(f"{name:28}{value:8.2f}")


BENCHMARKS = {
    "peers": lambda: peers(2, rounds=31, with_plot=True),
    "peers-blocks": lambda: peers(2, rounds=2, turn=0.5),
    "peers-4": lambda: peers(4, rounds=9),
    "peers-8": lambda: peers(8, rounds=5),
    "unchecked": unchecked,
    "floors": floors,
    "scaling": scaling,
    "hosts": hosts,
    "overlap": overlap,
    "loss": loss,
    "large-loss": large_loss,
    "info-nce": info_nce,
    "cached-backward": cached_backward,
    "clipping": clip,
    "meter": meter,
    "samplers": shuffles,
    "gpu-estimate": gpu_estimate,
    "launch": launches,
    "watch": hang_report,
    "imports": import_costs,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark {', '.join(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores")
    for name in (bar := tqdm(names)):
        bar.set_description(name)
        BENCHMARKS[name]()
