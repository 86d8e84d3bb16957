"""Fixtures that run on each rank. pytest orders them, and gets a `Deferred` for each value."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar, overload

import pytest

_Function = Callable[..., object]
_F = TypeVar("_F", bound=_Function)

DEFERRED = pytest.StashKey[list["Deferred"]]()  # of a test, in the order of their set-up
_MARK = "_dist_launch_rank_fixture"

# A module has pytest's object under a fixture's name, so pickle cannot find the function there.
_functions: dict[tuple[str, str], _Function] = {}


@overload
def rank_fixture(function: _F) -> _F: ...


@overload
def rank_fixture(
    *,
    scope: str = "function",
    params: Iterable[object] | None = None,
    autouse: bool = False,
    ids: Sequence[object] | Callable[[Any], object] | None = None,
    name: str | None = None,
) -> Callable[[_F], _F]: ...


def rank_fixture(
    function: _Function | None = None,
    *,
    scope: str = "function",
    params: Iterable[object] | None = None,
    autouse: bool = False,
    ids: Sequence[object] | Callable[[Any], object] | None = None,
    name: str | None = None,
) -> object:
    """Like ``pytest.fixture``, but set up and torn down on each rank of a test marked ``ranks``.

    The group is live by then, and the value is never pickled. The function may ask for other rank
    fixtures, and for plain ones whose values can be pickled. Its ``request`` has only ``param`` and
    ``addfinalizer``. For a test without the marker it is a plain fixture.

    Args:
        function: A function or a generator, as for ``pytest.fixture``.
        scope: Only ``"function"``, since each test has new ranks.
        params: As for ``pytest.fixture``.
        autouse: As for ``pytest.fixture``.
        ids: As for ``pytest.fixture``.
        name: As for ``pytest.fixture``.

    Examples:
        >>> import pytest
        >>> @rank_fixture
        ... def offset():
        ...     return 10 * torch.distributed.get_rank()
        >>> @pytest.mark.ranks(2)
        ... def test_offset(offset):  # 0 on rank 0, and 10 on rank 1
        ...     assert offset == [0, 10][torch.distributed.get_rank()]
    """
    if scope != "function":
        raise ValueError(f"scope={scope!r} would outlast a test's ranks. Leave out the scope.")
    declare = pytest.fixture(params=params, autouse=autouse, ids=ids, name=name)
    if function is None:
        return lambda function: declare(_deferring(function))
    return declare(_deferring(function))


def _deferring(function: _Function) -> _Function:
    if not inspect.isfunction(function):
        raise TypeError(f"rank_fixture got {function!r}. Put it above a def, with keywords only.")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__name__} is async. Call asyncio.run() in a plain fixture.")
    _functions[function.__module__, function.__qualname__] = function
    signature = inspect.signature(function)
    takes_request = "request" in signature.parameters

    @functools.wraps(function)
    def fixture(*instance: object, request: pytest.FixtureRequest, **arguments: Any) -> Any:
        on_ranks = request.node.get_closest_marker("ranks")
        if takes_request:
            arguments["request"] = _Request(request) if on_ranks else request
        if on_ranks:
            deferred = Deferred(_ByName(function), instance, arguments)
            request.node.stash.setdefault(DEFERRED, []).append(deferred)
            yield deferred
            request.node.stash[DEFERRED].remove(deferred)  # a plugin may run the test again
        else:
            with _running(function, instance, arguments) as value:
                yield value

    if not takes_request:
        added = inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY)
        parameters = sorted([*signature.parameters.values(), added], key=lambda each: each.kind)
        signature = signature.replace(parameters=parameters)
    vars(fixture).update({"__signature__": signature, _MARK: True})
    return fixture


@contextmanager
def _running(
    function: _Function, instance: Sequence[object], arguments: dict[str, Any]
) -> Iterator[object]:
    result: Any = function(*instance, **arguments)
    if not inspect.isgeneratorfunction(function):
        yield result
        return
    end = object()
    if (value := next(result, end)) is end:
        raise ValueError(f"The fixture {function.__name__} did not yield. Yield once.")
    try:
        yield value
    finally:  # as in pytest, a test's exception is not thrown into the fixture
        if next(result, end) is not end:
            raise ValueError(f"The fixture {function.__name__} yielded twice. Yield once.")


class _ByName:
    """Unpickles as the function of the rank's own module: a copy would have other globals."""

    def __init__(self, function: _Function) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        function = self.function
        module = sys.modules.get(function.__module__)
        # Of several files named conftest.py, only the last may be left in sys.modules.
        is_current = getattr(module, "__dict__", None) is inspect.unwrap(function).__globals__
        is_current &= _functions[function.__module__, function.__qualname__] is function
        if is_current and "<locals>" not in function.__qualname__:
            return _look_up, (module, function.__qualname__)
        return _ByName, (function,)


def _look_up(module: ModuleType, qualname: str) -> _ByName:
    return _ByName(_functions[module.__name__, qualname])


class _Request:
    """What a rank can have of a fixture's ``request``."""

    finalizers: ExitStack

    def __init__(self, request: pytest.FixtureRequest) -> None:
        if hasattr(request, "param"):
            self.param = request.param

    def addfinalizer(self, finalizer: Callable[[], object]) -> None:
        self.finalizers.callback(finalizer)

    def __getattr__(self, name: str) -> object:
        raise AttributeError(
            f"request.{name} is not there on a rank. Read it in a plain fixture, and ask for that."
        )


@dataclass(eq=False, repr=False)
class Deferred:
    """Stands for a rank fixture's value until a rank has set it up."""

    source: _ByName
    instance: Sequence[object]  # the test class's, if the fixture is a method
    arguments: dict[str, Any]

    def __repr__(self) -> str:
        return f"<the value of {self.source.function.__name__} on each rank>"


def set_up(
    fixtures: Sequence[Deferred], arguments: dict[str, Any], teardown: ExitStack
) -> dict[str, Any]:
    """Run the fixtures in this rank, and return the test's arguments with their values."""
    values: dict[Deferred, object] = {}

    def filled(given: dict[str, Any]) -> dict[str, Any]:
        return {name: values[v] if isinstance(v, Deferred) else v for name, v in given.items()}

    for each in fixtures:
        if "request" in each.arguments:
            each.arguments["request"].finalizers = teardown.enter_context(ExitStack())
        running = _running(each.source.function, each.instance, filled(each.arguments))
        values[each] = teardown.enter_context(running)
    return filled(arguments)


def misuse(item: pytest.Function) -> str | None:
    """Names a plain fixture that asks for a rank fixture, whose value it could not get."""
    chains = item._fixtureinfo.name2fixturedefs  # by name; each overrides those before it
    for name, chain in chains.items():
        for depth, fixture in reversed(list(enumerate(chain))):
            for needed in () if hasattr(fixture.func, _MARK) else fixture.argnames:
                visible = chain[:depth] if needed == name else chains.get(needed, ())
                if visible and hasattr(visible[-1].func, _MARK):
                    return (
                        f"cannot give the rank fixture {needed!r} to the plain fixture {name!r}. "
                        "Make that a rank_fixture too."
                    )
            if name not in fixture.argnames:
                break
    return None
