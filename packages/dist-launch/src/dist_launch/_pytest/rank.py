"""The side of the pytest plugin that runs in a rank."""

import marshal
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

import pytest

from .._join.group import join
from .._run.failures import SecondaryError, own_frames_dropped
from .._spawn.pickling import LocationFinder
from .assertions import keeping_operands, rewritten
from .coverage import Measurement
from .fixtures import Deferred, set_up


class PytestOutcome(BaseException):
    """A call of ``pytest.fail`` or its like, whose own exceptions cannot be pickled."""


class SkipOrXfail(PytestOutcome, SecondaryError):
    """A skip or an xfail, which must not hide another rank's failure."""


def prepare(backend: str | None, paths: Mapping[str, str], ready: Mapping[str, bytes]) -> None:
    """Join the group, and import these modules as pytest did. ``ready`` has some of their code."""

    class Loader(SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType:
            code: CodeType = marshal.loads(ready.get(self.path) or rewritten(self.path))
            return code

    sys.meta_path.insert(0, LocationFinder(paths, Loader))
    join(backend, None, at_exit=False)


def run_test(
    test: Callable[..., object],
    arguments: dict[str, Any],
    fixtures: Sequence[Deferred],
    filters: Sequence[Any],
    measurement: Measurement | None,
) -> None:
    warnings.resetwarnings()  # also tells the interpreter that the filters have changed
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
    try:
        measuring = measurement.running() if measurement else nullcontext()
        with measuring, keeping_operands():
            _call(test, arguments, fixtures)
    except pytest.skip.Exception as skip:
        raise SkipOrXfail("skip", skip.msg) from None
    except pytest.xfail.Exception as xfail:
        raise SkipOrXfail("xfail", xfail.msg) from None
    except pytest.fail.Exception as failure:
        raise PytestOutcome("fail", failure.msg).with_traceback(failure.__traceback__) from None


def _call(
    test: Callable[..., object], arguments: dict[str, Any], fixtures: Sequence[Deferred]
) -> None:
    teardown = ExitStack()
    try:
        test(**set_up(fixtures, arguments, teardown))
    except BaseException as error:
        failed = not isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
        if fixtures and failed:
            # Now, since a teardown that waits for the other ranks may never end.
            traceback.print_exception(type(error), error, own_frames_dropped(error))
        try:
            teardown.close()
        except Exception:
            if not failed:
                raise
            traceback.print_exc(chain=False)  # the test's own failure is the one to report
        raise
    teardown.close()
