"""Printing, logging and warnings."""

import inspect
import logging
import subprocess
import sys
import warnings

import pytest

import dist_rankzero as rz
from dist_rankzero import RankFilter, compat, get_logger


def next_line():
    return __file__, inspect.currentframe().f_back.f_lineno + 1


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)


@pytest.mark.parametrize(
    ("log", "level", "default"),
    [
        (rz.rank_zero_debug, "DEBUG", 1),
        (rz.rank_zero_info, "INFO", 1),
        (compat.rank_zero_debug, "DEBUG", 4),
        (compat.rank_zero_info, "INFO", 4),
    ],
)
def test_records_point_at_the_caller(caplog, launched, log, level, default):
    def helper():
        log("step %d", 3, stacklevel=default + 1)

    caplog.set_level(logging.DEBUG)
    direct = next_line()
    log("step %d", 3)
    indirect = next_line()
    helper()
    launched(RANK=1, WORLD_SIZE=2)
    log("hidden")
    assert caplog.record_tuples == [("dist_rankzero", getattr(logging, level), "step 3")] * 2
    assert [(record.pathname, record.lineno) for record in caplog.records] == [direct, indirect]
    assert [record.rank for record in caplog.records] == [0, 0]


@pytest.mark.parametrize(
    ("warn", "category", "default"),
    [
        (rz.rank_zero_warn, UserWarning, 1),
        (rz.rank_zero_deprecation, DeprecationWarning, 1),
        (compat.rank_zero_warn, UserWarning, 4),
        (compat.rank_zero_deprecation, DeprecationWarning, 5),
    ],
)
def test_warnings_point_at_the_caller(launched, warn, category, default):
    def helper():
        warn("old", category=FutureWarning, stacklevel=default + 1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        direct = next_line()
        warn("old")
        indirect = next_line()
        helper()
        launched(RANK=1, WORLD_SIZE=2)
        warn("hidden")
    found = [(warning.category, warning.filename, warning.lineno) for warning in caught]
    assert found == [(category, *direct), (FutureWarning, *indirect)]


def test_print(capsys, launched):
    rz.rank_zero_print("a", 1, sep="-")
    launched(RANK=1, WORLD_SIZE=2)
    rz.rank_zero_print("hidden")
    assert capsys.readouterr().out == "a-1\n"


def test_other_ranks_show_only_warnings_and_errors(caplog, launched):
    caplog.set_level(logging.INFO)
    logger = get_logger("tests.shown")
    assert logger is get_logger("tests.shown") is logging.getLogger("tests.shown")
    assert (len(logger.filters), logger.handlers) == (1, [])
    for rank in (0, 2):
        launched(RANK=rank, WORLD_SIZE=3)
        logger.info("i")
        logger.warning("w")
        logger.error("e")
    found = [f"{record.rank}{record.getMessage()}" for record in caplog.records]
    assert found == ["0i", "0w", "0e", "2w", "2e"]


def test_an_unknown_rank_never_breaks_logging(caplog, launched):
    caplog.set_level(logging.INFO)
    logger = get_logger("tests.unknown")
    launched(WORLD_SIZE=4, LOCAL_RANK=0, NODE_RANK=1)
    logger.info("known not to be rank 0")
    logger.warning("shown")
    launched(RANK="abc")
    logger.info("might be rank 0")
    found = [(record.rank, record.getMessage()) for record in caplog.records]
    assert found == [("?", "shown"), ("?", "might be rank 0")]


def test_unconfigured_logging_still_names_the_rank(launched):
    code = "import dist_rankzero; dist_rankzero.get_logger('a').warning('loss is %s', 'nan')"
    assert python(code).stderr == "loss is nan\n"
    launched(RANK=2, WORLD_SIZE=3)
    assert python(code).stderr == "[rank 2] loss is nan\n"


DICT_CONFIG = """
import logging.config
logging.config.dictConfig({
    "version": 1,
    "filters": {"r": {"()": "dist_rankzero.RankFilter", "ranks": [1], "all_ranks_level": "ERROR"}},
    "formatters": {"f": {"format": "%(rank)s %(message)s"}},
    "handlers": {"h": {"class": "logging.StreamHandler", "filters": ["r"], "formatter": "f"}},
    "root": {"handlers": ["h"], "level": "INFO"},
})
for level in "info", "warning", "error":
    getattr(logging.getLogger("some.library"), level)(level)
"""


@pytest.mark.parametrize(("rank", "shown"), [(0, "0 error\n"), (1, "1 info\n1 warning\n1 error\n")])
def test_dict_config(launched, rank, shown):
    launched(RANK=rank, WORLD_SIZE=2)
    assert python(DICT_CONFIG).stderr == shown


def test_bad_filters():
    with pytest.raises(ValueError, match="not a logging level"):
        RankFilter(all_ranks_level="LOUD")
    with pytest.raises(TypeError, match="Ranks must be integers"):
        RankFilter("0")


IMPORTS = """
import os, sys
before = dict(os.environ)
import dist_world, dist_rankzero
assert not {"dataclasses", "logging", "pickle", "socket"} & (set(sys.modules) - AT_START)
for package in dist_world, dist_rankzero:
    assert set(package.__all__) <= set(dir(package))
    assert all(getattr(package, name).__doc__ for name in package.__all__)
    assert not hasattr(package, "absent")
import dist_world.compat, dist_rankzero.compat, logging, threading
with dist_world.standalone(), dist_rankzero.rank_zero_first():
    assert dist_rankzero.rank_zero_broadcast(int)("3") == 3
assert "torch" not in sys.modules
assert dict(os.environ) == before and threading.active_count() == 1
assert not logging.root.handlers and not logging.getLogger("dist_rankzero").handlers
print("clean")
"""


def test_importing_is_light_and_has_no_side_effect(launched):
    launched(RANK="abc")
    assert python(f"import sys; AT_START = set(sys.modules){IMPORTS}").stdout == "clean\n"
