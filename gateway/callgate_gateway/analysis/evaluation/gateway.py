"""What an evaluation asks of the gateway, all with an agent's key."""

from typing import Any
from urllib.parse import quote

import httpx
import msgspec

from callgate_gateway.analysis.evaluation.model import Fatal, Json, Outage, ToolCall
from callgate_gateway.core.errors import Code
from callgate_registry.builtin import ABOUT_THE_RUN

_WAIT_SECONDS = 25  # Less than a proxy's patience.


def writes_among(tools: dict[str, Json]) -> list[str]:
    return [name for name, tool in tools.items() if tool["effect"] != "read" and name not in ABOUT_THE_RUN]


class Gateway:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def tools(self, format: str | None = None) -> list[Json]:
        listing = await self._send("GET", "/v1/tools", params={"format": format} if format else {})
        tools: list[Json] = accepted(listing)["tools"]
        return tools

    async def is_write(self, name: str) -> bool:
        """As of now. A search puts an exact name first."""
        found = accepted(await self._send("GET", "/v1/tools", params={"q": name, "limit": 1}))["tools"]
        return name in writes_among({tool["name"]: tool for tool in found})

    async def open_run(self, run_id: str, **form: Any) -> Json:
        return await self._send("POST", "/v1/runs", json={"id": run_id, **form})

    async def has_run(self, run_id: str) -> bool:
        return "error" not in await self._send("GET", _run_path(run_id))

    async def state(self, run_id: str) -> Json:
        return accepted(await self._send("GET", _run_path(run_id)))

    async def note(self, run_id: str, note: str, tokens: int = 0) -> None:
        accepted(await self._send("POST", f"{_run_path(run_id)}/usage", json={"tokens": tokens, "note": note}))

    async def finish_step(self, run_id: str, step: str, output: Any = None) -> Json | None:
        """The error, unless the step has passed."""
        answer = await self._send("POST", f"{_run_path(run_id)}/finish_step", json={"id": step, "output": output})
        return answer.get("error")

    async def end(self, run_id: str, status: str) -> None:
        accepted(await self._send("PATCH", _run_path(run_id), json={"status": status}))

    async def call(self, run_id: str, call: ToolCall) -> Json:
        path = f"/v1/tools/{quote(call.name, safe='').replace('.', '%2E')}"  # Or ".." would climb out of the path.
        headers = {b"X-Run-Id": run_id.encode(), b"Content-Type": b"application/json"}
        return await self._send("POST", path, content=call.text.encode(), headers=headers)

    async def final_answer(self, call_id: str) -> Json:
        """Of a call that went on in the background. Its tool's deadline bounds the wait."""
        while True:
            answer = await self._send("GET", f"/v1/calls/{call_id}", params={"wait": _WAIT_SECONDS})
            if running_call(answer) is None:
                return answer

    async def _send(self, method: str, path: str, **options: Any) -> Json:
        try:
            response = await self._http.request(method, path, **options)
            answer = msgspec.json.decode(response.content, type=Json)
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise Outage(f"the gateway gave no answer: {str(error) or type(error).__name__}") from None
        if not response.is_success:
            if answer.get("success") is not False:
                raise Outage(f"HTTP {response.status_code} is not an answer from Callgate")
            if answer["error"]["code"] == Code.UNAUTHENTICATED:
                raise Fatal(f"the gateway no longer takes CALLGATE_KEY: {answer['error']['message']}")
        return answer


def accepted(answer: Json) -> Json:
    if error := answer.get("error"):
        raise Outage(f"the gateway refused: {error['code']}: {error['message']}")
    return answer


def running_call(answer: Json) -> str | None:
    """The id of the call that this answer says is still running."""
    match answer:
        case {"error": {"code": Code.IN_PROGRESS, "detail": {"call_id": str(call_id)}}}:
            return call_id
    return None


def _run_path(run_id: str) -> str:
    return f"/v1/runs/{quote(run_id, safe='')}"
