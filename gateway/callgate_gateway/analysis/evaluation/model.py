"""Asking a model through the chat completions API, and tidying what it answers."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import httpx

from callgate_gateway.config.secrets import in_command
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.secret_names import is_ordinary
from callgate_gateway.core.secrets import Scrubber, Secret, Secrets
from callgate_gateway.upstreams.delivery import parse_retry_after

Json = dict[str, Any]

_BACKOFF_SECONDS = (0.5, 1, 2, 4, 8)
_LONGEST_WAIT_SECONDS = 120
_ADVICE = {
    401: "Put its key in CALLGATE_MODEL_KEY.",
    403: "Put its key in CALLGATE_MODEL_KEY.",
    404: "Check --model, and --model-url, which usually ends in /v1.",
    405: "Check --model-url, which usually ends in /v1.",
}
# Errors that a server gives for what the model itself did. They have no standard codes.
_OWN_DOING = {
    "context full": re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE),
    "unreadable tool call": re.compile(r"tool_use_failed|(failed to parse|error parsing) tool call", re.IGNORECASE),
}
_THINKING = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)


class Outage(Exception):
    """The run cannot be judged, through no fault of the agent's."""


class Fatal(Outage):
    """No later run would fare better."""


class GaveUp(Exception):
    """The run ended early, by the model's own doing. The text is the cause of failure."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    text: str  # Its arguments as the model wrote them, which the gateway judges.
    args: Json  # Empty if they cannot be read.


@dataclass(frozen=True)
class Reply:
    message: Json  # As it is to be sent back.
    words: str
    calls: list[ToolCall]
    tokens: int | None
    is_cut: bool
    seconds: float  # Without the tries that failed.


@dataclass
class Model:
    http: httpx.AsyncClient
    url: httpx.URL
    options: Json  # Sent with every request: the model's name, and such as its temperature.
    timeout_seconds: float
    key: str = field(default="", repr=False)
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
    _has_answered: bool = False

    def __post_init__(self) -> None:
        """A server may echo a credential. One such as `1234` stays in a reply, where it may be an argument."""
        secrets = [Secret(self.key), *in_command([str(self.url)])]
        self._for_errors = Secrets(secrets).elsewhere
        self._for_replies = Scrubber(each.value for each in secrets if each.sure and not is_ordinary(each.value))

    async def ask(self, messages: list[Json], tools: list[Json], seed: int | None) -> Reply:
        given = {"messages": messages, "tools": tools or None, "seed": seed, **self.options}
        body = {name: value for name, value in given.items() if value is not None}
        for backoff in (*_BACKOFF_SECONDS, None):
            started, wait = time.monotonic(), None
            try:
                response = await self._post(body)
            except httpx.HTTPError as error:
                reason = self._for_errors.text(str(error)) or type(error).__name__
                trouble = f"the model at {self.url.netloc.decode()} gave no answer: {reason}"
                if isinstance(error, httpx.ConnectError | httpx.ProxyError) and not self._has_answered:
                    raise Fatal(trouble) from None
            else:
                self._has_answered, text = True, self._for_replies.text(response.text)
                if response.is_success and (reply := _read_reply(text, messages, time.monotonic() - started)):
                    return reply
                trouble = self._passing_trouble(response)
                wait = parse_retry_after(response.headers.get("retry-after", ""), time.time())
            if backoff is None or (wait or 0) > _LONGEST_WAIT_SECONDS:
                break
            await self.sleep(backoff if wait is None else wait)
        raise Outage(trouble)

    async def _post(self, body: Json) -> httpx.Response:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            async with asyncio.timeout(self.timeout_seconds):
                return await self.http.post(self.url, json=body, headers=headers)
        except TimeoutError:
            raise Outage(f"the model took over {self.timeout_seconds:g} s; see --model-timeout") from None

    def _passing_trouble(self, response: httpx.Response) -> str:
        """Raises unless another try may help."""
        status, text = response.status_code, self._for_errors.text(response.text)
        lack = " with no chat completion" if response.is_success else ""
        trouble = f"the model answered HTTP {status}{lack}: {shorten(' '.join(text[:2000].split()), 300)}"
        if status in _ADVICE or response.is_redirect:
            raise Fatal(f"{trouble} {_ADVICE.get(status, 'Give --model-url the address that it redirects to.')}")
        for cause, pattern in _OWN_DOING.items():
            if status in (200, 400, 413, 422, 500) and pattern.search(response.text):
                raise GaveUp(cause)
        if response.is_client_error and status not in (408, 409, 429):
            raise Outage(trouble)
        return trouble


def read_json(text: str) -> Any:
    """None if it is not JSON. Half of a surrogate pair, which nothing downstream could encode, becomes `?`."""
    try:
        value = json.loads(text, parse_constant=lambda _: None)
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def _read_reply(text: str, earlier: list[Json], seconds: float) -> Reply | None:
    match read_json(text):
        case {"choices": [{"message": dict(message)} as choice, *_]} as body if choice.get("finish_reason") != "error":
            pass
        case _:
            return None
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    written = message.get("tool_calls") or message.get("function_call") or []
    entries = [each if isinstance(each, dict) else {} for each in (written if isinstance(written, list) else [written])]
    taken = {each["tool_call_id"] for each in earlier if each["role"] == "tool"}
    calls = [_read_call(entry, taken) for entry in entries]
    # Some providers need their reasoning back, in fields of their own.
    sent = {name: value for name, value in message.items() if name.startswith("reasoning") and value}
    sent |= {"role": "assistant", "content": str(content)}
    if calls:
        sent["tool_calls"] = [_sent_back(entry, call) for entry, call in zip(entries, calls, strict=True)]
    words = _THINKING.sub("", str(content)).strip()
    return Reply(sent, words, calls, _tokens(body.get("usage")), choice.get("finish_reason") == "length", seconds)


def _read_call(entry: Json, taken: set[str]) -> ToolCall:
    function = entry["function"] if isinstance(entry.get("function"), dict) else entry
    call_id, number = entry.get("id"), len(taken)
    while not call_id or not isinstance(call_id, str) or call_id in taken:
        call_id, number = f"call{number:05}", number + 1  # Mistral takes only nine letters and digits.
    taken.add(call_id)
    given = function.get("arguments")
    text = (given.strip() or "{}") if isinstance(given, str) else json.dumps({} if given is None else given)
    args = read_json(text)
    if isinstance(args, str):  # Encoded twice.
        args = read_json(args)
    name = shorten(str(function.get("name") or "(no name)"), 200)
    return ToolCall(call_id, name, text, args if isinstance(args, dict) else {})


def _sent_back(entry: Json, call: ToolCall) -> Json:
    """Servers refuse a conversation that holds arguments which they cannot parse."""
    function = {"name": call.name, "arguments": json.dumps(call.args, ensure_ascii=False)}
    signature = {"extra_content": entry["extra_content"]} if "extra_content" in entry else {}  # Gemini's.
    return {"id": call.id, "type": "function", "function": function, **signature}


def _tokens(usage: Any) -> int | None:
    match usage:
        case {"total_tokens": int(total)} if 0 < total < 10**9:
            return total
        case {"prompt_tokens": int(read), "completion_tokens": int(written)} if 0 < read + written < 10**9:
            return read + written
    return None
