"""The upstream, and the made-up records that go to and from it: `python -m benchmarks.features.service PORT`."""

import itertools
import random
import string
import sys
from functools import cache
from typing import Any
from urllib.parse import parse_qsl

import msgspec
import uvloop

from benchmarks.speed import upstream
from benchmarks.speed.service import Json

_LETTERS = string.ascii_lowercase + "éß"
_serials = itertools.count()
_totals: dict[str, int] = {}


@cache
def records(seed: int, count: int) -> list[Json]:
    """About 200 bytes each."""
    chance = random.Random(seed)

    def word() -> str:
        return "".join(chance.choices(_LETTERS, k=chance.randint(2, 9)))

    return [
        {
            "sku": f"{chance.choice(string.ascii_uppercase)}-{chance.randrange(10**6):06}",
            "quantity": chance.randint(1, 99),
            "price": chance.randrange(10**5) / 100,
            "owner": {"email": f"user{chance.randrange(10**6)}@example.com", "salary": chance.randrange(10**5)},
            "note": " ".join(word() for _ in range(chance.randint(4, 20))),
        }
        for _ in range(count)
    ]


def total(lines: list[Json]) -> int:
    return sum(line["quantity"] for line in lines)


def respond(url: str, body: bytes) -> tuple[bytes, Any]:
    """Every route is /{tool}/{id}. A request with a body is a write, and each write gets a new serial number."""
    path, _, query = url.partition("?")
    _, tool, order = path.split("/")
    if tool == "stored":
        return upstream.OK, {"total": _totals.get(order, 0)}
    if not body:
        asked = dict(parse_qsl(query))
        return upstream.OK, {"id": order, "lines": records(int(asked["seed"]), int(asked["count"]))}
    sent = msgspec.json.decode(body)
    _totals[order] = sent["total"] if tool == "restore" else total(sent["lines"])
    return upstream.OK, {"total": _totals[order], "currency": sent.get("currency"), "serial": next(_serials)}


class Connection(upstream.Connection):
    respond = staticmethod(respond)


if __name__ == "__main__":
    uvloop.run(upstream.main(int(sys.argv[1]), Connection))
