"""The two clients. They differ only in how a request is sent."""

import json
import os
import ssl
from ipaddress import ip_address
from typing import Any, Generic, Literal, NotRequired, Self, TypedDict, TypeVar
from urllib.parse import quote

import httpx

from callgate._tool_calls import Arguments, read_tool_call

Format = Literal["openai", "openai-strict", "anthropic", "gemini"]
Status = Literal["running", "needs_input", "completed", "failed", "cancelled"]
Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)

_CONNECT_SECONDS = 10


class Answer(TypedDict):
    success: bool
    call_id: str
    run_id: str | None
    result: NotRequired[Any]
    status: NotRequired[int]
    headers: NotRequired[dict[str, str]]
    error: NotRequired[dict[str, Any]]
    notes: NotRequired[list[str]]


class Budget(TypedDict, total=False):
    calls: int
    duration: float | str
    tokens: int
    cost: float


class _Base(Generic[Http]):
    _http_class: type[Http]

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        run: str | None = None,
        timeout: float | None = 600,
        ca_file: str | None = None,
    ) -> None:
        """`run` is the run id of calls that name none. Keep `timeout`, in seconds, above that of the slowest tool.

        `ca_file` holds the authorities to trust for the gateway's certificate; by default, CALLGATE_CA_FILE names it.
        """
        url = _setting(url, "url", "CALLGATE_URL")
        ca_file = ca_file or os.environ.get("CALLGATE_CA_FILE") or os.environ.get("SSL_CERT_FILE")
        self._run = run
        self._http: Http = self._http_class(
            base_url=url,
            verify=ssl.create_default_context(cafile=ca_file) if ca_file else True,
            trust_env=not _is_loopback(httpx.URL(url).host),  # A proxy would get the key, and reach its own host.
            headers={"Authorization": f"Bearer {_setting(key, 'key', 'CALLGATE_KEY')}"},
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
        )

    def _listing(self, format: Format | None, query: str | None, limit: int | None) -> httpx.Request:
        given = {"format": format, "q": query, "limit": limit}
        params = {name: value for name, value in given.items() if value is not None}
        return self._http.build_request("GET", "/v1/tools", params=params)

    def _calling(self, name: str, arguments: Arguments, run: str | None, idempotency_key: str | None) -> httpx.Request:
        given = {"Content-Type": "application/json", "X-Run-Id": run or self._run, "Idempotency-Key": idempotency_key}
        headers = {header.encode(): value.encode() for header, value in given.items() if value is not None}
        # Text goes as it is, even if cut off: the gateway records the attempt and tells the model what is wrong.
        body = arguments if isinstance(arguments, str) else json.dumps(arguments)
        content = body.encode(errors="surrogatepass")
        return self._http.build_request("POST", f"/v1/tools/{_segment(name)}", content=content, headers=headers)

    def _opening(
        self, run: str | None, goal: str | None, tools: list[str] | None, parent: str | None, budget: Budget | None
    ) -> httpx.Request:
        form = {"id": run or self._run, "goal": goal, "tools": tools, "parent": parent, "budget": budget}
        return self._http.build_request("POST", "/v1/runs", json=form)

    def _about_run(self, method: str, run: str | None, suffix: str = "", **form: object) -> httpx.Request:
        if not (run := run or self._run):
            raise ValueError("This needs a run id: pass run= here or to the client.")
        return self._http.build_request(method, f"/v1/runs/{_segment(run)}{suffix}", json=form or None)


class Client(_Base[httpx.Client]):
    """Calls tools through a gateway. A refusal is an answer, not an exception, and nothing is ever sent twice."""

    _http_class = httpx.Client

    def tools(
        self, format: Format | None = None, *, query: str | None = None, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """The tools that this agent may call; with `query`, those that match, best first."""
        return _tools(self._http.send(self._listing(format, query, limit)))

    def call(
        self, name: str, arguments: Arguments = None, *, run: str | None = None, idempotency_key: str | None = None
    ) -> Answer:
        """Calls a tool. `arguments` is a dict or JSON text."""
        return _answer(self._http.send(self._calling(name, arguments, run, idempotency_key)))

    def respond(
        self, tool_call: object, *, run: str | None = None, idempotency_key: str | None = None
    ) -> dict[str, Any]:
        """Makes a model's tool call, and gives the message to send back, in the same provider's form."""
        call = read_tool_call(tool_call)
        response = self._http.send(self._calling(call.name, call.arguments, run, idempotency_key))
        return call.message(*_outcome(response))

    def open_run(
        self,
        run: str | None = None,
        *,
        goal: str | None = None,
        tools: list[str] | None = None,
        parent: str | None = None,
        budget: Budget | None = None,
    ) -> dict[str, Any]:
        """Opens a run, or with `parent` a child run. Opening it again keeps its state, and can only narrow it."""
        return _run_state(self._http.send(self._opening(run, goal, tools, parent, budget)))

    def get_run(self, run: str | None = None) -> dict[str, Any]:
        """A run's status, checkpoint, facts, calls of unknown outcome and budget left."""
        return _run_state(self._http.send(self._about_run("GET", run)))

    def set_status(self, status: Status, *, run: str | None = None) -> dict[str, Any]:
        """`completed`, `failed` and `cancelled` are final."""
        return _run_state(self._http.send(self._about_run("PATCH", run, status=status)))

    def report_usage(self, *, tokens: int = 0, cost: float = 0, run: str | None = None) -> dict[str, Any]:
        """Adds to what the run has spent on its model."""
        return _run_state(self._http.send(self._about_run("POST", run, "/usage", tokens=tokens, cost=cost)))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base[httpx.AsyncClient]):
    """`Client`, for async code."""

    _http_class = httpx.AsyncClient

    async def tools(
        self, format: Format | None = None, *, query: str | None = None, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """The tools that this agent may call; with `query`, those that match, best first."""
        return _tools(await self._http.send(self._listing(format, query, limit)))

    async def call(
        self, name: str, arguments: Arguments = None, *, run: str | None = None, idempotency_key: str | None = None
    ) -> Answer:
        """Calls a tool. `arguments` is a dict or JSON text."""
        return _answer(await self._http.send(self._calling(name, arguments, run, idempotency_key)))

    async def respond(
        self, tool_call: object, *, run: str | None = None, idempotency_key: str | None = None
    ) -> dict[str, Any]:
        """Makes a model's tool call, and gives the message to send back, in the same provider's form."""
        call = read_tool_call(tool_call)
        response = await self._http.send(self._calling(call.name, call.arguments, run, idempotency_key))
        return call.message(*_outcome(response))

    async def open_run(
        self,
        run: str | None = None,
        *,
        goal: str | None = None,
        tools: list[str] | None = None,
        parent: str | None = None,
        budget: Budget | None = None,
    ) -> dict[str, Any]:
        """Opens a run, or with `parent` a child run. Opening it again keeps its state, and can only narrow it."""
        return _run_state(await self._http.send(self._opening(run, goal, tools, parent, budget)))

    async def get_run(self, run: str | None = None) -> dict[str, Any]:
        """A run's status, checkpoint, facts, calls of unknown outcome and budget left."""
        return _run_state(await self._http.send(self._about_run("GET", run)))

    async def set_status(self, status: Status, *, run: str | None = None) -> dict[str, Any]:
        """`completed`, `failed` and `cancelled` are final."""
        return _run_state(await self._http.send(self._about_run("PATCH", run, status=status)))

    async def report_usage(self, *, tokens: int = 0, cost: float = 0, run: str | None = None) -> dict[str, Any]:
        """Adds to what the run has spent on its model."""
        return _run_state(await self._http.send(self._about_run("POST", run, "/usage", tokens=tokens, cost=cost)))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _setting(given: str | None, name: str, variable: str) -> str:
    # Stripped, because a key read from a file ends in a newline, and httpx would quote the key in its complaint.
    if value := (os.environ.get(variable, "") if given is None else given).strip():
        return value
    raise ValueError(f"Callgate needs a {name}: pass {name}= or set {variable}.")


def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return f".{host.rstrip('.')}".endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _segment(text: str) -> str:
    return quote(text, safe="", errors="replace").replace(".", "%2E")  # Or ".." would climb out of the path.


def _tools(response: httpx.Response) -> list[dict[str, Any]]:
    tools: list[dict[str, Any]] = _unless_refused(response, "tools")["tools"]
    return tools


def _run_state(response: httpx.Response) -> dict[str, Any]:
    state: dict[str, Any] = _unless_refused(response, "budget_left")
    return state


def _unless_refused(response: httpx.Response, expected: str) -> Any:
    if response.is_success:
        return _body(response, expected)
    error = _body(response, "error")["error"]
    raise _failure(response, f"{error['code']}: {error['message']} {error['next_step']}")


def _answer(response: httpx.Response) -> Answer:
    answer: Answer = _body(response, "success")
    return answer


def _outcome(response: httpx.Response) -> tuple[str, bool]:
    """The gateway's own text, so that the model gets every part of a refusal and every digit of a result."""
    return response.text, not _answer(response)["success"]


def _body(response: httpx.Response, expected: str) -> Any:
    try:
        body = response.json()
    except ValueError:
        body = None
    if isinstance(body, dict) and expected in body and ("success" in body or response.is_success):
        return body
    raise _failure(response, f"HTTP {response.status_code} from {response.url.host} is not an answer from Callgate.")


def _failure(response: httpx.Response, message: str) -> httpx.HTTPStatusError:
    return httpx.HTTPStatusError(message, request=response.request, response=response)
