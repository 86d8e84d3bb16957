"""The code in the READMEs and the manual runs, and prints what they show.

A `python` block is a whole script. A `py` block is a fragment, unless its title names a file.
"""

import ast
import os
import re
import runpy
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch

import dist_compare
import dist_launch
from full_run import only_in_full
from meshes import needs_fsdp2

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")]
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
needs_recorder = pytest.mark.skipif(torch.__version__ < "2.10", reason="it records no Gloo calls")


class Block(NamedTuple):
    language: str
    title: str
    text: str
    output: str | None


def blocks(page):
    found = BLOCK.findall(page.read_text())
    outputs = [text if title == "output" else None for _, title, text in found[1:]]
    return [Block(*block, output) for block, output in zip(found, [*outputs, None], strict=False)]


SCRIPTS = [
    pytest.param(
        block,
        id=f"{page.relative_to(ROOT)}-{number}",
        marks=[pytest.mark.slow] * ("spawn(" in block.text and page.parent != ROOT)
        + [needs_fsdp2] * ("fully_shard" in block.text),
    )
    for page in sorted(PAGES)
    for number, block in enumerate(block for block in blocks(page) if block.language == "python")
]


def run_as_a_script(path):
    """Make a rank look like a plain process: it starts far sooner than Python with torch."""
    import os
    import warnings

    import dist_world
    from dist_launch._run import caller
    from leaving import destroy_all_groups

    destroy_all_groups()
    for name in {*dist_world.launcher_variables(), "TORCHELASTIC_USE_AGENT_STORE"}:
        os.environ.pop(name, None)
    if "fully_shard" in path.read_text():  # or each rank of its first launch would import them
        caller.preload(["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"])
    os.chdir(path.parent)
    sys.argv = [str(path)]
    warnings.resetwarnings()
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("block", SCRIPTS)
def test_script(block, tmp_path, capfd):
    script = tmp_path / "block.py"
    script.write_text(block.text)
    dist_launch.spawn(run_as_a_script, (script,), nprocs=1, backend="gloo", timeout=100)
    if block.output is not None:  # ranks print in any order
        assert sorted(capfd.readouterr().out.splitlines()) == sorted(block.output.splitlines())


def edit(path, code):
    """As a reader would: a function replaces the one of its name, and the rest goes on top."""
    if not path.exists():
        path.write_text(code)
        return
    new = ast.parse(code).body
    names = {node.name for node in new if isinstance(node, ast.FunctionDef)}
    *old, guard = ast.parse(path.read_text()).body
    kept = [node for node in old if getattr(node, "name", None) not in names]
    path.write_text(ast.unparse(ast.Module([*kept, *new, guard], [])))


def without_times(line):
    return re.sub(r"\b[\d.]+ ?s\b( \([\d:]+\))?", "some seconds", line.rstrip())


def run_until_shown(command, expected, folder, ends):
    """These lines come in this order, among any others. Unless it `ends`, it is then killed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | {"PATH": path}
    due, seen = [without_times(line) for line in expected.splitlines() if line], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(["sh", "-ec", command], cwd=folder, env=env, **pipes) as process:
        try:
            for line in process.stdout:
                seen.append(line)
                if due and without_times(line).endswith(due[0]):
                    del due[0]
                if not due and not ends:
                    break
            assert not due, "".join(seen)
            assert not ends or process.wait() == 0, "".join(seen)
        finally:
            with suppress(psutil.NoSuchProcess):  # a launcher then ends its ranks
                shell = psutil.Process(process.pid) if process.poll() is None else None
                for member in [*shell.children(), shell] if shell else []:
                    member.terminate()


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("page", "ends", "with_fsdp2"),
    [
        ("tutorial.md", True, False),
        pytest.param("tutorial.md", True, True, marks=[needs_fsdp2, only_in_full]),
        pytest.param("hangs.md", False, False, marks=needs_recorder),
        ("errors.md", False, False),
    ],
)
def test_following_a_page_step_by_step(page, ends, with_fsdp2, tmp_path):
    steps = blocks(ROOT / "docs" / page)
    assert any(block.language == "sh" for block in steps)
    swaps = [block.text for block in steps if block.title == "FSDP2" and with_fsdp2]
    for block in steps:
        if block.title.endswith(".py"):
            code = block.text
            for swap in swaps:
                code = re.sub(".*DistributedDataParallel.*\n", swap, code)
            edit(tmp_path / block.title, code)
        elif block.language == "sh":
            run_until_shown(block.text, block.output, tmp_path, ends)


def test_the_readme_quotes_a_mismatch_that_is_checked():
    (quoted,) = [block.text for block in blocks(ROOT / "README.md") if block[:2] == ("text", "")]
    assert quoted in [block.output for block in blocks(ROOT / "docs/errors.md")]


@pytest.mark.slow
def test_the_readme_quotes_a_real_report():
    (quoted,) = [block.text for block in blocks(ROOT / "README.md") if block.title == "report"]
    report = dist_compare.compare([ROOT / "examples/mean_of_means.py"], nprocs=3)
    noise = re.compile(r"\d\.\de-0[5-9]$", re.MULTILINE)
    assert noise.sub("", f"{report}\n") == noise.sub("", quoted)


@pytest.mark.slow
@only_in_full
@needs_fsdp2
@pytest.mark.parametrize("layout", ["DDP", "FSDP2", "HSDP"])
def test_the_checkpoint_recipe_passes_dist_compare(layout, tmp_path):
    """One process gets no wrapper, since the recipe's meshes are for four ranks."""
    functions = blocks(ROOT / "docs/recipes/checkpoints.md")[0].text.partition("def compare")[0]
    main = "import sys\nwith dist_launch.init('gloo'): train(sys.argv[1], 'never saved')"
    (script := tmp_path / "train.py").write_text(functions + main)
    assert dist_compare.compare([script, layout], nprocs=4, one_process_args="alone")
