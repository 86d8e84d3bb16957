"""The ``ranks`` marker: used here, and watched from outside where tests are meant to fail."""

import dataclasses
import functools
import json
import pickle
import sys
import warnings
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
from launch_helpers import run, total, write


@pytest.fixture
def numbers():
    return [3, 5, 7]


@dataclasses.dataclass
class Record:
    value: int


def with_extra(test):
    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        assert test(*args, **kwargs) == "ran"

    return wrapper


@pytest.mark.ranks(1, 3, backend="gloo")
@pytest.mark.parametrize("record", [Record(2)])
@with_extra
def test_parameters_fixtures_and_decorators(record, numbers, tmp_path):
    assert total(numbers[dist.get_rank()]) == sum(numbers[: dist.get_world_size()])
    assert pickle.loads(pickle.dumps(record)) == Record(2)
    assert tmp_path.is_dir()
    return "ran"


@pytest.mark.ranks(2)
class TestInAClass:
    def setup_method(self):
        self.prepared = 4

    def test_state_and_raises(self):
        with pytest.raises(ZeroDivisionError):
            total(self.prepared) / 0
        assert total(self.prepared) == 8

    @pytest.mark.filterwarnings("error", "ignore:harmless")
    def test_warning_filters_apply(self):
        warnings.warn("harmless", stacklevel=1)
        with pytest.raises(UserWarning):
            warnings.warn("harmful", stacklevel=1)


@pytest.mark.slow
@pytest.mark.ranks(2, backend="gloo")
@pytest.mark.filterwarnings("ignore")
def test_ranks_can_train():
    model = torch.nn.Linear(1, 1, bias=False)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=dist.new_group([0, 1]))
    data = [torch.tensor([1.0 + 2 * dist.get_rank()])]
    for batch in torch.utils.data.DataLoader(data, num_workers=1):
        torch.compile(lambda y: 3 * y.sum(), backend="aot_eager")(wrapped(batch)).backward()
    assert model.weight.grad.item() == 6


CASES = """
    import os, time, unittest
    import pytest, torch.distributed as dist
    from dist_launch.testing import rank_fixture
    from clocks import once_inside, wait_until
    from helper_on_pythonpath import check
    from launch_helpers import note_reports, wait_for_reports

    two = pytest.mark.ranks(2)

    @pytest.mark.ranks(1, 3)
    def test_assertion():
        print("printed by", dist.get_rank())
        values = [dist.get_rank(), 5]
        assert values != [2, 5]

    @two
    def test_helper(): check(dist.get_rank())

    @pytest.mark.ranks(2, timeout=3)
    def test_hang(clock, tmp_path):
        def stuck_here():
            wait_until((tmp_path / "waits").exists)
            clock.advance(3)
            time.sleep(600)
        once_inside("barrier", (tmp_path / "waits").touch)
        stuck_here() if dist.get_rank() else dist.barrier()

    @pytest.mark.ranks(1, timeout=0.1)
    @pytest.mark.xfail(raises=TimeoutError, strict=True)
    def test_timeout_error(): time.sleep(600)

    @two
    def test_crash(): os._exit(4) if dist.get_rank() else dist.barrier()

    @two
    def test_skip(): pytest.skip("no reason to") if dist.get_rank() else None

    @two
    def test_skip_hides_nothing(clock, tmp_path):
        note_reports(tmp_path)
        if dist.get_rank() == 0:
            pytest.skip("early")
        wait_for_reports(tmp_path, 1, clock)
        assert dist.get_rank() == 0

    @two
    def test_xfail(): pytest.xfail("known")

    @two
    @pytest.mark.xfail(raises=KeyError, strict=True)
    def test_xfail_mark(): raise KeyError

    @two
    def test_did_not_raise():
        with pytest.raises(KeyError):
            {0: 0}[dist.get_rank() - 1]

    @two
    def test_fixture(capsys): pass

    @pytest.mark.ranks()
    def test_no_size(): pass

    @pytest.mark.ranks(2, time_out=1)
    def test_keyword(): pass

    @pytest.mark.parametrize("size", [pytest.param(3, marks=pytest.mark.ranks(3))])
    def test_param(size): assert dist.get_world_size() == size

    @two
    def test_diff(): assert {"same": 1, "odd": "5%" * dist.get_rank()} == {"same": 1, "odd": ""}

    @two
    def test_own_diff(): assert 1j * dist.get_rank() == 0j

    @two
    def test_no_stale_diff():
        with pytest.raises(AssertionError):
            assert 1j == 0j
        assert not dist.get_rank()

    @rank_fixture
    def fragile():
        yield
        if dist.get_rank():
            raise KeyError("torn down")

    @two
    def test_teardown_fails(fragile): pass

    @two
    def test_teardown_hides_nothing(fragile): assert dist.get_rank() + 7 == 7

    @two
    def test_conftest(from_conftest): assert from_conftest == dist.get_rank()

    @pytest.fixture
    def plain(fragile): pass

    @two
    def test_plain_needs_rank(plain): pass

    @rank_fixture
    def capturing(capsys): pass

    @two
    def test_rank_needs_plain(capturing): pass

    class TestOld(unittest.TestCase):
        @two
        def test_unittest(self): pass
"""

EXPECTED = {
    "test_assertion[ranks1]": ("passed",),
    "test_assertion[ranks3]": ("failure", "assert [2, 5] != [2, 5]", "Rank 2", "printed by 2"),
    "test_helper[ranks2]": ("failure", "assert (1 + 10) == 10", "Rank 1"),
    "test_hang[ranks2]": ("failure", "Rank 0:", "in barrier", "Rank 1:", "in stuck_here"),
    "test_timeout_error[ranks1]": ("skipped", "pytest.xfail"),
    "test_crash[ranks2]": ("failure", "Rank 1 exited with code 4"),
    "test_skip[ranks2]": ("skipped", "no reason to"),
    "test_skip_hides_nothing[ranks2]": ("failure", "assert 1 == 0"),
    "test_xfail[ranks2]": ("skipped", "pytest.xfail", "known"),
    "test_xfail_mark[ranks2]": ("skipped", "pytest.xfail"),
    "test_did_not_raise[ranks2]": ("failure", "DID NOT RAISE", "Rank 1"),
    "test_fixture[ranks2]": ("failure", "'capsys' cannot be pickled"),
    "test_no_size": ("error", "Give positive integers"),
    "test_keyword": ("error", "time_out"),
    "test_param[3]": ("passed",),
    "test_diff[ranks2]": ("failure", "Differing items:", "{'odd': '5%'} != {'odd': ''}"),
    "test_own_diff[ranks2]": ("failure", "the project's own diff"),
    "test_no_stale_diff[ranks2]": ("failure", "assert not 1"),
    "test_teardown_fails[ranks2]": ("failure", "torn down", "Rank 1"),
    "test_teardown_hides_nothing[ranks2]": ("failure", "assert (1 + 7) == 7", "torn down"),
    "test_conftest[ranks2]": ("passed",),
    "test_plain_needs_rank[ranks2]": ("error", "'fragile' to the plain fixture 'plain'"),
    "test_rank_needs_plain[ranks2]": ("failure", "'capsys' cannot be pickled"),
    "test_unittest": ("error", "unittest.TestCase"),
}

CONFTEST = """
    import pytest, dist_world
    from clocks import SetClock
    from dist_launch.testing import rank_fixture

    pytest.register_assert_rewrite("helper_on_pythonpath")

    @pytest.fixture
    def clock(tmp_path, monkeypatch):
        monkeypatch.setattr("dist_launch._clock.current", clock := SetClock(tmp_path))
        return clock

    @rank_fixture
    def from_conftest(): return dist_world.get_rank()

    def pytest_assertrepr_compare(left):
        return ["complex", "the project's own diff"] if isinstance(left, complex) else None
"""


@pytest.fixture
def outcomes(tmp_path_factory):
    """The report of each case, from a run under xdist whose modules are not on ``sys.path``."""
    folder = tmp_path_factory.mktemp("project")
    write(folder, "pytest.ini", "[pytest]\npythonpath = support\njunit_logging = all")
    write(folder, "conftest.py", CONFTEST)
    write(folder, "support/helper_on_pythonpath.py", "def check(rank): assert rank + 10 == 10")
    write(folder, "suite/test_cases.py", CASES)
    flags = ["-n2", "--import-mode=importlib", "--junitxml=report.xml", "--strict-markers"]
    run([sys.executable, "-m", "pytest", *flags], expected=1, cwd=folder)
    cases = ElementTree.parse(folder / "report.xml").iter("testcase")
    return {case.get("name"): case for case in cases}


@pytest.mark.slow
def test_outcomes(outcomes):
    """In one test, since each worker would repeat the run for its share of several."""
    for name, (kind, *phrases) in EXPECTED.items():
        case = outcomes[name]
        kinds = [part.tag for part in case if not part.tag.startswith("system")] or ["passed"]
        text = "\n".join([name, *(f"{part.attrib} {part.text}" for part in case)])
        assert kinds == [kind], text
        assert [phrase for phrase in phrases if phrase not in text] == [], text
        assert ("own diff" in text) == (name == "test_own_diff[ranks2]"), text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "env"),
    [([], {}), ([], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}), (["-p", "no:dist_launch"], {})],
    ids=["entry point too", "no entry point", "entry point blocked"],
)
def test_the_plugin_can_be_named_on_the_command_line(flags, env, tmp_path):
    write(tmp_path, "pytest.ini", "[pytest]\nranks_timeout = 80")
    source = """
        import pytest, dist_world

        @pytest.mark.ranks(2)
        def test_size(): assert dist_world.get_world_size() == 2
    """
    write(tmp_path, "test_one.py", source)
    flags = ["-p", "dist_launch._pytest_plugin", *flags, "--strict-config", "--strict-markers"]
    assert " 1 passed in " in run([sys.executable, "-m", "pytest", *flags], env, cwd=tmp_path)[0]


def test_loading_the_plugin_imports_nothing_private_from_pytest():
    source = """
import sys, pytest
sys.modules.update({name: None for name in sys.modules if name.partition(".")[0] == "_pytest"})
import dist_launch._pytest_plugin, dist_launch.testing
assert "torch" not in sys.modules
"""
    run([sys.executable, "-c", source])


LIBRARY = """\
def by_rank(rank):
    if rank == 0:
        return "first"
    if rank == 2:
        return "last"
    return "between"

def before_a_failure():
    return 1

def never():
    return 0
"""

COVERED = """
    import pytest, dist_world
    from library import code

    @pytest.mark.ranks(3)
    def test_passes(elsewhere): code.by_rank(dist_world.get_rank())

    @pytest.fixture
    def elsewhere(monkeypatch, tmp_path): monkeypatch.chdir(tmp_path)

    @pytest.mark.ranks(1)
    @pytest.mark.xfail(strict=True)
    def test_fails(): assert not code.before_a_failure()
"""


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["pytest-cov", "coverage"])
def test_coverage_counts_the_lines_of_every_rank(tool, tmp_path):
    write(tmp_path, "pytest.ini", "[pytest]\nfilterwarnings = error")
    write(tmp_path, "library/code.py", LIBRARY)
    write(tmp_path, "test_covered.py", COVERED)
    command = {
        "pytest-cov": "pytest --cov=./library --cov-branch",
        "coverage": "coverage run --source=./library -m pytest",
    }
    for arguments in (command[tool], "coverage json"):
        run([sys.executable, "-m", *arguments.split()], cwd=tmp_path)
    files = json.loads((tmp_path / "coverage.json").read_text())["files"]
    assert {name: file["missing_lines"] for name, file in files.items()} == {
        "library/code.py": [12]
    }
    assert not files["library/code.py"].get("missing_branches")
