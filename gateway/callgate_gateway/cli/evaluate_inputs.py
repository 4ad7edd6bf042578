"""What `callgate eval` reads, checks and asks before it makes any call."""

import os
import re
import secrets
import sys
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
from yarl import URL

from callgate_gateway.analysis.evaluation.gateway import writes_among
from callgate_gateway.analysis.evaluation.marks import NAME
from callgate_gateway.analysis.evaluation.model import Json, Model
from callgate_gateway.analysis.evaluation.suite import Task, read_suite, unknown_tools
from callgate_gateway.cli.output import Failure
from callgate_gateway.cli.remote import Remote, refused
from callgate_gateway.cli.terminal import console, say
from callgate_gateway.core.network_errors import Unreachable
from callgate_gateway.core.plurals import counted
from callgate_gateway.core.proxies import proxy_from_variables
from callgate_registry.files import Problem
from callgate_registry.models import parse_duration

_PATH = "/chat/completions"


def now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def read_name(given: str | None) -> str:
    if given is None:
        return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    if not re.fullmatch(NAME, given):
        raise Failure("--name takes up to 60 letters, digits, dots, hyphens and underscores, as in new-policy")
    return given


def read_share(text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(ValueError):
        if 0 <= (share := float(text.strip().replace("%", "e-2"))) <= 1:
            return share
    raise Failure(f'--min-completion takes a share such as 0.8 or 80%, not "{text}"')


def read_tasks(suite: Path) -> list[Task]:
    problems: list[Problem] = []
    tasks = read_suite(suite, problems)
    report_problems(problems)
    return tasks


def read_tools(remote: Remote, tasks: list[Task]) -> dict[str, Json]:
    listing = remote.send("GET", "/v1/tools")
    if "error" in listing:
        raise refused("/v1/tools", listing["error"])
    if not (tools := {tool["name"]: tool for tool in listing.get("tools", ())}):
        raise Failure("this key may call no tool; allow it some in the gateway's policy")
    report_problems(unknown_tools(tasks, tools))
    return tools


def report_problems(problems: Collection[Problem]) -> None:
    for problem in sorted(problems):
        say(problem, stderr=True, style="yellow" if problem.warning else "")
    if errors := sum(not problem.warning for problem in problems):
        raise Failure(f"the suite has {counted(errors, 'error')}, so nothing was run")


def confirm_writes(tools: dict[str, Json]) -> None:
    if not (writes := writes_among(tools)):
        return
    warning = f"the model's calls are real, and this key can write with: {', '.join(writes)}."
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise Failure(f"{warning} Add --allow-writes, or use a key that can only read.")
    say(f"T{warning[1:]}", stderr=True, style="yellow")
    console(stderr=True).print("Run the suite? [y/N] ", end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Failure("nothing was run")


def model_at(address: str, settings: Json, timeout: str) -> Model:
    try:
        url = URL(address.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise Failure("--model-url should be a URL such as http://127.0.0.1:8000/v1")
    url = url.with_path(url.raw_path.rstrip("/").removesuffix(_PATH) + _PATH, encoded=True, keep_query=True)
    try:
        seconds, proxy = parse_duration(timeout), proxy_from_variables(url)
    except (ValueError, Unreachable) as error:
        raise Failure(str(error)) from None
    # With a transport of its own, httpx reads no proxy variable.
    transport = httpx.AsyncHTTPTransport(proxy=str(proxy) if proxy else None)
    http = httpx.AsyncClient(transport=transport, timeout=httpx.Timeout(None, connect=10))
    return Model(http, httpx.URL(str(url)), settings, seconds, _model_key(url))


def _model_key(url: URL) -> str:
    """OpenAI's key is often set for other programs, so it goes to OpenAI alone."""
    is_openai = (url.scheme, url.host) == ("https", "api.openai.com")
    key = (os.environ.get("CALLGATE_MODEL_KEY") or (os.environ.get("OPENAI_API_KEY", "") if is_openai else "")).strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise Failure("the model's key should be ASCII with no spaces")
    if key and key == os.environ.get("CALLGATE_KEY", "").strip():
        raise Failure("CALLGATE_MODEL_KEY holds the gateway's key, which the model's server must not get")
    return key
