"""The project's tasks. `nox --list` describes them; arguments after `--` go to the tool."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
TORCH_FREE = ["dist-world", "dist-rankzero"]
PACKAGES = [*TORCH_FREE, "dist-collectives", "dist-autograd", "dist-launch", "dist-compare"]
PYTHONS = ["3.10", "3.11", "3.12", "3.13"]
TORCHES = ["torch-oldest", "torch-default", "torch-newest"]
QUICK = "not (cuda or launchers or trainers or slow)"
SLOW = "slow and not cuda"
OPEN_CLIP = "open_clip_torch==4.3.0"  # its loss needs only torch
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"
GPU_SUMMARIES: list[str] = []
# Few, since each of their ranks imports torch.
FRESH_TESTS = {
    "collectives_values": ["test_known_answers", "test_containers_keep_their_types"],
    "autograd_checker": ["test_a_number_that_every_rank_draws_alike_is_not_the_cause"],
    "rankzero_first": ["test_nesting"],
    "launch_fixtures": ["TestInAClass"],
    "launch_stop": ["test_ranks_far_apart_stop_after_the_leader"],
}


def group(*names: str) -> list[str]:
    return list(nox.project.dependency_groups(PROJECT, *names))


def versions(torches: list[str]) -> list[str]:
    return [group(name)[0].partition("==")[2] for name in torches]


def project(folder: Path) -> dict:
    return nox.project.load_toml(folder / "pyproject.toml")["project"]


def install(session: nox.Session, *groups: str, packages: list[str] = PACKAGES) -> None:
    """Our packages go in by path and without dependencies, so no index is asked for their names."""
    # Compiling all of torch would take longer than the rest of the installation.
    session.install("--quiet", "--no-compile", *group(*groups, "editable"))
    install_editable(session, [Path("packages", name) for name in packages])
    # Without bytecode, each of the tests' thousands of ranks would compile the packages again.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""


def install_cpu_build(session: nox.Session) -> None:
    """On Linux the default wheel is the CUDA build, whose devices the simulator cannot replace."""
    wanted = ["--quiet", "--no-compile", "--no-deps", f"{group('torch-default')[0]}+cpu"]
    session.install(*wanted, success_codes=[0, 1])  # pip's own sources come first
    session.install(*wanted, f"--index-url={CPU_BUILDS}")


def install_editable(session: nox.Session, folders: Iterable[Path]) -> None:
    paths = [argument for folder in folders for argument in ("-e", str(folder))]
    session.install("--quiet", "--no-deps", "--no-build-isolation", *paths)


def pytest(session: nox.Session, markers: str, *arguments: str, **env: str) -> None:
    """Arguments after `--` come last, so that they can narrow the run."""
    session.run("pytest", "-n2", "-m", markers, *arguments, *session.posargs, env=env)


@nox.session
def demo(session: nox.Session) -> None:
    """Train a contrastive model on three ranks, and plot its loss beside one process's."""
    install(session, "torch-default", "runtime", "examples")
    session.run("python", "examples/train_digits.py", *session.posargs)


@nox.session
def retriever(session: nox.Session) -> None:
    """Fine-tune a pretrained retriever on three ranks, and check it. Downloads a 90 MB model."""
    install(session, "torch-default", "runtime", "retriever")
    session.run("python", "examples/finetune_retriever.py")


@nox.session
def tests(session: nox.Session) -> None:
    """The quick tests, on the default torch."""
    install(session, "torch-default", "test")
    pytest(session, QUICK)


@nox.session(name="tests-slow")
def tests_slow(session: nox.Session) -> None:
    """The tests that take many seconds or need a large library."""
    install(session, "torch-default", "test", "test-slow")
    pytest(session, SLOW)


@nox.session(name="tests-versions")
@nox.parametrize("torch", TORCHES[::2], ids=versions(TORCHES[::2]))
def tests_versions(session: nox.Session, torch: str) -> None:
    """What depends on the version of torch, on the oldest and the newest."""
    session.install("--quiet", "uv")  # which unpacks their gigabytes several times as fast as pip
    session.run_install("uv", "pip", "install", "--quiet", "--no-cache", *group(torch))
    install(session, torch, "test")
    # These two routes use torch as `gloo_only` does.
    pytest(session, "versions and not cuda", "-k", "not ([hosts- or [unlinked-)")


@nox.session
def ci(session: nox.Session) -> None:
    """Types and the slow, fresh, simulated and trainers' tests, in one environment."""
    install_cpu_build(session)
    # Also what .ci/run needs for the launchers. All at once, so that no pin undoes another's work.
    install(session, "torch-default", "test", "test-slow", "types", "trainers", "frameworks")
    session.run("mypy", "--strict")
    # tests-versions runs the others on both sides of this torch. Inductor's fault is its own.
    pytest(session, SLOW, "-k", "not versions or inductor")
    run_fresh(session)
    run_simulated(session)
    session.run("pytest", "-m", "trainers", "tests/trainers")


@nox.session(name="tests-full", venv_backend="none")
def tests_full(session: nox.Session) -> None:
    """Every test on each of its routes and sizes, on each supported torch. Takes over an hour."""
    os.environ["DIST_TESTS_FULL"] = "1"
    for name in [f"matrix({version})" for version in versions(TORCHES)] + ["tests-cuda-simulated"]:
        session.notify(name, session.posargs)


@nox.session
@nox.parametrize("torch", TORCHES, ids=versions(TORCHES))
def matrix(session: nox.Session, torch: str) -> None:
    """The quick and the slow tests on one torch. Narrow it with `-- packages/NAME -k ROUTE`."""
    install(session, torch, "test", "test-slow")
    pytest(session, "not (cuda or launchers or trainers)")


@nox.session(name="matrix-python")
@nox.parametrize(
    ("python", "torch"),
    [(PYTHONS[0], TORCHES[0]), (PYTHONS[-1], TORCHES[-1])],
    ids=["oldest", "newest"],
)
def matrix_python(session: nox.Session, torch: str) -> None:
    """The same on the oldest Python and torch, and on the newest."""
    matrix(session, torch)


@nox.session(name="tests-oldest-siblings")
def tests_oldest_siblings(session: nox.Session) -> None:
    """Each package's tests, or those named after `--`, with the oldest siblings that it allows."""
    install(session, "torch-default", "test")
    for name in session.posargs or PACKAGES[1:]:
        folders = {sibling: Path("packages", sibling) for sibling in PACKAGES}
        for requirement in project(folders[name])["dependencies"]:
            sibling, _, oldest = requirement.partition(">=")
            if sibling in folders and project(folders[sibling])["version"] != oldest:
                folders[sibling] = released(session, sibling, oldest)
        install_editable(session, folders.values())
        session.run("pytest", "-n2", "-m", QUICK, f"packages/{name}")


def released(session: nox.Session, name: str, version: str) -> Path:
    """A package's source at its release's tag."""
    folder, tag = Path(session.create_tmp(), f"{name}-{version}"), f"{name}-v{version}"
    command = ["git", "archive", f"--output={folder}.tar", f"{tag}:packages/{name}"]
    if subprocess.run(command).returncode:
        session.skip(f"This checkout lacks the tag {tag}. Fetch the history with its tags.")
    shutil.unpack_archive(f"{folder}.tar", folder)
    return folder


@nox.session(name="tests-fresh")
def tests_fresh(session: nox.Session) -> None:
    """A few tests on ranks that are fresh interpreters, and so have different hash seeds."""
    install(session, "torch-default", "test")
    run_fresh(session)


def run_fresh(session: nox.Session) -> None:
    chosen = [
        f"packages/dist-{file.partition('_')[0]}/tests/test_{file}.py::{name}"
        for file, names in FRESH_TESTS.items()
        for name in names
    ]
    env = {"DIST_LAUNCH_START_METHOD": "spawn", "PYTHONHASHSEED": "random"}
    session.run("pytest", *(session.posargs or chosen), env=env)


@nox.session(name="tests-python", python=PYTHONS)
def tests_python(session: nox.Session) -> None:
    """dist-world and dist-rankzero without torch."""
    install(session, "test-core", packages=TORCH_FREE)
    session.run("pytest", *(session.posargs or [f"packages/{name}" for name in TORCH_FREE]))


@nox.session(name="tests-launchers")
def tests_launchers(session: nox.Session) -> None:
    """Real torchrun, MPI, SLURM, Lightning, Accelerate and two hosts. Needs root: see .ci/run."""
    install(session, "torch-default", "test", "examples", "frameworks")
    session.run("pytest", "-m", "launchers", "tests/launchers", *session.posargs)


@nox.session(name="tests-trainers")
def tests_trainers(session: nox.Session) -> None:
    """Lightning, Accelerate, Hugging Face's Trainer and Hydra, against one process."""
    install(session, "torch-default", "runtime", "test-core", "trainers")
    session.run("pytest", "-m", "trainers", "tests/trainers", *session.posargs)


@nox.session(name="tests-cuda-simulated")
def tests_cuda_simulated(session: nox.Session) -> None:
    """The CUDA tests on three simulated GPUs. Needs g++."""
    install_cpu_build(session)
    install(session, "torch-default", "test", "test-slow")
    run_simulated(session)


def run_simulated(session: nox.Session) -> None:
    simulator = Path("tests/support/simulated_gpus").resolve()
    library = session.cache_dir.resolve() / "simulated_gpus.so"
    session.run_install("python", str(simulator / "build.py"), str(library))
    env = {
        "PYTHONPATH": str(simulator / "startup"),
        "SIMULATED_GPUS_LIBRARY": str(library),
        "SIMULATED_GPUS": "3",
    }
    # Or every test would be skipped and the session would pass.
    session.run("python", "-c", "import torch; assert torch.cuda.device_count() == 3", env=env)
    pytest(session, "cuda", **env)


@nox.session(name="tests-cuda")
@nox.parametrize("torch", TORCHES[1:], ids=versions(TORCHES[1:]))
def tests_cuda(session: nox.Session, torch: str) -> None:
    """The CUDA tests on real GPUs and both NCCLs, with a summary to paste. Skipped without one."""
    smi = shutil.which("nvidia-smi")
    if not smi or b"GPU 0" not in subprocess.run([smi, "-L"], capture_output=True).stdout:
        session.skip("nvidia-smi finds no GPU, so no CUDA test has run")
    install(session, torch, "test", "test-slow")
    session.install("--quiet", "--no-deps", OPEN_CLIP)
    summary = Path(session.create_tmp(), "summary.txt")
    summary.write_text(f"torch {versions([torch])[0]}: the run ended early. See above.\n")
    command = ["python", "benchmarks/gpu_report.py", f"--summary={summary}", *session.posargs]
    try:
        session.run(*command, env={"DIST_TESTS_FULL": "1"})
    finally:
        GPU_SUMMARIES.append(summary.read_text())
        print("\nTo paste into a report:\n", *GPU_SUMMARIES, sep="\n", flush=True)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code."""
    session.install("--quiet", *group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """mypy --strict on the source, against the default torch."""
    install(session, "torch-default", "runtime", "types")
    session.run("mypy", "--strict")


@nox.session(venv_backend="none")
def workflows(session: nox.Session) -> None:
    """actionlint, which must be on the PATH, on the GitHub workflows."""
    session.run("actionlint", *map(str, Path(".github/workflows").glob("*.yml")))


@nox.session(reuse_venv=False)
def build(session: nox.Session) -> None:
    """Build every sdist and wheel into dist/, and try each wheel with only what it declares."""
    session.install("--quiet", *group("build"))
    shutil.rmtree("dist", ignore_errors=True)
    for name in PACKAGES:
        session.run(
            "python", "-m", "build", "--outdir", f"dist/{name}", f"packages/{name}", silent=True
        )
    session.run("python", "tests/wheels/check_wheels.py", "dist")


@nox.session
def release(session: nox.Session) -> None:
    """Check a tag such as `-- dist-world-v0.2.0`, and build that package into dist/release."""
    name, _, version = "".join(session.posargs).rpartition("-v")
    if name not in PACKAGES:
        session.error(f"Pass a tag NAME-vVERSION, where NAME is one of {', '.join(PACKAGES)}.")
    folder = Path("packages", name)
    declared = project(folder)["version"]
    if version != declared:
        session.error(f"The tag says {version}, but {name} is {declared}. Correct one of them.")
    if f"## {version}" not in (folder / "CHANGELOG.md").read_text().splitlines():
        session.error(f"{folder}/CHANGELOG.md has no entry for {version}. Add one.")
    session.install("--quiet", *group("build"))
    shutil.rmtree("dist/release", ignore_errors=True)
    session.run("python", "-m", "build", "--outdir", "dist/release", str(folder))


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/, strictly."""
    session.install("--quiet", *group("docs"))
    session.run("mkdocs", "build", "--strict", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Every benchmark beside its peers, or those named after `--`."""
    install(session, "torch-default", "runtime", "bench")
    session.install("--quiet", "--no-deps", OPEN_CLIP)
    session.run("python", "benchmarks/run.py", *session.posargs)


@nox.session(name="bench-compare")
def bench_compare(session: nox.Session) -> None:
    """dist-compare on right scripts and planted faults, or with `-- --sizes` on large models."""
    install(session, "torch-default", "test", "trainers")
    session.run("python", "benchmarks/compare.py", *session.posargs)
