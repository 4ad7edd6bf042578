"""Results too long for a model's context: stored whole, shown as a preview, and read in pages."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.core.offload import offload
from callgate_gateway.core.result import Result
from callgate_gateway.masking.masker import COST, Unexaminable
from callgate_gateway.masking.results import mask_stored
from callgate_gateway.masking.settings import Hidden
from callgate_gateway.runs import record
from callgate_gateway.runs.provenance import History
from callgate_gateway.store.protocol import Store, Transaction

KEEP_SECONDS = 86_400
_CHUNK_CHARS = 65_536  # So that a page costs the same wherever it is in the result.


class Source(msgspec.Struct, frozen=True):
    tools: list[str] = []
    masks: list[str] = []  # The digests of those that have been applied.


class _Label(msgspec.Struct):
    root: str  # Read from another run, a result would escape the labels that its tool put on this one.
    chars: int
    page_chars: int
    labels: list[str] = []  # The implicit run forgets its labels sooner than its results.
    principal: str = ""  # Whose it is, where several users share the agent's name.
    source: Source = Source()


def text_of(result: Result) -> str:
    if result.kind not in ("mcp", "binary"):
        return result.text
    whole = result.content
    if result.kind == "mcp":
        blocks = result.value.get("content", [])
        if result.value.get("structuredContent") is None:
            if all(block.get("type") == "text" for block in blocks):
                return "\n".join(block["text"] for block in blocks)
        elif not _only_restate(blocks, whole):
            whole = {"structuredContent": whole, "content": blocks}
    return msgspec.json.encode(whole).decode()


def _only_restate(blocks: list[dict[str, Any]], structured: Any) -> bool:
    """MCP asks for a structured result to be repeated as text. SDKs wrap one that is not an object in `result`."""
    if len(blocks) != 1 or blocks[0].get("type") != "text":
        return not blocks
    readings = [blocks[0]["text"]]
    with suppress(ValueError, RecursionError):
        readings.append(msgspec.json.decode(readings[0]))
    return any(structured in (reading, {"result": reading}) for reading in readings)


def note_untrusted(txn: Transaction, result_id: str) -> None:
    """The implicit run forgets an untrusted read sooner than its result, and each page is such a read again."""
    txn.put(f"result:{result_id}:untrusted", b"1", KEEP_SECONDS + 60, lazy=True)


def _save(txn: Transaction, result_id: str, label: _Label, text: str) -> None:
    txn.put(f"result:{result_id}", msgspec.json.encode(label), KEEP_SECONDS)
    for start in range(0, len(text), _CHUNK_CHARS):
        txn.put(f"result:{result_id}:{start}", text[start : start + _CHUNK_CHARS].encode(), KEEP_SECONDS + 60)


def _read(txn: Transaction, result_id: str, offset: int, end: int) -> str:
    first = offset - offset % _CHUNK_CHARS
    chunks = [txn.get(f"result:{result_id}:{start}") or b"" for start in range(first, end, _CHUNK_CHARS)]
    return b"".join(chunks).decode()[offset - first : end - first]


class ResultStore:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def put(
        self, call: Call, root: str, labels: Iterable[str] | None, text: str, page_chars: int, source: Source
    ) -> dict[str, Any]:
        """With no `labels`, it takes the run's."""

        def body(txn: Transaction) -> None:
            kept = list(record.labels_of(txn, root) if labels is None else labels)
            _save(txn, call.id, _Label(root, len(text), page_chars, kept, call.principal or call.user, source), text)

        await self._store.transact(call.agent.name, body)
        preview = text[:page_chars]
        return {"result_id": call.id, "total_chars": len(text), "preview": preview, "next_offset": len(preview)}

    async def mask_again(self, agent: str, result_id: str, masks_on: Callable[[list[str]], Sequence[Hidden]]) -> None:
        """Applies the masks added since it was stored. A page alone would not do: it may hold half of a value."""

        def read(txn: Transaction) -> tuple[_Label, list[Hidden], str] | None:
            if (stored := txn.get(f"result:{result_id}")) is None:
                return None
            label = msgspec.json.decode(stored, type=_Label)
            added = [mask for mask in masks_on(label.source.tools) if mask.digest not in label.source.masks]
            return (label, added, _read(txn, result_id, 0, label.chars)) if added else None

        if (stale := await self._store.transact(agent, read)) is None:
            return
        label, added, text = stale
        try:
            text = await offload(len(text) * COST, mask_stored, added, text)
        except Unexaminable as reason:
            message = f"That result is withheld: policy now masks values in it, and it cannot be examined, as {reason}."
            raise Refused(Error(Code.TOOL_ERROR, message, "If the tool only reads, call it again.")) from None
        source = Source(label.source.tools, [*label.source.masks, *(mask.digest for mask in added)])

        def write(txn: Transaction) -> None:
            for start in range(0, label.chars, _CHUNK_CHARS):
                txn.delete(f"result:{result_id}:{start}")
            _save(txn, result_id, msgspec.structs.replace(label, chars=len(text), source=source), text)

        await self._store.transact(agent, write)

    async def page(
        self, call: Call, root: str, result_id: str, offset: int, length: int | None, principals: Collection[str] = ()
    ) -> dict[str, Any]:
        def body(txn: Transaction) -> dict[str, Any]:
            stored = txn.get(f"result:{result_id}")
            label = msgspec.json.decode(stored, type=_Label) if stored else None
            if label is None or label.root != root or label.principal not in ("", call.user, *principals):
                message = "This run has no stored result with that id. Results are kept for a day."
                raise Refused(Error(Code.TOOL_ERROR, message, "Check the result_id, or call the tool again."))
            record.add_labels(txn, label.root, label.labels)
            if txn.get(f"result:{result_id}:untrusted"):
                History(txn, root).note_untrusted_read()
            end = min(label.chars, offset + (length or label.page_chars))
            text = _read(txn, result_id, offset, end)
            return {"text": text, "total_chars": label.chars, "next_offset": end if end < label.chars else None}

        return await self._store.transact(call.agent.name, body)
