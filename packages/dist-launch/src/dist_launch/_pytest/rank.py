"""The side of the pytest plugin that runs in a rank."""

import ast
import functools
import marshal
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from .._join.group import join
from .._run.imports import LocationFinder
from .._run.rank import SecondaryError


class PytestOutcome(BaseException):
    """A call of ``pytest.fail`` or its like, whose own exceptions cannot be pickled."""


class SkipOrXfail(PytestOutcome, SecondaryError):
    """A skip or an xfail, which must not hide another rank's failure."""


@functools.cache
def rewritten(path: str) -> bytes:
    """A module's code with pytest's assertions, marshalled."""
    source = Path(path).read_bytes()
    tree = ast.parse(source, path)
    rewrite_asserts(tree, source, path)
    return marshal.dumps(compile(tree, path, "exec", dont_inherit=True))


def prepare(backend: str | None, paths: Mapping[str, str], ready: Mapping[str, bytes]) -> None:
    """Join the group, and import these modules as pytest did. ``ready`` has some of their code."""

    class Loader(SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType:
            code: CodeType = marshal.loads(ready.get(self.path) or rewritten(self.path))
            return code

    sys.meta_path.insert(0, LocationFinder(paths, Loader))
    join(backend, None, at_exit=False)


def run_test(
    test: Callable[..., object], arguments: dict[str, Any], filters: Sequence[Any]
) -> None:
    warnings.resetwarnings()  # also tells the interpreter that the filters have changed
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
    try:
        test(**arguments)
    except pytest.skip.Exception as skip:
        raise SkipOrXfail("skip", skip.msg) from None
    except pytest.xfail.Exception as xfail:
        raise SkipOrXfail("xfail", xfail.msg) from None
    except pytest.fail.Exception as failure:
        raise PytestOutcome("fail", failure.msg).with_traceback(failure.__traceback__) from None
