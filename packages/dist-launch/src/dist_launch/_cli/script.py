"""The tasks of the command's ranks: running ``sys.argv`` as ``python`` or a shell would."""

import builtins
import os
import pkgutil
import runpy
import signal
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader, SourcelessFileLoader

from .._run.failures import own_frames_dropped


def run_script() -> bytes:
    path = os.path.abspath(sys.argv[0])
    if pkgutil.get_importer(path):  # a directory or an archive with a __main__.py
        with _as_main(path):
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return b""
    with _as_main(os.path.dirname(os.path.realpath(path))) as main:
        if path.endswith(".pyc"):
            code = SourcelessFileLoader("__main__", path).get_code("__main__")
        else:
            main.__loader__ = loader = SourceFileLoader("__main__", path)
            code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
        assert code is not None
        main.__file__ = path
        exec(code, vars(main))
    return b""


def run_module() -> bytes:
    with _as_main(os.getcwd()):
        # What `python -m` calls. runpy's public functions take __main__ away when they return,
        # while threads and exit handlers still need it.
        runpy._run_module_as_main(sys.argv[0])  # type: ignore[attr-defined]
    return b""


def run_executable() -> bytes:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(sys.argv[0], sys.argv)


_bootstrap: list[types.ModuleType] = []


@contextmanager
def _as_main(directory: str) -> Iterator[types.ModuleType]:
    _bootstrap.append(sys.modules["__main__"])  # its code is still running
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.path.insert(0, directory)
    try:
        yield main
    except SystemExit as stop:
        if stop.code:
            sys.last_value = stop  # so that `init` does not wait for the other ranks at exit
        raise
    except BaseException as error:
        # As the interpreter does, for the sake of error reporters and exit handlers.
        sys.last_type, sys.last_value = type(error), error
        sys.last_traceback = frames = own_frames_dropped(error)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise
