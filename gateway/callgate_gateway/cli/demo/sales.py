"""A small sales service on SQLite, with invented orders. It knows nothing of Callgate, and can be made to fail."""

import random
import sqlite3
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

_SCHEMA = """
CREATE TABLE orders (
    order_id INTEGER PRIMARY KEY, date TEXT, region TEXT, customer TEXT, amount INTEGER, refunded INTEGER DEFAULT 0,
    shipping TEXT
)"""
_TOTALS = "count(*) AS orders, coalesce(sum(amount - refunded), 0) AS total"


def _invented_orders() -> Iterator[tuple[int, str, str, str, int]]:
    draw = random.Random(0)
    for number in range(600):
        date, region = f"2024-09-{number // 20 + 1:02}", ("east", "west", "south", "north")[number % 4]
        yield 1001 + number, date, region, f"customer-{draw.randint(1, 40):02}", draw.randrange(1000, 5000, 10)


class SalesService:
    def __init__(self) -> None:
        self.requests: Counter[str] = Counter()  # How many reached each operation.
        self.loses_changes = False  # Then set_shipping answers 200, and does nothing.
        self._failures: dict[str, float] = {}
        self._db = sqlite3.connect(":memory:", isolation_level=None)
        self._db.row_factory = sqlite3.Row
        self._db.execute(_SCHEMA)
        self._db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?, 0, 'standard')", _invented_orders())
        self._db.execute(f"CREATE TABLE cache AS SELECT date, region, {_TOTALS} FROM orders GROUP BY date, region")
        self.app = Starlette(
            routes=[
                self._route("GET", "/sales/{region}", self.query_sales),
                self._route("GET", "/cache/{region}", self.sales_cache),
                self._route("GET", "/report", self.sales_report),
                self._route("GET", "/orders/{order_id:int}", self.get_order),
                self._route("POST", "/orders/{order_id:int}/refunds", self.refund),
                self._route("PUT", "/orders/{order_id:int}/shipping", self.set_shipping),
                self._route("GET", "/customers", self.export_customers),
            ]
        )

    def fail(self, operation: str, times: float = float("inf")) -> None:
        """Makes the operation's next requests answer 503."""
        self._failures[operation] = times

    def recover(self) -> None:
        self._failures.clear()

    def shipping_of(self, order_id: int) -> str:
        return str(self._one("SELECT * FROM orders WHERE order_id = ?", (order_id,), "No such order.")["shipping"])

    def close(self) -> None:
        self._db.close()

    async def query_sales(self, request: Request) -> Any:
        day = {"date": request.query_params.get("date"), "region": request.path_params["region"]}
        return day | self._rows(f"SELECT {_TOTALS} FROM orders WHERE date = :date AND region = :region", day)[0]

    async def sales_cache(self, request: Request) -> Any:
        day = request.query_params.get("date"), request.path_params["region"]
        return self._one("SELECT * FROM cache WHERE date = ? AND region = ?", day, "That day is not in the cache.")

    async def sales_report(self, request: Request) -> Any:
        days = request.query_params.get("start"), request.query_params.get("end")
        query = f"SELECT region, {_TOTALS} FROM orders WHERE date BETWEEN ? AND ? GROUP BY region ORDER BY total DESC"
        return {"regions": self._rows(query, days)}

    async def get_order(self, request: Request) -> Any:
        return self._one("SELECT * FROM orders WHERE order_id = :order_id", request.path_params, "No such order.")

    async def refund(self, request: Request) -> Any:
        amount = (await request.json())["amount"]
        order = await self.get_order(request)
        if amount > (left := order["amount"] - order["refunded"]):
            raise HTTPException(409, f"Only {left} of this order is left to refund.")
        self._db.execute("UPDATE orders SET refunded = refunded + ? WHERE order_id = ?", (amount, order["order_id"]))
        return await self.get_order(request)

    async def set_shipping(self, request: Request) -> Any:
        change = (await request.json())["shipping"], (await self.get_order(request))["order_id"]
        if not self.loses_changes:
            self._db.execute("UPDATE orders SET shipping = ? WHERE order_id = ?", change)
        return {"saved": True}

    async def export_customers(self, _: Request) -> Any:
        return {"customers": self._rows(f"SELECT customer, {_TOTALS} FROM orders GROUP BY customer", ())}

    def _route(self, method: str, path: str, operation: Callable[[Request], Awaitable[Any]]) -> Route:
        name = operation.__name__

        async def endpoint(request: Request) -> Response:
            self.requests[name] += 1
            if self._failures.get(name):
                self._failures[name] -= 1
                raise HTTPException(503, "The sales database is overloaded.")
            return JSONResponse(await operation(request))

        return Route(path, endpoint, methods=[method])

    def _rows(self, query: str, parameters: Any) -> list[dict[str, Any]]:
        return [dict(row) for row in self._db.execute(query, parameters)]

    def _one(self, query: str, parameters: Any, otherwise: str) -> dict[str, Any]:
        if rows := self._rows(query, parameters):
            return rows[0]
        raise HTTPException(404, otherwise)
