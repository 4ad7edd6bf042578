"""A made-up bank on loopback. It is slow to confirm a payment, and pays twice if it is asked twice."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

INVOICES = {
    "acme": {"A-1": 120, "A-2": 80, "A-3": 45},
    "birch": {"B-1": 300, "B-2": 75, "B-3": 210},
    "cobalt": {"C-1": 60, "C-2": 95, "C-3": 150},
}


def bank(payments: list[str], confirm: Callable[[], Awaitable[object]]) -> web.Application:
    """Adds each payment to `payments`, then waits for `confirm` before it answers."""

    async def list_invoices(request: web.Request) -> web.Response:
        invoices = INVOICES.get(request.match_info["supplier"], {})
        return web.json_response([{"id": id, "amount": due, "paid": id in payments} for id, due in invoices.items()])

    async def pay(request: web.Request) -> web.Response:
        invoice = (await request.json())["invoice"]
        payments.append(invoice)
        print(f"Paid so far: {payments}", flush=True)
        await confirm()
        return web.json_response({"paid": invoice})

    app = web.Application()
    app.add_routes([web.get("/suppliers/{supplier}/invoices", list_invoices), web.post("/payments", pay)])
    return app


if __name__ == "__main__":
    web.run_app(bank([], lambda: asyncio.sleep(2)), host="127.0.0.1", port=9000)
