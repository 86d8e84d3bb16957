"""Try the wheels, and the last commit by its git URL, outside the checkout: `nox -s build`.

One environment gains a wheel's declared dependencies, runs it, and loses our packages again, so
torch is installed only once. NumPy comes last, with the example's own dependencies.
"""

import itertools
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parents[2]
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
FAULTY = ROOT / "examples/mean_of_means.py"

TWO_RANKS = """
import os, sys, torch, torch.distributed as dist
url = f"file://{os.getcwd()}/store-{os.getpid()}"
rank = int(os.fork() == 0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", url, rank=rank, world_size=2)
%s
dist.barrier()
os._exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
"""
# Each package, the siblings that it needs, and a program that uses it.
CHECKS = [
    (
        "world",
        [],
        "import dist_world as w, dist_world.compat; assert list(w.shard('ab')) == ['a', 'b']",
    ),
    (
        "rankzero",
        ["world"],
        "import dist_rankzero as r, dist_rankzero.compat; assert r.rank_zero_broadcast(int)() == 0",
    ),
    (
        "collectives",
        ["world"],
        TWO_RANKS % "import dist_collectives as c, dist_collectives.compat\n"
        "assert c.all_gather_object([rank, torch.ones(1)])[1][0] == c.all_reduce(rank) == 1",
    ),
    (
        "autograd",
        ["world", "collectives"],
        TWO_RANKS % "import dist_autograd as a, dist_autograd.compat\n"
        "x = torch.ones(1, requires_grad=True)\n"
        "a.all_gather(x).sum().backward(); assert x.grad == 2",
    ),
    (
        "launch",
        ["world"],
        "import dist_launch as l, dist_launch.compat, torch\n"
        "assert l.spawn(lambda: torch.tensor(torch.distributed.get_rank()), nprocs=2) == [0, 1]",
    ),
    (
        "compare",
        ["world", "launch"],
        "import dist_compare as c\n"
        f"assert c.compare([{str(FAULTY)!r}], nprocs=3).findings[0].cause == 'mean-of-means'",
    ),
]


def main(dist: Path, folder: Path) -> None:
    venv.create(folder / "env", with_pip=True)

    def python(*arguments: object) -> None:
        command = [folder / "env/bin/python", *map(str, arguments)]
        subprocess.run(command, cwd=folder, check=True, timeout=1800)

    def install(*requirements: object) -> None:
        python(
            "-m", "pip", "install", "--quiet", "--constraint", folder / "torch.txt", *requirements
        )

    def wheels(*names: str) -> list[Path]:
        return [next((dist / f"dist-{name}").glob("*.whl")) for name in names]

    def urls(*names: str) -> list[str]:
        return [f"git+{ROOT.as_uri()}#subdirectory=packages/dist-{name}" for name in names]

    (folder / "torch.txt").write_text(nox.project.dependency_groups(PROJECT, "torch-default")[0])
    for (name, siblings, program), source in itertools.product(CHECKS, [wheels, urls]):
        install(*source(name, *siblings))
        python("-m", "pip", "check")
        absent = ["numpy"] + ["torch"] * (name in ("world", "rankzero"))
        python("-c", f"import importlib.util as u; assert not any(map(u.find_spec, {absent}))")
        python("-W", "ignore", "-c", program)
        python("-m", "pip", "uninstall", "-qy", *(f"dist-{n}" for n in (name, *siblings)))
        print(f"dist-{name} works from {source.__name__}, with only what it declares", flush=True)

    install(*wheels(*(name for name, _, _ in CHECKS)))
    install(*nox.project.dependency_groups(PROJECT, "examples", "types"))
    python("-m", "mypy", "--strict", shutil.copy(ROOT / "tests/wheels/downstream.py", folder))
    python(shutil.copy(ROOT / "examples/train_digits.py", folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), Path(scratch))
