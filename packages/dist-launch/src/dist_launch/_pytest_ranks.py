"""The side of the pytest plugin that runs in a rank."""

from __future__ import annotations

import ast
import functools
import marshal
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from . import _job
from ._rank import Yielding


class Outcome(BaseException):
    """A call of ``pytest.fail`` or its like, whose own exceptions cannot be pickled."""


class Excused(Outcome, Yielding):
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

    class Finder:
        def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
            if name not in paths:
                return None
            return spec_from_file_location(name, paths[name], loader=Loader(name, paths[name]))

    sys.meta_path.insert(0, Finder())
    _job.join(backend, None, at_exit=False)


def run_test(
    test: Callable[..., object], arguments: dict[str, Any], filters: Sequence[Any]
) -> None:
    warnings.resetwarnings()  # also tells the interpreter that the filters have changed
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
    try:
        test(**arguments)
    except pytest.skip.Exception as skip:
        raise Excused("skip", skip.msg) from None
    except pytest.xfail.Exception as xfail:
        raise Excused("xfail", xfail.msg) from None
    except pytest.fail.Exception as failure:
        raise Outcome("fail", failure.msg).with_traceback(failure.__traceback__) from None
