"""The pages show the examples' own code and result. This needs none of the trainers."""

import re

import pytest
from one_process import example_line
from trainer_runs import EXAMPLES, ROOT

BLOCK = re.compile(r"^```(?:py|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["trainers.md", "recipes/hydra.md"])
def test_each_block_is_part_of_an_example(page):
    sources = [path.read_text() for path in EXAMPLES.iterdir() if path.suffix in (".py", ".yaml")]
    blocks = BLOCK.findall((ROOT / "docs" / page).read_text())
    assert blocks
    for block in blocks:
        assert any(block in source for source in sources), block


def test_the_page_shows_the_result_of_one_process():
    assert f"```text\n{example_line()}\n```" in (ROOT / "docs" / "trainers.md").read_text()
