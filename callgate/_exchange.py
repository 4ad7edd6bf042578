"""One definition of an operation serves both clients, which differ only in how its request is sent."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

import httpx

P = ParamSpec("P")
T = TypeVar("T")

Exchange = tuple[httpx.Request, Callable[[httpx.Response], T]]  # A request, and how to read its response.


class _Blocking(Protocol):
    _http: httpx.Client


class _Async(Protocol):
    _http: httpx.AsyncClient


class operation(Generic[P, T]):
    """Makes a method that describes an exchange into one that carries it out: a coroutine, on the async client."""

    def __init__(self, describe: Callable[Concatenate[Any, P], Exchange[T]]) -> None:
        @wraps(describe)
        def blocking(client: _Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
            request, read = describe(client, *args, **kwargs)
            return read(client._http.send(request))

        @wraps(describe)
        async def awaitable(client: _Async, /, *args: P.args, **kwargs: P.kwargs) -> T:
            request, read = describe(client, *args, **kwargs)
            return read(await client._http.send(request))

        self._methods: dict[type, Callable[..., Any]] = {httpx.Client: blocking, httpx.AsyncClient: awaitable}

    @overload
    def __get__(self, client: _Blocking, owner: Any) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: _Async, owner: Any) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, client: None, owner: Any) -> Callable[..., Any]: ...
    def __get__(self, client: object, owner: Any) -> Any:
        return self._methods[owner._http_class].__get__(client, owner)
