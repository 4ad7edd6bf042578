"""A route is declared once, where it is served, and /openapi.json is written from those declarations."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from msgspec import Meta
from starlette.routing import Route

from callgate_gateway.api.requests import MAX_ID_CHARS

_Id = Annotated[str, Meta(max_length=MAX_ID_CHARS)]
RUN_HEADER = {"X-Run-Id": Annotated[_Id, Meta(description="The task that this belongs to.")]}
CALL_HEADERS = RUN_HEADER | {
    "Idempotency-Key": Annotated[_Id, Meta(description="A repeat with this key gets the first answer.")],
    "Prefer": Annotated[str, Meta(description="wait=N holds the call up to N seconds for an approval.")],
    "traceparent": str,
}


class ApiRoute(Route):
    """`route` is methods and a path, as in "GET /healthz". With no method it takes any, and is published as POST.

    `key` is "agent", an operator's least role, or None. `answers` are types of JSON or one media type, and another
    protocol's endpoint has none. The name and summary are the endpoint's own name and docstring, unless given.
    """

    def __init__(
        self,
        route: str,
        endpoint: Callable[..., Any],
        key: str | None,
        *answers: Any,
        body: Any = None,
        query: Mapping[str, Any] = {},
        headers: Mapping[str, Any] = {},
        name: str | None = None,
        summary: str | None = None,
        published_path: str | None = None,
    ) -> None:
        *methods, path = route.split()
        super().__init__(path, endpoint, methods=methods or None, name=name)
        self.published_methods, self.published_path = methods or ["POST"], published_path or self.path_format
        self.summary, self.key, self.answers = summary or endpoint.__doc__, key, answers
        self.body, self.query, self.headers = body, query, headers
