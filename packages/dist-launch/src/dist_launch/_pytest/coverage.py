"""Adding the lines that the ranks run to the coverage that pytest's process is measuring."""

import importlib
import marshal
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._run import caller

_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit", "cover_pylib", "concurrency")


@dataclass
class Measurement:
    """What a rank measures, and where it leaves the result."""

    options: dict[str, Any]
    root: Path  # what the options' paths are relative to
    folder: Path

    @contextmanager
    def running(self) -> Iterator[None]:
        own = importlib.import_module("coverage").Coverage(data_file=None, config_file=False)
        for name, value in self.options.items():
            own.set_option(name, value)
        here = os.getcwd()
        os.chdir(self.root)
        # Its warnings, such as that nothing was measured, are about a whole run.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            own.start()
        os.chdir(here)
        try:
            yield
        finally:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                own.stop()
                data = own.get_data()
            read = data.arcs if data.has_arcs() else data.lines
            # Renamed when it is whole, since a rank is killed when another fails.
            path = self.folder / str(os.getpid())
            path.write_bytes(marshal.dumps({name: read(name) for name in data.measured_files()}))
            path.rename(path.with_suffix(".done"))


@contextmanager
def collecting(root: Path) -> Iterator[Measurement | None]:
    """The ranks' instructions, if coverage is running. Their results are added afterwards."""
    module = sys.modules.get("coverage")
    current = module.Coverage.current() if module and hasattr(module, "Coverage") else None
    if current is None:
        yield None
        return
    caller.preload(["coverage"])
    names = [*_OPTIONS, "relative_files", *["source_dirs"] * hasattr(current.config, "source_dirs")]
    options = {f"run:{name}": current.get_option(f"run:{name}") for name in names}
    # That one needs a configuration file, and patches the rank's multiprocessing.
    options["run:concurrency"] = [c for c in options["run:concurrency"] if c != "multiprocessing"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Measurement(options, root, Path(folder))
        finally:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                data = current.get_data()
            add = data.add_arcs if options["run:branch"] else data.add_lines
            for path in Path(folder).glob("*.done"):
                add(marshal.loads(path.read_bytes()))
