"""Running the caller's script again in a rank, as multiprocessing does in its children.

The rank then finds the script's functions by name, with the globals that its top level made. That
would lose what the caller has done to them under the ``__main__`` guard. So the script is read, and
where the ranks may depend on that, its functions go by value as they do for `spawn`.
"""

import ast
import dis
import logging
import numbers
import os
import sys
import threading
import tokenize
import traceback
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from . import pickling

Location = dict[str, str]  # as multiprocessing describes the main module to a child

# Values that only an assignment changes, or whose state is not the script's own.
_CONSTANT = (
    *(str, bytes, numbers.Number, tuple, frozenset, range, types.NoneType, os.PathLike),
    *(type, types.FunctionType, types.ModuleType, logging.Logger),
)
# What a guard is made of, beside the one name.
_IN_A_GUARD = (
    *(ast.Compare, ast.Eq, ast.NotEq, ast.In, ast.NotIn),
    *(ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Load),
)


@dataclass
class _Statement:
    """What a statement of the top level does with globals, its functions included."""

    binds: set[str] = field(default_factory=set)  # as it runs
    imports: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)  # through `global`, or to an attribute

    def add(self, code: types.CodeType, is_top: bool = True) -> "_Statement":
        previous = ""
        loaded = None
        for step in dis.get_instructions(code):
            if step.opname == "EXTENDED_ARG":
                continue
            if step.opname == "STORE_ATTR" and loaded:
                self.writes.add(loaded)
            loaded = step.argval if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") else None
            if loaded:
                self.reads.add(loaded)
            elif step.opname in ("STORE_NAME", "STORE_GLOBAL") and is_top:
                self.binds.add(step.argval)
                if previous.startswith("IMPORT_"):
                    self.imports.add(step.argval)
            elif step.opname == "STORE_GLOBAL":
                self.writes.add(step.argval)
            previous = step.opname
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self.add(constant, is_top=False)
        return self


@dataclass
class Script:
    """The caller's script, divided into what a rank runs again and what only the caller runs."""

    location: Location
    top_level: list[_Statement]
    guarded: list[_Statement]

    def pack(self, pack: Callable[..., pickling.Packed], obj: object) -> pickling.Packed:
        """Pickle for ranks that have run the script again, by its `location`."""
        main = sys.modules["__main__"]
        defined = _union(s.binds for s in self.top_level) - _union(s.binds for s in self.guarded)
        named: set[str] = set()
        others: list[object] = []

        def by_name(obj: object) -> tuple[Any, ...] | None:
            if isinstance(obj, type | types.FunctionType) and obj.__module__ == main.__name__:
                name = obj.__qualname__.partition(".")[0]
                if name in defined and pickling.is_in_main(obj):
                    named.add(name)
                    return pickling.from_main, (obj.__qualname__,)
                others.append(obj)
            return None

        packed = pack(obj, by_name)
        if others or self._needs_callers_globals(named, vars(main)):
            with suppress(Exception):  # a global such as a lock can only be made again
                return pack(obj)
        return packed

    def _needs_callers_globals(self, sent: set[str], values: dict[str, Any]) -> bool:
        """Whether these definitions use a global that the caller may have changed."""
        workers = {name for name in sent if not isinstance(values[name], type)}
        used = _union(s.reads for s in self._reached(sent))
        callers = [*self.guarded, *self._reached(_union(s.reads for s in self.guarded), workers)]
        changed = _union(s.binds for s in self.guarded) | _union(s.writes for s in callers)
        for name in _union(s.reads for s in callers):
            if not isinstance(values.get(name), _CONSTANT):
                changed.add(name)
        # A copy would part from the object that the other modules see.
        imported = _union(s.imports for s in self.top_level)
        return bool(used & changed & values.keys() - imported)

    def _reached(self, names: Set[str], without: Set[str] = frozenset()) -> list[_Statement]:
        """The statements that define these names, and the names that those use."""
        names = names - without
        while True:
            found = [statement for statement in self.top_level if statement.binds & names]
            if not (more := _union(s.reads for s in found) - without - names):
                return found
            names = names | more


def _union(sets: Iterable[set[str]]) -> set[str]:
    return set().union(*sets)


def find_guarded() -> Script | None:
    """The script, if it has a file and is now inside ``if __name__ == "__main__":``."""
    main = sys.modules["__main__"]
    path, name = vars(main).get("__file__") or "", getattr(vars(main).get("__spec__"), "name", "")
    if name.rpartition(".")[2] == "__main__":  # multiprocessing does not run these again either
        return None
    try:
        with tokenize.open(path) as file:
            tree = ast.parse(file.read(), path)
    except (OSError, SyntaxError, ValueError):
        return None
    guarded = [node for each in ast.walk(tree) for node in _guarded_by(each)]
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    lines = [line for each, line in traceback.walk_stack(frame) if each.f_globals is vars(main)]
    if not any(n.lineno <= line <= (n.end_lineno or 0) for n in guarded for line in lines):
        return None
    top_level = list(_outside_guards(tree.body))
    location = {"init_main_from_name": name} if name else {"init_main_from_path": path}
    return Script(location, _read(top_level), _read(guarded))


def _guarded_by(node: ast.AST) -> list[ast.stmt]:
    """The branch of an ``if`` that the script takes only under the name ``__main__``."""
    if not isinstance(node, ast.If):
        return []
    is_and = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
    for test in ast.iter_child_nodes(node.test) if is_and else [node.test]:
        parts = [part for part in ast.walk(test) if not isinstance(part, _IN_A_GUARD)]
        if isinstance(test, ast.Compare) and list(map(ast.unparse, parts)) == ["__name__"]:
            code = compile(ast.Expression(test), "", "eval")
            ours, ranks = (bool(eval(code, {"__name__": n})) for n in ("__main__", "__mp_main__"))
            if ours != ranks and (ours or not is_and):
                return node.body if ours else node.orelse
    return []


def _outside_guards(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If) and (branch := _guarded_by(node)):
            yield from node.orelse if branch is node.body else node.body
        else:
            yield node


def _read(nodes: list[ast.stmt]) -> list[_Statement]:
    statements = []
    for node in nodes:
        with suppress(SyntaxError), warnings.catch_warnings():  # `return`, under a function's guard
            warnings.simplefilter("ignore")  # Python has shown them once
            code = compile(ast.Module([node], []), "", "exec", dont_inherit=True)
            statements.append(_Statement().add(code))
    return statements
