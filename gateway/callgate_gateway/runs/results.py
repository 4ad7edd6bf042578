"""Results too long for a model's context: stored whole, shown as a preview, and read in pages."""

from contextlib import suppress
from typing import Any

import msgspec

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.core.result import McpReply, Result
from callgate_gateway.runs import record
from callgate_gateway.store.protocol import Store, Transaction

KEEP_SECONDS = 86_400
_CHUNK_CHARS = 65_536  # So that a page costs the same wherever it is in the result.


class _Label(msgspec.Struct):
    root: str  # Read from another run, a result would escape the labels that its tool put on this one.
    chars: int
    page_chars: int
    labels: list[str] = []  # The implicit run forgets its labels sooner than its results.


def text_of(result: Result) -> str:
    whole = result.value
    if isinstance(result.reply, McpReply):
        blocks = result.reply.result.get("content", [])
        if result.reply.result.get("structuredContent") is None:
            if all(block.get("type") == "text" for block in blocks):
                return "\n".join(block["text"] for block in blocks)
        elif not _only_restate(blocks, whole):
            whole = {"structuredContent": whole, "content": blocks}
    return result.text or msgspec.json.encode(whole).decode()


def _only_restate(blocks: list[dict[str, Any]], structured: Any) -> bool:
    """MCP asks for a structured result to be repeated as text. SDKs wrap one that is not an object in `result`."""
    if len(blocks) != 1 or blocks[0].get("type") != "text":
        return not blocks
    readings = [blocks[0]["text"]]
    with suppress(ValueError, RecursionError):
        readings.append(msgspec.json.decode(readings[0]))
    return any(structured in (reading, {"result": reading}) for reading in readings)


class ResultStore:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def put(self, call: Call, text: str, page_chars: int) -> dict[str, Any]:
        def plan(txn: Transaction) -> None:
            assert call.tool
            root = call.lineage[-1]
            # A stand-in's labels are known here only by what it left on the run.
            labels = record.labels_of(txn, root, call.started) if call.answered_by else call.tool.labels
            label = _Label(root, len(text), page_chars, list(labels))
            txn.put(f"result:{call.id}", msgspec.json.encode(label), KEEP_SECONDS)
            for start in range(0, len(text), _CHUNK_CHARS):
                txn.put(f"result:{call.id}:{start}", text[start : start + _CHUNK_CHARS].encode(), KEEP_SECONDS + 60)

        await self._store.transact(call.agent.name, plan)
        preview = text[:page_chars]
        return {"result_id": call.id, "total_chars": len(text), "preview": preview, "next_offset": len(preview)}

    async def page(self, call: Call, result_id: str, offset: int, length: int | None) -> dict[str, Any]:
        def plan(txn: Transaction) -> dict[str, Any]:
            stored = txn.get(f"result:{result_id}")
            label = msgspec.json.decode(stored, type=_Label) if stored else None
            if label is None or label.root != call.lineage[-1]:
                message = "This run has no stored result with that id. Results are kept for a day."
                raise Refused(Error(Code.TOOL_ERROR, message, "Check the result_id, or call the tool again."))
            record.add_labels(txn, label.root, label.labels, call.started)
            end = min(label.chars, offset + (length or label.page_chars))
            first = offset - offset % _CHUNK_CHARS
            chunks = [txn.get(f"result:{result_id}:{start}") or b"" for start in range(first, end, _CHUNK_CHARS)]
            text = b"".join(chunks).decode()[offset - first : end - first]
            return {"text": text, "total_chars": label.chars, "next_offset": end if end < label.chars else None}

        return (await self._store.transact(call.agent.name, plan))[0]
