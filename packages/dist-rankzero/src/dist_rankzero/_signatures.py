"""What the decorators do to a function's type. Only type checkers read this module."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, ParamSpec, Protocol, TypeVar, overload

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Y = TypeVar("_Y")
_S = TypeVar("_S")
_D = TypeVar("_D")
_D_co = TypeVar("_D_co", covariant=True)


class Decorator(Protocol[_D_co]):
    """Keeps a function's parameters, and adds the value of a skipped call to its result."""

    @overload
    def __call__(
        self, fn: Callable[_P, Coroutine[Any, Any, _T]], /
    ) -> Callable[_P, Coroutine[Any, Any, _T | _D_co]]: ...
    @overload
    def __call__(
        self, fn: Callable[_P, Generator[_Y, _S, _T]], /
    ) -> Callable[_P, Generator[_Y, _S, _T | _D_co]]: ...
    @overload
    def __call__(
        self, fn: Callable[_P, AsyncGenerator[_Y, _S]], /
    ) -> Callable[_P, AsyncGenerator[_Y, _S]]: ...
    @overload
    def __call__(self, fn: Callable[_P, _T], /) -> Callable[_P, _T | _D_co]: ...


class OptionalDefault(Protocol):
    """A `Decorator` that is used bare, or called with ``default=`` first."""

    @overload
    def __call__(
        self, fn: Callable[_P, Coroutine[Any, Any, _T]], /
    ) -> Callable[_P, Coroutine[Any, Any, _T | None]]: ...
    @overload
    def __call__(
        self, fn: Callable[_P, Generator[_Y, _S, _T]], /
    ) -> Callable[_P, Generator[_Y, _S, _T | None]]: ...
    @overload
    def __call__(
        self, fn: Callable[_P, AsyncGenerator[_Y, _S]], /
    ) -> Callable[_P, AsyncGenerator[_Y, _S]]: ...
    @overload
    def __call__(self, fn: Callable[_P, _T], /) -> Callable[_P, _T | None]: ...
    @overload
    def __call__(self, fn: Callable[_P, _T], /, *, default: _D) -> Callable[_P, _T | _D]: ...
    @overload
    def __call__(self, /) -> Decorator[None]: ...
    @overload
    def __call__(self, /, *, default: _D) -> Decorator[_D]: ...
