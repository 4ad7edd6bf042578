"""Keeping a side effect from happening twice."""

from gateway.call import Call
from gateway.errors import Code, Error, Executed, Refused
from gateway.resilience.failures import CHECK_FIRST
from gateway.store.protocol import Transaction
from tool_registry.tool import Tool

BLIND_RETRY_SECONDS = 60


def check(txn: Transaction, call: Call, tool: Tool) -> list[str]:
    """Code behind the drop-in door uses SDKs that resend on their own, and never read `executed`."""
    if call.door != "proxy" or tool.effect.repeatable:
        return []
    key = f"unanswered:{call.fingerprint}"
    if txn.get(key):
        message = f"{tool.name} was not called: an identical call was just made, and its outcome is not known."
        raise Refused(Error(Code.DUPLICATE_CALL, message, CHECK_FIRST))
    return [key]


def mark(txn: Transaction, keys: list[str], call: Call, tool: Tool) -> None:
    for key in keys:
        txn.put(key, call.id.encode(), tool.settings.timeout + BLIND_RETRY_SECONDS)


def settle(txn: Transaction, keys: list[str], call: Call) -> None:
    for key in keys:
        if call.executed is Executed.UNKNOWN or (call.abandoned and call.executed is Executed.YES):
            txn.put(key, call.id.encode(), BLIND_RETRY_SECONDS)
        else:
            txn.delete(key)
