"""Checking that the audit log is as it was written.

A chain shows any edit, removal or reordering within it. It cannot show that its end was cut off, or that all of it was
rewritten: that takes a head saved somewhere that the log's keeper cannot change.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from callgate_gateway.audit.log import link
from callgate_gateway.audit.reader import AuditReader, Chain, Row
from callgate_gateway.audit.records import PRUNED, decode_call, decode_event

MAX_PROBLEMS = 100


class Head(NamedTuple):
    chain: str
    seq: int
    hash: str

    def __str__(self) -> str:
        return f"{self.chain}:{self.seq}:{self.hash}"


def read_heads(text: str) -> list[Head]:
    """Every head in a text, such as the saved output of `audit verify`."""
    found = re.findall(r"\b([0-9a-f]{12}):([0-9]{1,18}):([0-9a-f]{64})\b", text.lower())
    return [Head(chain, int(seq), digest) for chain, seq, digest in found]


@dataclass
class Verification:
    records: int = 0
    heads: list[Head] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def verify(log: AuditReader, saved: Iterable[Head] = ()) -> Verification:
    result, saved = Verification(), list(saved)
    for name in sorted({*(chain.chain for chain in log.chains()), *log.chain_names(), *(h.chain for h in saved)}):
        while (found := _verify_chain(log, name, [head for head in saved if head.chain == name])) is None:
            pass
        result.records += found.records
        result.heads += found.heads
        result.problems += found.problems[: MAX_PROBLEMS - len(result.problems)]
    return result


def _verify_chain(log: AuditReader, name: str, saved: list[Head]) -> Verification | None:
    """None if a prune overtook the reading."""
    result, chain = Verification(), log.chain(name)
    start = Head(name, 0, name)
    if chain is None or chain.pruned_through:
        start = recorded_starts(log).get(name, start)
    if chain and chain.pruned_through < start.seq:
        # A prune is under way. What it has yet to delete must lead to the start that it recorded.
        saved, start = [*saved, start], Head(name, chain.pruned_through, chain.pruned_hash)
    for problem in _walk(log.rows(name), start, chain, saved, result):
        if not result.problems and chain and (now := log.chain(name)) and now.pruned_through > chain.pruned_through:
            return None
        if len(result.problems) < MAX_PROBLEMS:
            result.problems.append(f"chain {name}: {problem}")
    return result


def follows(head: Head, row: Row) -> bool:
    return row.seq == head.seq + 1 and row.hash == link(head.hash, row.body.encode()) and _columns_agree(row)


def recorded_starts(log: AuditReader) -> dict[str, Head]:
    """A chain may start late only where a record, itself in a chain, says that it was pruned."""
    starts: dict[str, Head] = {}
    for action in (PRUNED, log.source.pruned_alone):
        for head in (head for body in log.event_bodies(action) for head in read_heads(body)):
            starts[head.chain] = max(head, starts.get(head.chain, head))
    return starts


def _walk(
    rows: Iterable[Row], head: Head, chain: Chain | None, saved: list[Head], result: Verification
) -> Iterator[str]:
    start, unsettled = head, {}
    if chain is None:
        yield "it is not in the list of chains"
    for each in saved:
        if each.seq < start.seq or (each.seq == start.seq and each != start):
            yield f"the saved head {each.seq} cannot be checked: the chain is pruned through {start.seq}"
    for row in rows:
        result.records += 1
        if row.seq <= start.seq:
            yield f"record {row.seq} is before the start of the chain; if a prune was interrupted, run it again"
            continue
        if row.seq != head.seq + 1:
            yield f"records {head.seq + 1} to {row.seq - 1} are missing"
        elif not follows(head, row):
            yield f"record {row.seq} has been changed or moved"
        head = Head(head.chain, row.seq, row.hash)
        if any(each.seq == head.seq and each != head for each in saved):
            yield f"record {row.seq} is not the one in the saved head: the chain has been rewritten"
        if row.kind == "intent":
            unsettled[row.id] = row.seq
        else:
            unsettled.pop(row.id, None)
    reached = max([chain.settled_through if chain else 0, *(each.seq for each in saved)])
    if head.seq < reached:
        yield f"it ends at record {head.seq}, and once had {reached}: it has been cut short"
    if chain and (hidden := [seq for seq in unsettled.values() if seq <= chain.settled_through]):
        yield f"record {hidden[0]} is a call with no outcome, which the list of chains hides"
    if head.seq:
        result.heads.append(head)


def _columns_agree(row: Row) -> bool:
    """Queries go by the columns, so changing one would hide a record without touching its body."""
    try:
        record = decode_event(row.body) if row.kind == "event" else decode_call(row.body)
    except msgspec.DecodeError:
        return False
    return record.columns() == (row.kind, row.id, row.agent, row.run_id, row.tool, row.outcome, row.facet)
