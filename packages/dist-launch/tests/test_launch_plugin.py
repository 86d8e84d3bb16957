"""The ``ranks`` marker: used here, and watched from outside where tests are meant to fail."""

import dataclasses
import functools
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
    from helper_on_pythonpath import check

    two = pytest.mark.ranks(2)

    @pytest.mark.ranks(1, 3)
    def test_assertion():
        print("printed by", dist.get_rank())
        values = [dist.get_rank(), 5]
        assert values != [2, 5]

    @two
    def test_helper(): check(dist.get_rank())

    @pytest.mark.ranks(2, timeout=3)
    def test_hang():
        def stuck_here(): time.sleep(600)
        stuck_here() if dist.get_rank() else dist.barrier()

    @pytest.mark.ranks(1, timeout=0.1)
    @pytest.mark.xfail(raises=TimeoutError, strict=True)
    def test_timeout_error(): time.sleep(600)

    @two
    def test_crash(): os._exit(4) if dist.get_rank() else dist.barrier()

    @two
    def test_skip(): pytest.skip("no reason to") if dist.get_rank() else None

    @two
    def test_skip_hides_nothing():
        if dist.get_rank() == 0:
            pytest.skip("early")
        time.sleep(0.2)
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
    "test_unittest": ("error", "unittest.TestCase"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The report of each case, from a run under xdist whose modules are not on ``sys.path``."""
    folder = tmp_path_factory.mktemp("project")
    write(folder, "pytest.ini", "[pytest]\npythonpath = support\njunit_logging = all")
    write(
        folder,
        "conftest.py",
        "__import__('pytest').register_assert_rewrite('helper_on_pythonpath')",
    )
    write(folder, "support/helper_on_pythonpath.py", "def check(rank): assert rank + 10 == 10")
    write(folder, "suite/test_cases.py", CASES)
    flags = ["-n2", "--import-mode=importlib", "--junitxml=report.xml", "--strict-markers"]
    run([sys.executable, "-m", "pytest", *flags], expected=1, cwd=folder)
    cases = ElementTree.parse(folder / "report.xml").iter("testcase")
    return {case.get("name"): case for case in cases}


@pytest.mark.parametrize("name", EXPECTED)
def test_outcome(name, outcomes):
    case = outcomes[name]
    kinds = [part.tag for part in case if not part.tag.startswith("system")] or ["passed"]
    text = "\n".join(f"{part.attrib} {part.text}" for part in case)
    kind, *phrases = EXPECTED[name]
    assert kinds == [kind], text
    assert [phrase for phrase in phrases if phrase not in text] == [], text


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
