"""The pytest plugin: ``@pytest.mark.ranks(1, 2, 3)`` runs a test on each of these world sizes."""

import functools
import inspect
import sys
import unittest
import warnings
from contextlib import suppress
from typing import Any

import pytest

from dist_world import timeout_seconds

from .._errors import LaunchError, RankDied, RankFailed
from .._join import devices
from .._run import caller
from .._run.failures import is_own_module
from .._run.messages import Nodes
from .._spawn import pickling
from .._spawn.api import run_on_ranks
from . import coverage, fixtures, rank

_SIZE = "_dist_launch_world_size"
_DEFAULT_TIMEOUT = 60.0
_USAGE = "ranks(*sizes, timeout=None, backend=None)"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("ranks_timeout", "seconds after which a test marked `ranks` fails with stacks")


def pytest_configure(config: pytest.Config) -> None:
    description = "run the test on every rank of a new process group, once for each size"
    config.addinivalue_line("markers", f"{_USAGE}: {description}")


@pytest.fixture(name=_SIZE)
def _world_size(request: pytest.FixtureRequest) -> object:
    return request.param


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker and not _misuse(marker):
        metafunc.fixturenames.append(_SIZE)
        metafunc.parametrize(_SIZE, marker.args, ids=[f"ranks{size}" for size in marker.args])


def pytest_runtest_setup(item: pytest.Item) -> None:
    marker = item.get_closest_marker("ranks")
    if not marker or not isinstance(item, pytest.Function):
        return
    problem = _misuse(marker) or fixtures.misuse(item)
    if item.cls and issubclass(item.cls, unittest.TestCase):
        problem = "cannot run a method of unittest.TestCase. Use a function or a plain class."
    elif inspect.iscoroutinefunction(item.obj) or inspect.isasyncgenfunction(item.obj):
        problem = "cannot run an async test. Call asyncio.run() in a plain one."
    if problem:
        pytest.fail(f"@pytest.mark.ranks {problem}", pytrace=False)


def _misuse(marker: pytest.Mark) -> str | None:
    if not marker.args or not all(type(size) is int and size > 0 for size in marker.args):
        return f"got the sizes {marker.args}. Give positive integers, as in ranks(1, 2, 3)."
    if unknown := sorted(marker.kwargs.keys() - {"timeout", "backend"}):
        return f"got the keywords {unknown}. Use {_USAGE}."
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    marker = pyfuncitem.get_closest_marker("ranks")
    if not marker:
        return None
    # A marker that came with pytest.param() was too late to be made into parameters.
    parameters = getattr(getattr(pyfuncitem, "callspec", None), "params", {})
    for size in [parameters[_SIZE]] if _SIZE in parameters else marker.args:
        _run(pyfuncitem, size, marker)
    return True


def _run(item: pytest.Function, size: int, marker: pytest.Mark) -> None:
    __tracebackhide__ = True
    backend = marker.kwargs.get("backend")
    devices.check_backend(backend)
    arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    deferred = item.stash.get(fixtures.DEFERRED, [])
    paths = _rewritten_modules()
    own = str(item.path)
    ready = {own: rank.rewritten(own)} if own in paths.values() else {}
    caller.preload(["pytest"])
    try:
        with coverage.collecting(item.config.invocation_params.dir) as measurement:
            test = item.obj, arguments, deferred, list(warnings.filters), measurement
            run_on_ranks(
                functools.partial(rank.run_test, *test),
                Nodes(size),
                before=functools.partial(rank.prepare, backend, paths, ready),
                timeout=_timeout(item, marker),
            )
    except AssertionError as error:
        rank.add_diff(error)
        raise
    except rank.PytestOutcome as outcome:
        kind, reason = outcome.args
        report = f"{reason}\n\n{outcome.__cause__}"
    except LaunchError as error:
        if isinstance(error, RankDied) or isinstance(error.__cause__, RankFailed | None):
            raise error.with_traceback(None) from error.__cause__
        given = [*(fixture.arguments for fixture in deferred), arguments]
        kind, report = "fail", next(filter(None, map(_unpicklable, given)), str(error))
    else:
        return
    if kind == "skip":
        raise pytest.skip.Exception(reason, _use_item_location=True)
    if kind == "xfail":
        pytest.xfail(reason)
    pytest.fail(report, pytrace=False)


def _rewritten_modules() -> dict[str, str]:
    """The files whose assertions pytest has rewritten, by module."""
    paths = {}
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):
            namespace = object.__getattribute__(module, "__dict__")  # loads no lazy module
            if "@pytest_ar" in namespace and not is_own_module(name):
                paths[name] = namespace["__file__"]
    return paths


def _unpicklable(arguments: dict[str, Any]) -> str | None:
    for name, value in arguments.items():
        try:
            pickling.pack(value)
        except Exception as error:
            return (
                f"The argument {name!r} cannot be pickled for the ranks: {error}. Create it inside "
                "the test, or if only its effect is needed, use @pytest.mark.usefixtures."
            )
    return None


def _timeout(item: pytest.Item, marker: pytest.Mark) -> float | None:
    if (timeout := marker.kwargs.get("timeout")) is not None:
        return timeout_seconds(timeout)
    if configured := item.config.getini("ranks_timeout"):
        return timeout_seconds(float(configured))
    # Ahead of pytest-timeout, which cannot show the ranks' stacks.
    limits: list[Any] = []
    if outer := item.get_closest_marker("timeout"):
        limits += *outer.args[:1], outer.kwargs.get("timeout")
    with suppress(ValueError):  # it is not installed
        limits += item.config.getoption("timeout"), item.config.getini("timeout")
    limit = next((float(limit) for limit in limits if limit not in (None, "")), None)
    return _DEFAULT_TIMEOUT if limit is None else 0.8 * limit or None
