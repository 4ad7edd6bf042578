"""Where operators find requests for approval: an index in the global scope, which points into each agent's.

Each agent has a list of its own, so that a request costs no more when thousands of others wait.
"""

from math import ceil
from typing import NamedTuple

import msgspec

from callgate_gateway.store.protocol import FOREVER, Transaction

_AGENTS = "approval-agents"
_COMMON = "approvals"  # Stores of the first release have one list for all agents.
_DAY = 86_400


class Entry(NamedTuple):
    agent: str
    binding: str
    expires: float
    pending: bool


def agents(txn: Transaction) -> set[str]:
    return {*_agents(txn), *(entry.agent for entry in _read(txn, _COMMON).values())}


def of_agent(txn: Transaction, agent: str) -> dict[str, Entry]:
    common = {approval_id: entry for approval_id, entry in _read(txn, _COMMON).items() if entry.agent == agent}
    return common | _read(txn, f"approvals:{agent}")


def find(txn: Transaction, approval_id: str) -> Entry | None:
    stored = txn.get(f"approval-entry:{approval_id}")
    return msgspec.json.decode(stored, type=Entry) if stored else _read(txn, _COMMON).get(approval_id)


def put(txn: Transaction, approval_id: str, entry: Entry) -> None:
    if approval_id in (common := _read(txn, _COMMON)):
        txn.put(_COMMON, msgspec.json.encode(common | {approval_id: entry}), FOREVER)
        return
    if entry.expires <= txn.now:
        return
    listed, known = _read(txn, f"approvals:{entry.agent}") | {approval_id: entry}, _agents(txn)
    last = max(each.expires for each in listed.values())
    txn.put(f"approvals:{entry.agent}", msgspec.json.encode(listed), last - txn.now)
    txn.put(f"approval-entry:{approval_id}", msgspec.json.encode(entry), entry.expires - txn.now)
    if known.get(entry.agent, 0) < last:  # Rounded up, so that it is seldom written.
        txn.put(_AGENTS, msgspec.json.encode(known | {entry.agent: ceil(last / _DAY) * _DAY}), FOREVER)


def _agents(txn: Transaction) -> dict[str, float]:
    known = msgspec.json.decode(txn.get(_AGENTS) or b"{}", type=dict[str, float])
    return {agent: expires for agent, expires in known.items() if expires > txn.now}


def _read(txn: Transaction, key: str) -> dict[str, Entry]:
    listed = msgspec.json.decode(txn.get(key) or b"{}", type=dict[str, Entry])
    return {approval_id: entry for approval_id, entry in listed.items() if entry.expires > txn.now}
