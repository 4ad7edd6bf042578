"""The files here have the forms that `make clients` meets in the real programs."""

import io
import json
import os
import uuid

import pytest

from callgate_gateway.cli import conversations
from callgate_gateway.cli.conversations import ClaudeCode, Codex, Hooked, HookEvent, UnknownRunError, note_event

PID = os.getpid()
FIRST, SECOND, THIRD = (str(uuid.UUID(int=number)) for number in (1, 2, 3))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("CODEX_HOME", raising=False)
    monkeypatch.setattr(conversations, "_TRANSCRIPT_PAUSE_SECONDS", 0)
    return tmp_path


def write_rows(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def claude_session(home, session, *rows):
    transcript = write_rows(home / "projects" / "shop" / f"{session}.jsonl", *rows)
    note_event(PID, HookEvent(session, str(transcript)))
    return transcript


def said_in(session):
    return {"type": "assistant", "requestSessionId": session, "message": "Cut in an emoji: \ud83c"}


async def test_each_call_is_in_the_conversation_that_its_own_hook_named():
    claude = ClaudeCode(PID)
    for session, source in ((FIRST, "startup"), (SECOND, "clear")):
        note_event(PID, HookEvent(session, source=source))
        note_event(PID, HookEvent(session, tool_use_id=f"../{source}"))

    assert await claude.run_of({"claudecode/toolUseId": "../startup"}) == FIRST
    assert await claude.run_of({}) == SECOND
    with pytest.raises(UnknownRunError, match="hook did not say"):
        await claude.run_of({"claudecode/toolUseId": "unannounced"})


async def test_a_note_of_another_process_is_not_taken(home):
    note_event(PID, HookEvent(FIRST))
    assert await Hooked(PID).run_of({}) == FIRST
    with pytest.raises(UnknownRunError):
        await Hooked(PID + 1).run_of({})

    os.utime(next(home.rglob("current")), (0, 0))  # As if an earlier process had had this id.
    with pytest.raises(UnknownRunError):
        await Hooked(PID).run_of({})


def test_the_notes_of_ended_clients_are_removed(home):
    note_event(2**30, HookEvent(FIRST))
    note_event(PID, HookEvent(SECOND))
    assert [path.parent.name for path in home.rglob("current")] == [str(PID)]


async def test_a_fork_of_a_compacted_fork_is_in_the_first_run_even_when_transcripts_have_gone(home):
    summary = f"The model wrote /{THIRD}.jsonl. The full transcript is at /projects/shop/{SECOND}.jsonl"
    transcripts = [
        claude_session(home, FIRST, said_in(FIRST)),
        claude_session(home, SECOND, said_in(FIRST), said_in(SECOND)),
        claude_session(home, THIRD, {"isCompactSummary": True, "message": {"content": summary}}, said_in(THIRD)),
    ]
    assert await ClaudeCode(PID).run_of({}) == FIRST
    for transcript in transcripts:
        transcript.unlink()
    assert await ClaudeCode(PID).run_of({}) == FIRST


async def test_a_fork_of_unknown_origin_is_refused():
    note_event(PID, HookEvent(SECOND, "missing.jsonl", source="fork"))
    with pytest.raises(UnknownRunError, match="no transcript"):
        await ClaudeCode(PID).run_of({})


async def test_codex_is_followed_through_forks_and_its_reads_join_its_calls(home):
    for thread, origin in ((FIRST, None), (SECOND, FIRST), (THIRD, SECOND)):
        rollout = home / ".codex" / "sessions" / "01" / f"rollout-today-{thread}.jsonl"
        write_rows(rollout, {"payload": {"forked_from_id": origin}})
    codex = Codex()

    with pytest.raises(UnknownRunError, match="Call any tool"):
        await codex.run_of({})
    assert await codex.run_of({"x-codex-turn-metadata": {"session_id": THIRD, "thread_id": "subagent"}}) == FIRST
    assert await codex.run_of({}) == FIRST


@pytest.mark.parametrize("given", [b"", b"{}", b'{"session_id": "../elsewhere", "source": "startup"}'])
async def test_the_hook_refuses_what_is_not_an_event(callgate, monkeypatch, home, given):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(given)))
    assert (await callgate("hook", PID)).failed_with("not the event of a client's hook")
    assert not (home / ".local").exists()
