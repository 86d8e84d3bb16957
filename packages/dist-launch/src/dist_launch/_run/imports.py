"""Making a rank import what its caller would."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import machinery
from importlib.util import spec_from_file_location


def refresh_imports(path: list[str]) -> None:
    """Take the caller's ``sys.path``, and forget what is cached about its directories."""
    sys.path[:] = path
    hook = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    sys.path_hooks.insert(len(sys.path_hooks) - 1, hook)  # just ahead of Python's own
    sys.path_importer_cache.clear()


class _SourceLoader(machinery.SourceFileLoader):
    """Python dates bytecode to the second, and two launches with an edit between fit in one."""

    def get_data(self, path: str) -> bytes:
        if path.endswith(".pyc"):
            compiled, edited = os.stat(path).st_mtime, os.stat(self.path).st_mtime
            if int(edited) <= compiled < edited:
                raise FileNotFoundError(path)
        return super().get_data(path)


@dataclass(eq=False)
class LocationFinder:
    """For ``sys.meta_path``: imports modules from given files; "" is a package without one."""

    locations: Mapping[str, str]
    loader: type[machinery.SourceFileLoader] | None = None

    def find_spec(self, name: str, *_: object) -> machinery.ModuleSpec | None:
        if (path := self.locations.get(name)) is None:
            return None
        if not path:
            return machinery.ModuleSpec(name, None, is_package=True)
        loader = self.loader(name, path) if self.loader else None
        return spec_from_file_location(name, path, loader=loader)
