"""Pays every supplier's invoices, with a child run for each supplier. Kill it at any point, and start it again.

It keeps nothing of its own: what is done is in the gateway's plan, runs and checkpoints.
"""

import sys
import time
from typing import Any

from callgate import Client, Step

JOB = "pay-september"
SUPPLIERS = ["acme", "birch", "cobalt"]


def step_for(supplier: str) -> Step:
    """The gateway ends it only once the bank shows every invoice as paid, whatever the subtask says."""
    return {
        "id": supplier,
        "goal": f"Pay {supplier}.",
        "tools": ["list_invoices", "pay_invoice"],
        "check": {"tool": "list_invoices", "args": {"supplier": supplier}, "expect": "result.all(each, each.paid)"},
    }


def orchestrate(gate: Client) -> None:
    # Opening a run again resets nothing, so a first start and a restart are the same code.
    job = gate.open_run(
        JOB,
        goal="Pay September's invoices.",
        constraints=["Pay no invoice twice."],
        plan=[step_for(supplier) for supplier in SUPPLIERS],
        budget={"calls": 50},
    )
    while job["plan"]["open"]:
        step = job["plan"]["open"][0]
        supplier = step["id"]
        child = gate.open_run(f"{JOB}/{supplier}", parent=JOB, goal=step["goal"], tools=step["tools"])
        if child["status"] != "completed":
            pay_supplier(gate, child["id"], supplier, child["checkpoint"])
            gate.set_status("completed", run=child["id"])
        ending = gate.finish_step(step["id"], run=JOB)
        job = ending["result"] if ending["success"] else sys.exit(ending["error"]["message"])
        print(f"{supplier}: done")
    gate.set_status("completed", run=JOB)


def pay_supplier(gate: Client, run: str, supplier: str, checkpoint: dict[str, Any] | None) -> None:
    """The subtask. A model would do this part, with the same tools."""
    if checkpoint:
        print(f"{supplier}: carrying on from {checkpoint['summary']!r}")
    to_pay = checkpoint["state"] if checkpoint else need(gate, run, "list_invoices", supplier=supplier)
    while to_pay:
        invoice, *to_pay = to_pay
        if not invoice["paid"]:
            pay_once(gate, run, supplier, invoice)
        need(gate, run, "gate_checkpoint", summary=f"Paid up to {invoice['id']}.", state=to_pay)


def pay_once(gate: Client, run: str, supplier: str, invoice: dict[str, Any]) -> None:
    # A crash can fall between a payment and its checkpoint. The key then gets the first outcome, not a second payment.
    payment = {"invoice": invoice["id"], "amount": invoice["amount"]}
    while error := gate.call("pay_invoice", payment, run=run, idempotency_key=f"{JOB}/{invoice['id']}").get("error"):
        if error["code"] != "in_progress":
            break
        print(f"{supplier}: waiting for {invoice['id']}", flush=True)
        time.sleep(error["retry_after"])
    else:
        return
    # After a day the key's answer is gone, but the run still refuses the payment as a duplicate.
    if error["executed"] != "unknown" and error["code"] != "duplicate_call":
        sys.exit(error["message"])
    print(f"{supplier}: the outcome of {invoice['id']} is unknown, so asking the bank")
    invoices = need(gate, run, "list_invoices", supplier=supplier)
    if not any(each["id"] == invoice["id"] and each["paid"] for each in invoices):
        # It may still be on its way, so "not paid yet" does not make it safe to pay again.
        gate.set_status("needs_input", run=run)
        sys.exit(f"The bank does not show {invoice['id']} as paid. Settle it with the bank, then start again.")


def need(gate: Client, run: str, tool: str, **arguments: Any) -> Any:
    answer = gate.call(tool, arguments, run=run)
    return answer["result"] if answer["success"] else sys.exit(answer["error"]["message"])


if __name__ == "__main__":
    with Client() as client:
        orchestrate(client)
