"""Which run a client's request belongs to: that of its conversation, however it was resumed, forked or delegated.

Nothing here is read from a call's arguments, so a model cannot choose its run. A request that cannot be placed is
refused, since any other run would lack the conversation's labels.
"""

import asyncio
import hashlib
import json
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Protocol

import msgspec

ConversationId = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]{1,100}\Z")]  # It goes into file names.

# A client starts its first hook and its servers together. A much older note is of another process with the same id.
_HEAD_START_SECONDS = 60
# Claude Code writes its transcript a moment after the fact.
_TRANSCRIPT_TRIES, _TRANSCRIPT_PAUSE_SECONDS = 30, 0.1
_CURRENT = "current"


class UnknownRunError(Exception):
    """The text says why, and what to do."""


class Conversations(Protocol):
    async def run_of(self, meta: Mapping[str, Any]) -> str:
        """The run of a request with this `_meta`. Raises UnknownRunError."""


class HookEvent(msgspec.Struct):
    """What Claude Code and Gemini CLI give a hook, when a conversation starts and before each call."""

    session_id: ConversationId
    transcript_path: str | None = None
    source: str | None = None
    tool_use_id: str | None = None


def note_event(client_pid: int, event: HookEvent) -> None:
    """Leaves it for the bridge that the same client process started."""
    folder = _client_folder(client_pid)
    if not folder.exists():
        _forget_ended_clients(folder.parent)
    if event.source in ("startup", "clear"):
        _save(_run_file(event.session_id), event.session_id.encode())
    if event.tool_use_id:
        _save(folder / _call_name(event.tool_use_id), msgspec.json.encode(event))
    _save(folder / _CURRENT, msgspec.json.encode(event))


class Hooked:
    """For a client that names its conversation only to hooks."""

    def __init__(self, client_pid: int) -> None:
        self._folder = _client_folder(client_pid)
        self._since = time.time() - _HEAD_START_SECONDS

    async def run_of(self, meta: Mapping[str, Any]) -> str:
        return self._event(_CURRENT).session_id

    def _event(self, name: str) -> HookEvent:
        path = self._folder / name
        if not path.exists() or path.stat().st_mtime < self._since:
            raise UnknownRunError(
                "The client's hook did not say which conversation this is. "
                "Ask the user to add and enable the `hooks` that `callgate connect` prints."
            )
        return msgspec.json.decode(path.read_bytes(), type=HookEvent)


class ClaudeCode(Hooked):
    """CLAUDE_CODE_SESSION_ID will not do: a server's copy is new after `--continue`, and stays after `/clear`."""

    async def run_of(self, meta: Mapping[str, Any]) -> str:
        call_id = meta.get("claudecode/toolUseId")
        event = self._event(_call_name(call_id) if isinstance(call_id, str) else _CURRENT)
        for _ in range(_TRANSCRIPT_TRIES):
            if run := await asyncio.to_thread(_claude_run, event.session_id, Path(event.transcript_path or "")):
                return run
            await asyncio.sleep(_TRANSCRIPT_PAUSE_SECONDS)
        raise UnknownRunError(
            "Claude Code has saved no transcript that shows where this conversation began. "
            "Try once more, then ask the user to start a new conversation."
        )


class Codex:
    """It starts a bridge for each thread, and names the thread in calls of tools, but not in reads of resources."""

    def __init__(self) -> None:
        self._home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
        self._runs: dict[str, str] = {}
        self._latest: str | None = None

    async def run_of(self, meta: Mapping[str, Any]) -> str:
        if "x-codex-turn-metadata" in meta:
            turn = msgspec.convert(meta["x-codex-turn-metadata"], _CodexTurn)
            if turn.session_id not in self._runs:
                is_subagent = turn.thread_id != turn.session_id
                known = turn.session_id if is_subagent else turn.forked_from_thread_id or turn.session_id
                self._runs[turn.session_id] = await asyncio.to_thread(self._first_thread, known)
            self._latest = self._runs[turn.session_id]
        if self._latest is None:
            raise UnknownRunError(
                "Codex names its conversation only when it calls a tool. "
                "Call any tool of this server, then repeat this request."
            )
        return self._latest

    def _first_thread(self, thread: str) -> str:
        seen = set()
        while thread not in seen:
            seen.add(thread)
            if rollout := next(self._home.glob(f"*sessions/**/rollout-*-{thread}.jsonl"), None):
                start = msgspec.convert(next(_rows(rollout), {}).get("payload"), _CodexThread)
                thread = start.parent_thread_id or start.forked_from_id or thread
        return thread


class _CodexTurn(msgspec.Struct):
    session_id: ConversationId  # Subagents have their parent's.
    thread_id: str
    forked_from_thread_id: ConversationId | None = None


class _CodexThread(msgspec.Struct):
    parent_thread_id: ConversationId | None = None
    forked_from_id: ConversationId | None = None


def _claude_run(session: str, transcript: Path) -> str | None:
    """The first session of its line. A fork has a new id, and only its transcript tells whose copy it is."""
    run, seen = session, set()
    while run not in seen:
        seen.add(run)
        if _run_file(run).exists():
            run = _run_file(run).read_text()
            break
        if run != session:
            transcript = next(transcript.parent.parent.glob(f"*/{run}.jsonl"), transcript)
        if (origin := _claude_origin(transcript)) is None:
            return None
        run = origin
    if not _run_file(session).exists():
        _save(_run_file(session), run.encode())  # Transcripts are deleted after a time.
    return run


def _claude_origin(transcript: Path) -> str | None:
    """The session in which the oldest part of this transcript was written."""
    for row in _rows(transcript) if transcript.is_file() else ():
        if row.get("isCompactSummary"):
            # After the model's summary, Claude Code adds the path of the transcript that it sums up.
            origin = re.findall(r"/([0-9a-f-]{36})\.jsonl", str(row.get("message")))
            return origin[-1] if origin else None
        if row.get("type") == "assistant":
            copied = row.get("forkedFrom") or {}
            named = row.get("requestSessionId") or copied.get("sessionId") or row.get("sessionId")
            return str(msgspec.convert(named, ConversationId))
    return None


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as lines:
        for line in lines:
            if line.endswith(b"\n"):  # The last may be half written.
                yield json.loads(line)  # JavaScript writes halves of surrogate pairs, which msgspec refuses.


def _state_folder() -> Path:
    # Not XDG_STATE_HOME: a client may pass it to its hooks and withhold it from its servers.
    return Path.home() / ".local" / "state" / "callgate"


def _client_folder(pid: int) -> Path:
    return _state_folder() / "clients" / socket.gethostname() / str(pid)


def _run_file(session: str) -> Path:
    return _state_folder() / "conversations" / session


def _call_name(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()


def _save(path: Path, content: bytes) -> None:
    """Whole or not at all, since hooks of parallel calls run at once."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}")
    draft.write_bytes(content)
    draft.replace(path)


def _forget_ended_clients(clients: Path) -> None:
    for folder in clients.glob("[0-9]*"):
        try:
            os.kill(int(folder.name), 0)
        except (ProcessLookupError, PermissionError):
            shutil.rmtree(folder, ignore_errors=True)
