"""Running a test in a rank, with pytest's assertions and their diffs.

pytest's private modules are imported only when a test needs them.
"""

import ast
import functools
import marshal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import pytest

from .._join.group import join
from .._run.failures import SecondaryError, own_frames_dropped
from .._spawn import pickling
from .coverage import Measurement
from .fixtures import Deferred, set_up

_OPERANDS = "_dist_launch_operands"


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

    sys.meta_path.insert(0, pickling.LocationFinder(paths, Loader))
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
        with measuring, _keeping_operands():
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


@functools.cache
def rewritten(path: str) -> bytes:
    """A module's code with pytest's assertions, marshalled."""
    from _pytest.assertion.rewrite import rewrite_asserts

    source = Path(path).read_bytes()
    tree = ast.parse(source, path)
    rewrite_asserts(tree, source, path)
    return marshal.dumps(compile(tree, path, "exec", dont_inherit=True))


@contextmanager
def _keeping_operands() -> Iterator[None]:
    """Send a failed comparison's operands with its error: the diff needs pytest's configuration."""
    from _pytest.assertion import util

    last: dict[tuple[FrameType, int], bytes] = {}

    def keep(op: str, left: object, right: object) -> None:
        last.clear()
        frame = sys._getframe(2)  # the assert statement's, above pytest's helper
        with suppress(Exception):  # now, since a teardown may change them
            last[frame, frame.f_lineno] = pickling.pack_reply((op, left, right), ())

    util._reprcompare = keep
    try:
        yield
    except AssertionError as error:
        *_, place = traceback.walk_tb(error.__traceback__)
        if place in last:  # else they are those of an assertion that the test caught
            setattr(error, _OPERANDS, last[place])
        raise


def add_diff(error: AssertionError) -> None:
    """In pytest's process, add to a rank's error what pytest says about its operands."""
    from _pytest.assertion import util

    with suppress(Exception):  # without operands that can be rebuilt, the values must do
        operands = pickling.unpack_reply(vars(error).pop(_OPERANDS), ())
        if util._reprcompare and (text := util._reprcompare(*operands)):
            diff = text.replace("\n~", "\n  ").replace("%%", "%")
            error.args = (f"{error.args[0]}\n\n{diff}",)
