"""pytest's assertions on a rank. Its private modules are imported only when a test needs them."""

import ast
import functools
import marshal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import walk_tb
from types import FrameType

from .._spawn import pickling

_OPERANDS = "_dist_launch_operands"


@functools.cache
def rewritten(path: str) -> bytes:
    """A module's code with pytest's assertions, marshalled."""
    from _pytest.assertion.rewrite import rewrite_asserts

    source = Path(path).read_bytes()
    tree = ast.parse(source, path)
    rewrite_asserts(tree, source, path)
    return marshal.dumps(compile(tree, path, "exec", dont_inherit=True))


@contextmanager
def keeping_operands() -> Iterator[None]:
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
        *_, place = walk_tb(error.__traceback__)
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
