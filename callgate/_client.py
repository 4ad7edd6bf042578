"""The two clients, and the operations that they share."""

import json
import os
import ssl
from ipaddress import ip_address
from math import ceil
from typing import Any, Generic, Self, TypeVar
from urllib.parse import quote

import httpx

from callgate._exchange import Exchange, operation
from callgate._tool_calls import Arguments, read_tool_call
from callgate._types import Answer, Budget, Format, Json, Reply, Rollback, Status, Step

Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)

_CONNECT_SECONDS = 10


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

    @operation
    def tools(
        self, format: Format | None = None, *, query: str | None = None, limit: int | None = None
    ) -> Exchange[list[Json]]:
        """The tools that this agent may call; with `query`, those that match, best first."""
        return self._http.build_request("GET", "/v1/tools", params=_given(format=format, q=query, limit=limit)), _tools

    @operation
    def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        run: str | None = None,
        idempotency_key: str | None = None,
        wait: float | None = None,
        background: bool = False,
    ) -> Exchange[Answer]:
        """Calls a tool. `arguments` is a dict or JSON text.

        `wait` holds it up to that many seconds for an approval. With `background`, the answer is `in_progress` as
        soon as the call is admitted, and `get_call` fetches the real one.
        """
        return self._calling(name, arguments, run, idempotency_key, wait, background), _answer

    @operation
    def respond(
        self,
        tool_call: object,
        *,
        run: str | None = None,
        idempotency_key: str | None = None,
        wait: float | None = None,
    ) -> Exchange[Json]:
        """Makes a model's tool call, and gives the message to send back, in the same provider's form."""
        call = read_tool_call(tool_call)
        request = self._calling(call.name, call.arguments, run, idempotency_key, wait)
        return request, lambda response: call.message(*_outcome(response))

    @operation
    def get_call(self, call_id: str, *, wait: float = 0) -> Exchange[Answer]:
        """An earlier call's answer, or `in_progress` if it still has none after `wait` seconds."""
        path, params = f"/v1/calls/{_segment(call_id)}", {"wait": ceil(wait)}
        return self._http.build_request("GET", path, params=params, timeout=self._timeout_with(wait)), _answer

    @operation
    def open_run(
        self,
        run: str | None = None,
        *,
        goal: str | None = None,
        constraints: list[str] | None = None,
        plan: list[Step] | None = None,
        tools: list[str] | None = None,
        parent: str | None = None,
        budget: Budget | None = None,
    ) -> Exchange[Json]:
        """Opens a run, or with `parent` a child run. Opening it again keeps its state, and can only narrow it."""
        form = _given(
            id=run or self._run,
            goal=goal,
            constraints=constraints,
            plan=plan,
            tools=tools,
            parent=parent,
            budget=budget,
        )
        return self._http.build_request("POST", "/v1/runs", json=form), _run_state

    @operation
    def get_run(self, run: str | None = None) -> Exchange[Json]:
        """A run's status, plan, checkpoint, facts, calls of unknown outcome and budget left."""
        return self._about_run("GET", run), _run_state

    @operation
    def set_status(self, status: Status, *, run: str | None = None) -> Exchange[Json]:
        """`completed`, `failed` and `cancelled` are final."""
        return self._about_run("PATCH", run, form={"status": status}), _run_state

    @operation
    def report_usage(
        self, *, tokens: int = 0, cost: float = 0, note: str | None = None, run: str | None = None
    ) -> Exchange[Json]:
        """Adds to what the run has spent on its model. `note` says what the model decided, for the run's timeline."""
        return self._about_run("POST", run, "/usage", _given(tokens=tokens, cost=cost, note=note)), _run_state

    @operation
    def propose_plan(self, plan: list[Step], *, run: str | None = None, wait: float | None = None) -> Exchange[Answer]:
        """Calls `gate_plan`, as a model would. A harness gives its own plan to `open_run`."""
        return self._calling("gate_plan", {"plan": plan}, run, wait=wait), _answer

    @operation
    def finish_step(self, step: str, output: Any = None, *, run: str | None = None) -> Exchange[Reply]:
        """Ends a step if its output and check pass. Then `result` is the run's state. If not, `error` says why."""
        return self._about_run("POST", run, "/finish_step", _given(id=step, output=output)), _step_end

    @operation
    def rollback(
        self, *, to: str | None = None, dry_run: bool = False, skip: list[str] | None = None, run: str | None = None
    ) -> Exchange[Rollback]:
        """Undoes the run's writes, newest first: back to a finished step or a call, or else all of them.

        `skip` has the call ids of writes to leave in place. See `complete`: one that stops early raises nothing.
        """
        return self._about_run("POST", run, "/rollback", _given(to=to, dry_run=dry_run, skip=skip)), _rollback

    def _calling(
        self,
        name: str,
        arguments: Arguments,
        run: str | None,
        idempotency_key: str | None = None,
        wait: float | None = None,
        background: bool = False,
    ) -> httpx.Request:
        preferences = ["respond-async"] * background + ([] if wait is None else [f"wait={ceil(wait)}"])
        given = {
            "Content-Type": "application/json",
            "X-Run-Id": run or self._run,
            "Idempotency-Key": idempotency_key,
            "Prefer": ", ".join(preferences) or None,
        }
        headers = {header.encode(): value.encode() for header, value in _given(**given).items()}
        # Text goes as it is, even if cut off: the gateway records the attempt and tells the model what is wrong.
        body = arguments if isinstance(arguments, str) else json.dumps(arguments)
        path, content = f"/v1/tools/{_segment(name)}", body.encode(errors="surrogatepass")
        return self._http.build_request(
            "POST", path, content=content, headers=headers, timeout=self._timeout_with(wait or 0)
        )

    def _about_run(self, method: str, run: str | None, suffix: str = "", form: Json | None = None) -> httpx.Request:
        if not (run := run or self._run):
            raise ValueError("This needs a run id: pass run= here or to the client.")
        return self._http.build_request(method, f"/v1/runs/{_segment(run)}{suffix}", json=form)

    def _timeout_with(self, wait: float) -> httpx.Timeout:
        """Time that the caller asked to wait is not taken from the tool's."""
        usual = self._http.timeout
        return httpx.Timeout(**usual.as_dict() | {"read": usual.read and usual.read + wait})


class Client(_Base[httpx.Client]):
    """Calls tools through a gateway. A refusal is an answer, not an exception, and nothing is ever sent twice."""

    _http_class = httpx.Client

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base[httpx.AsyncClient]):
    """`Client`, for async code."""

    _http_class = httpx.AsyncClient

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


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


def _tools(response: httpx.Response) -> list[Json]:
    tools: list[Json] = _unless_refused(response, "tools")["tools"]
    return tools


def _run_state(response: httpx.Response) -> Json:
    state: Json = _unless_refused(response, "budget_left")
    return state


def _step_end(response: httpx.Response) -> Reply:
    return {"success": True, "result": _run_state(response)} if response.is_success else _answer(response)


def _rollback(response: httpx.Response) -> Rollback:
    report: Rollback = _unless_refused(response, "undone")
    return report


def _unless_refused(response: httpx.Response, expected: str) -> Any:
    if response.is_success:
        return _body(response, expected)
    error = _body(response, "error")["error"]
    faults = "".join(f"\n{each['path'] or '/'}: {each['message']}" for each in error.get("violations", ()))
    raise _failure(response, f"{error['code']}: {error['message']} {error['next_step']}{faults}")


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
