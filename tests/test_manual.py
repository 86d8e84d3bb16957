"""Every `python` block of the READMEs and the manual is a script that runs."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import dist_launch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
BLOCKS = [
    pytest.param(code, id=f"{page.relative_to(ROOT)}-{number}")
    for page in sorted(PAGES)
    for number, code in enumerate(BLOCK.findall(page.read_text()))
]


def run_as_a_script(path):
    """Make a rank look like a plain process: it starts far sooner than Python with torch."""
    import os
    import warnings

    import dist_world
    from leaving import destroy_all_groups

    destroy_all_groups()
    for name in {*dist_world.launcher_variables(), "TORCHELASTIC_USE_AGENT_STORE"}:
        os.environ.pop(name, None)
    os.chdir(path.parent)
    sys.argv = [str(path)]
    warnings.resetwarnings()
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("code", BLOCKS)
def test_block(code, tmp_path):
    script = tmp_path / "block.py"
    script.write_text(code)
    dist_launch.spawn(run_as_a_script, (script,), nprocs=1, backend="gloo", timeout=100)
