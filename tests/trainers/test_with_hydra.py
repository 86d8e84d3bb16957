"""Hydra with `spawn`: the recipe, and what the ranks see with and without it."""

import json
import re
from pathlib import Path

import pytest
from trainer_runs import DEADLINE, EXAMPLES, ROOT, run_python

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(DEADLINE + 20)]


def without_times(log):
    return sorted(re.findall(r"^\[[^]]*\](\[train\].*)", log, re.MULTILINE))


def lines_for(lr):
    return [f"[train][INFO] - rank {rank} trains with lr={lr}" for rank in range(2)]


def assert_has_run(folder, lr):
    assert without_times((folder / "with_hydra.log").read_text()) == lines_for(lr)
    assert (folder / "result.txt").read_text() == f"lr={lr}"


def test_the_ranks_share_one_folder_and_one_log(tmp_path):
    output = run_python(EXAMPLES / "with_hydra.py", "lr=0.5", cwd=tmp_path)
    page = (ROOT / "docs" / "recipes" / "hydra.md").read_text()
    assert without_times(output) == without_times(page) == lines_for(0.5)
    (folder,) = tmp_path.glob("outputs/*/*")
    assert_has_run(folder, 0.5)


def test_each_job_of_a_sweep_has_its_own_folder_and_log(tmp_path):
    run_python(EXAMPLES / "with_hydra.py", "--multirun", "lr=0.2,0.3", cwd=tmp_path)
    (sweep,) = tmp_path.glob("multirun/*/*")
    assert_has_run(sweep / "0", 0.2)
    assert_has_run(sweep / "1", 0.3)


@pytest.fixture(scope="module")
def output_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hydra")
    script = Path(__file__).with_name("hydra_scenarios.py")
    run_python(script, "hydra.job.chdir=true", "hydra.run.dir=run", cwd=folder)
    return folder / "run"


@pytest.fixture(scope="module")
def seen(output_dir):
    return json.loads((output_dir / "seen.json").read_text())


@pytest.mark.parametrize("key", ["output_dir", "year", "custom"])
def test_a_rank_lacks_the_resolvers_of_hydra_and_of_the_script(seen, key):
    for rank in seen["unresolved"]:
        assert rank[key].startswith("UnsupportedInterpolationType")


def test_a_reference_to_another_key_needs_no_resolving(seen):
    assert [rank["copy"] for rank in seen["unresolved"]] == [0.1, 0.1]


def test_a_resolver_that_the_ranks_have_runs_once_on_each(seen):
    assert len({rank["run_id"] for rank in seen["unresolved"]}) == 2
    assert [rank["rank"] for rank in seen["unresolved"]] == ["0", "1"]


def test_a_resolved_config_is_the_same_on_every_rank(seen, output_dir):
    first, second = seen["resolved"]
    assert first == second
    assert (first["output_dir"], first["custom"], first["rank"]) == (str(output_dir), 0.2, "unset")
    assert first["year"].isdigit()


def test_a_rank_has_no_hydra_config(seen):
    assert {rank["HydraConfig"] for rank in seen["resolved"]} == {
        "ValueError: HydraConfig was not set"
    }


def test_the_ranks_start_in_the_folder_that_hydra_changed_to(seen, output_dir):
    assert [rank["cwd"] for rank in seen["resolved"]] == [str(output_dir)] * 2
