"""Today's packages beside the releases, which come from the checkout's history."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from programs import run_in_a_group

ROOT = Path(__file__).parents[1]
RELEASES = {"0.1.0": "beac41c", "0.2.0": "91041d6"}


def unpack(version, folder):
    command = ["git", "archive", RELEASES[version], "packages", "tests/api"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the history of {version}")
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack("0.1.0", tmp_path_factory.mktemp("released"))


def entries(listing):
    """Each listed name, and the rest of its line."""
    lines = listing.read_text().splitlines()
    return dict(re.match(r"(?:class )?([\w.]+)(.*)", line).groups() for line in lines)


def parameters(signature):
    """Those that go by position, and those that go by name: each with its default."""
    args = ast.parse(f"def f{signature}: ...").body[0].args
    ordered = [arg.arg for arg in args.posonlyargs + args.args]
    defaults = [None] * (len(ordered) - len(args.defaults)) + args.defaults + args.kw_defaults
    names = ordered + [arg.arg for arg in args.kwonlyargs]
    named = {name: node and ast.unparse(node) for name, node in zip(names, defaults, strict=True)}
    return ordered, named | {"*": args.vararg is not None, "**": args.kwarg is not None}


@pytest.mark.parametrize("version", RELEASES)
def test_the_listings_have_only_grown(version, tmp_path):
    for listing in (unpack(version, tmp_path) / "tests/api").iterdir():
        assert_has_only_grown(listing, entries(ROOT / "tests/api" / listing.name))


def assert_has_only_grown(listing, now):
    classes = re.findall(r"^class ([\w.]+)", listing.read_text(), re.MULTILINE)
    for name, old in entries(listing).items():
        assert name in now
        if name in classes:
            assert set(re.findall(r"\w+", old)) <= {"object", *re.findall(r"\w+", now[name])}, name
        elif old:
            (old_order, old_named), (order, named) = parameters(old), parameters(now[name])
            assert order[: len(old_order)] == old_order, name
            assert old_named.items() <= named.items(), name
            assert all(named[added] for added in named.keys() - old_named.keys()), name


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_released_dist_autograd_passes_its_own_tests(released):
    package = released / "packages/dist-autograd"
    for path in package.glob("tests/*.py"):
        # The list of routes has another name now, and the advice for a DTensor was wrong.
        text = re.sub(r"(import |routes=)CPU\b", r"\1HOST", path.read_text())
        path.write_text(text.replace("DTensor.*to_local", "DTensor.*full_tensor"))
    (package / "tests/conftest.py").write_text(
        f"import dist_autograd\nassert dist_autograd.__file__.startswith({str(package)!r})\n"
    )
    # One route and few sizes are enough, since these tests are about the seam.
    chosen = "(shm-2 or shm-3) and not break_the_graph and not one_graph"
    command = [sys.executable, "-m", "pytest", "-q", "-c", ROOT / "pyproject.toml", "-k", chosen]
    env = {**os.environ, "PYTHONPATH": f"{package / 'src'}:{os.environ.get('PYTHONPATH', '')}"}
    subprocess.run([*command, package / "tests"], env=env, check=True, timeout=380)


PROGRAM = """
import dist_collectives as dc

for _ in range(2):
    try:
        dc.all_reduce(1, timeout=30)
    except dc.MismatchError as error:
        print(error)
destroy_all_groups()
"""


@pytest.mark.slow
def test_a_rank_with_the_released_dist_collectives_is_told_so(released, tmp_path):
    old = f"{released / 'packages/dist-collectives/src'}:{os.environ.get('PYTHONPATH', '')}"
    for output in run_in_a_group(PROGRAM, [{}, {"PYTHONPATH": old}], tmp_path):
        assert output.count("different protocol versions") == 2
